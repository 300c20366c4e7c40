"""Hints from k-means, which hold each row to a cluster while one of a mixture's starts trains."""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._data.rows import Rows
from pm_vae._data.sample import moments, sample
from pm_vae._model.structure import Input, Structure
from pm_vae._problem.outcomes import n_classes
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms

# The weight of log q(hint) beside a row's ELBO.
_EMPHASIS = 10.0
# k-means sees at most so many rows, and the best of so many runs is taken.
_MOST_ROWS, _RUNS = 2000, 10


class Clustering(NamedTuple):
    """Centres by (cluster, column), in the columns' own units, and the units of their distances."""

    centres: np.ndarray
    units: np.ndarray

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """The cluster of each row, by the cells that it has."""
        distances = [np.nansum(((points - x) / self.units) ** 2, axis=-1) for x in self.centres]
        return np.argmin(distances, axis=0)


def clustered(points: np.ndarray, count: int, seed: int, number: int) -> Clustering:
    """The columns of an odd start are standardized, and those of an even one are not."""
    # scikit-learn takes a while to import, and few fits need it.
    from sklearn.cluster import KMeans

    points = points[np.linspace(0, len(points) - 1, min(len(points), _MOST_ROWS)).astype(int)]
    centre, spread = moments(points)
    units = np.where(spread > 0, spread, 1) if number % 2 else np.ones_like(spread)
    filled = np.nan_to_num((points - centre) / units)
    state = int(hashed.generator(seed, "k-means", number).integers(2**31))
    with warnings.catch_warnings(action="ignore"):  # a poor clustering only loses its trial
        k_means = KMeans(count, n_init=_RUNS, random_state=state)
        k_means.fit(np.resize(filled, (max(len(filled), count), filled.shape[1])))
    return Clustering(centre + units * k_means.cluster_centers_, units)


def _observed(structure: Structure) -> list[Input]:
    return [item for item in structure.model_inputs if structure.observers(item)]


def selector(program: Program) -> Q | None:
    """The q of a row's cluster, if that is its only discrete variable."""
    structure, discrete = program.structure, [q for q in program.qs if q.site.discrete]
    if len(discrete) != 1 or structure.observations or structure.series or not _observed(structure):
        return None
    (q,) = discrete
    return q if q.site.size == 1 and not q.site.completes and q in program.enumerable else None


def hint_term(terms: Terms, q: Q, hints: Variable) -> Variable:
    """For each row. `hints` is by (row, cluster), and all zero outside such a start."""
    weights = hints[:, None]
    return pt.switch(weights > 0, weights * terms.log_q_of([q]), 0.0).sum(axis=2).mean(axis=1)


def hinter(
    program: Program, rows: Rows, seed: int, number: int
) -> Callable[[Mapping[Input, np.ndarray]], np.ndarray]:
    """The hints of a start, as a function of batches by (step, row)."""
    q, items = selector(program), _observed(program.structure)
    assert q is not None
    count, examples = n_classes(q.site), sample(rows.dataset)
    points = np.hstack([examples[item].reshape(len(examples[item]), -1) for item in items])
    clustering = clustered(points, count, seed, number)

    def hints(batches: Mapping[Input, np.ndarray]) -> np.ndarray:
        parts = [batches[item].reshape(*batches[item].shape[:2], -1) for item in items]
        return _EMPHASIS * np.eye(count)[clustering.nearest(np.concatenate(parts, axis=2))]

    return hints
