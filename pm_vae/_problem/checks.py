"""Numerical tests near the start: the density is PyMC's, and no row reads another.

The analysis of axes cannot see inside every Op, so it is not trusted alone.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.batch import Batch, take
from pm_vae._data.sample import Scale
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.agreement import require_agreement
from pm_vae._model.refusals import blaming, coupled_rows
from pm_vae._model.structure import Structure
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.outcomes import n_classes
from pm_vae._problem.points import FEW_ROWS, Point, as_declared

# Up to this many numbers, PyMC's graphs are evaluated on as many rows as they were declared on,
# where they are sure to work.
_MOST_DECLARED_CELLS = 20_000

Values = Mapping[Variable, np.ndarray]


def _varied(
    structure: Structure,
    sample: Batch,
    weights: Mapping[str, np.ndarray],
    starts: Mapping[str, Scale],
    n_rows: int,
) -> Point:
    """A point near the start at which no two rows, weights or latent values are alike."""
    rng = np.random.default_rng(0)
    moved = {name: x + rng.normal(0, 0.01, np.shape(x)) for name, x in weights.items()}
    point = Point(structure, sample, moved, n_rows)
    for site in structure.sites:
        rows = (n_rows,) if site.per_row else ()
        with blaming(site.name):
            if site.observed is not None:
                point.put(site, point.value(site.observed))
            elif site.discrete:
                point.put(site, rng.integers(n_classes(site), size=rows + site.shape))
            else:
                centre, unit = starts[site.name]
                noise = rng.normal(0, 0.3, rows + centre.shape) * np.minimum(unit, 1)
                point.put_unconstrained(site, centre + noise)
    return point


def require_independent_rows(
    structure: Structure, graphs: Sequence[tuple[str, Variable]], shared: Values, per_row: Values
) -> None:
    """Raise unless each of `FEW_ROWS` rows gives the named graphs the same in company and alone."""

    def on(rows: list[int]) -> Interpreter:
        selected = take(structure, per_row, np.array(rows))
        return Interpreter({**shared, **selected, structure.n_rows: np.int64(len(rows))})

    together = on(list(range(FEW_ROWS)))
    last, others_reversed = [FEW_ROWS - 1], list(reversed(range(FEW_ROWS - 1)))
    for chosen in (last, others_reversed):
        apart = on(chosen)
        for name, graph in graphs:
            with blaming(name):
                expected, found = together.value(graph), apart.value(graph)
            if len(expected) != FEW_ROWS or len(found) != len(chosen):
                raise coupled_rows(name, "")
            if not np.allclose(expected[chosen], found, rtol=1e-4, atol=1e-6, equal_nan=True):
                raise coupled_rows(name, "")


def require_sound(
    structure: Structure,
    sample: Batch,
    weights: Mapping[str, np.ndarray],
    starts: Mapping[str, Scale],
) -> None:
    """Raise if the joint density is not PyMC's around `starts`, or if it joins the rows."""
    structure, sample = as_declared(structure, sample)
    is_small = structure.declared_rows * structure.width <= _MOST_DECLARED_CELLS
    n_rows = structure.declared_rows if is_small else FEW_ROWS
    require_agreement(structure, _varied(structure, sample, weights, starts, n_rows).values)

    values = _varied(structure, sample, weights, starts, FEW_ROWS).values
    shared = [p.variable for p in structure.parameters]
    shared += [site.value for site in structure.sites if not site.per_row]
    per_row = [item.variable for item in sample]
    per_row += [site.value for site in structure.sites if site.per_row]
    graphs = [(site.name, site.log_density) for site in structure.locals]
    graphs += likelihood(structure, (), per_row=True).items()
    require_independent_rows(
        structure, graphs, {x: values[x] for x in shared}, {x: values[x] for x in per_row}
    )
