"""A few rows of a model with a value for each variable, at which NumPy evaluates its templates."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pm_vae._data.batch import Batch, count, take
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.unconstrained import value_at

# Enough rows that no axis of the model is likely to have this length by chance.
FEW_ROWS = 5


class Point(Interpreter):
    """It starts with the weights and the data. Variables are then put in, parents first."""

    def __init__(
        self, structure: Structure, sample: Batch, weights: Mapping[str, np.ndarray], n_rows: int
    ) -> None:
        rows = take(structure, sample, np.linspace(0, count(sample) - 1, n_rows).astype(int))
        known = {p.variable: weights[p.name] for p in structure.parameters}
        known |= {item.variable: np.where(np.isnan(x), 0, x) for item, x in rows.items()}
        super().__init__({**known, structure.n_rows: np.int64(n_rows)})
        self.n_rows = n_rows

    def put(self, site: Site, value: ArrayLike) -> None:
        length = self.value(site.within.length) if site.within else self.n_rows
        shape = (length, *site.shape) if site.per_row else site.shape
        self.values[site.value] = np.broadcast_to(value, shape).astype(site.value.dtype)

    def put_unconstrained(self, site: Site, free: np.ndarray) -> None:
        self.put(site, self.value(value_at(site, pt.constant(free), site.transform)))


def as_declared(structure: Structure, sample: Batch) -> tuple[Structure, Batch]:
    """The model without twins, and rows with an observed value in each cell that a twin fills."""
    filled = dict(sample)
    for item in structure.twins:
        missing = np.isnan(sample[item])
        first_observed = np.take_along_axis(sample[item], missing.argmin(axis=0)[None], 0)
        filled[item] = np.where(missing, first_observed, sample[item])
    return structure.as_declared or structure, filled
