"""What is known of a model whose rows are series: which of its axes count their steps."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._model.structure import Input, Quantity, Site, Structure


def step_shape(item: Input | Quantity) -> tuple[int, ...]:
    """The shape of one step of one row."""
    return tuple(n for axis, n in enumerate(item.shape, start=1) if axis != item.time_axis)


def from_steps(x: Variable, site: Site, shape: Sequence[int]) -> Variable:
    """The inverse, for a variable of that shape without its rows."""
    rest = [n for axis, n in enumerate(shape, start=1) if axis != site.time_axis]
    found = pt.moveaxis(x.reshape((-1, shape[site.time_axis - 1], *rest)), 1, site.time_axis)
    return pt.specify_shape(found, (None, *shape))


def outcomes(structure: Structure) -> list[Input]:
    """The inputs that hold the observations of each step."""
    graphs = [site.observed for site in structure.observed if site.time_axis]
    return [item for item in structure.inputs_of(graphs) if item.time_axis]


def covariates(structure: Structure) -> list[Input]:
    """The inputs with steps that the model reads, and has no distribution for."""
    observed = outcomes(structure)
    return [item for item in structure.model_inputs if item.time_axis and item not in observed]


def is_live(structure: Structure) -> Variable:
    """By (row, step), whether anything is observed at that step or later. The rest is padding."""
    seen = pt.zeros((structure.n_rows, structure.n_steps))
    for item in outcomes(structure):
        cells = pt.moveaxis(~pt.isnan(item.variable), item.time_axis, 1)
        seen += cells.sum(axis=list(range(2, cells.ndim))) if cells.ndim > 2 else cells
    steps = pt.arange(structure.n_steps)
    # A chain cannot be carried on from among its first steps.
    fewest = max(site.chain.n_first for site in structure.locals if site.chain)
    return steps < pt.maximum(((seen > 0) * (steps + 1)).max(axis=1, keepdims=True), fewest)


def total_by_step(term: Variable, site: Site) -> Variable:
    """A term of a variable, by element, as its sum by (row, step)."""
    others = [axis for axis in range(1, term.ndim) if axis != site.time_axis]
    return term.sum(axis=others) if others else term
