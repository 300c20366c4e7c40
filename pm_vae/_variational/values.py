"""The value of every variable on a few rows, at a fit's present weights, without compiling."""

from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.batch import take
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Structure
from pm_vae._q.check import values_at
from pm_vae._q.draws import Plan, draw
from pm_vae._variational.fit import Fit

_FEWEST_ROWS = 8


class Values(NamedTuple):
    """Values by the placeholders of the templates."""

    structure: Structure
    n_rows: int
    shared: dict[Variable, np.ndarray]
    per_row: dict[Variable, np.ndarray]

    def among(self, kept: np.ndarray | bool = True) -> dict[Variable, np.ndarray]:
        """All that a template reads, for the rows that are `kept`."""
        places = np.flatnonzero(np.broadcast_to(kept, self.n_rows))
        chosen = take(self.structure, self.per_row, places)
        return {**self.shared, **chosen, self.structure.n_rows: np.array(len(places))}


def values_of(fit: Fit, rows: Rows, numbers: int, at_centre: bool = True) -> Values:
    """At the centre of q or at a draw, on as many of the rows as make about that many numbers."""
    rows, weights = rows.spread(max(_FEWEST_ROWS, numbers // fit.program.width)), fit.weights
    # Few distinct sizes, so that few graphs are built.
    rows = rows.select(np.arange(2 ** (len(rows) - 1).bit_length()) % len(rows))
    plan = Plan(len(rows), 1, rows.missing, enumerate=False, solve=not fit.program.chained)
    draws = fit.compiled(plan, lambda: draw(fit.program, plan))
    noise = draws.fixed_noise("conditions")
    for item in draws.noise if at_centre else ():
        noise[item.variable] = np.full_like(noise[item.variable], 0.5 * (item.kind == "uniform"))
    shared = {p.variable: weights[p.name].astype("float64") for p in fit.program.parameters}
    per_row = {i.variable: x.astype("float64") for i, x in rows.dataset.read(slice(None)).items()}
    for var, x in values_at(draws, shared, per_row, noise).items():
        (per_row if draws.scope.values[var].copies else shared)[var] = x
    return Values(fit.structure, len(rows), shared, per_row)
