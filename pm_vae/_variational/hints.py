"""Hints from k-means, which hold each row to a cluster while one of a mixture's starts trains."""

from collections.abc import Callable, Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.rows import Rows
from pm_vae._data.sample import sample
from pm_vae._model.structure import Input, Structure
from pm_vae._problem.outcomes import n_classes
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms
from pm_vae._variational.clustering import by_k_means

# The weight of log q(hint) beside a row's ELBO.
_EMPHASIS = 10.0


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
    clustering = by_k_means(points, count, seed, number)

    def hints(batches: Mapping[Input, np.ndarray]) -> np.ndarray:
        parts = [batches[item].reshape(*batches[item].shape[:2], -1) for item in items]
        return _EMPHASIS * np.eye(count)[clustering.nearest(np.concatenate(parts, axis=2))]

    return hints
