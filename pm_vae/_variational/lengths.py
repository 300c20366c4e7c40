"""A fit for series of another length, and rows sorted by length so that padding costs little."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._data.rows import Rows
from pm_vae._data.series import for_inputs, lengths_of
from pm_vae._problem.lengths import fewest_steps, fixed_because, scaling_for, with_steps
from pm_vae._q.program import Program


@dataclass(frozen=True)
class Costs:
    """What decides the lengths that some rows are cut to, in the work of one step of one row.

    Attributes
    ----------
    loop
        Each step of a loop costs so many rows' work, whatever its rows.
    part
        A further length must save this share of the work, and `least_saving`, to pay for compiling.
    """

    loop: float = 4.0
    part: float = 0.15
    least_saving: int = 1000
    most_parts: int = 3


COSTS = Costs()
# The lengths to choose from grow by this factor.
_GROWTH = 2**0.5


class Stratum(NamedTuple):
    """Some rows, by their positions, and the number of steps that holds them all."""

    positions: np.ndarray
    n_steps: int


def is_stretchable(program: Program) -> bool:
    return program.is_any_length and not fixed_because(program.structure)


def program_for(program: Program, n_steps: int, skips_padding: bool) -> Program:
    structure = with_steps(program.structure, n_steps)
    names = {item.name for item in program.masked}
    return Program.build(
        structure,
        scaling_for(structure, program.scaling, n_steps),
        [item for item in structure.inputs if item.name in names],
        program.choices,
        program.guiding,
        program.preconditioner,
        program.posterior,
        program.frozen,
        skips_padding,
    )


def strata(lengths: np.ndarray, fewest: int, longest: int, share: float) -> list[Stratum]:
    """`share` of the rows are worked on at once."""
    lengths = np.maximum(lengths, fewest)
    # Other data will often get the same lengths, for which nothing is compiled again.
    grid = np.unique(np.round(_GROWTH ** np.arange(1, 64)).clip(max=longest).astype(int))
    sizes, counts = np.unique(grid[np.searchsorted(grid, lengths)], return_counts=True)

    def work(edges: tuple[int, ...]) -> float:
        n_rows = np.bincount(np.searchsorted(edges, sizes), counts)
        return float(np.dot(edges, np.ceil(share * n_rows) + COSTS.loop))

    best: tuple[int, ...] = (int(sizes[-1]),)
    for count in range(1, min(COSTS.most_parts, len(sizes))):
        choices = itertools.combinations(sizes[:-1].tolist(), count)
        found = min(((*x, int(sizes[-1])) for x in choices), key=work)
        if work(best) - work(found) > max(COSTS.part * work(best), COSTS.least_saving):
            best = found
    places = np.searchsorted(best, lengths)
    return [Stratum(np.flatnonzero(places == i), n_steps) for i, n_steps in enumerate(best)]


def strata_of(program: Program, rows: Rows, share: float) -> list[Stratum]:
    """It is empty unless the rows have padding that the program can leave out."""
    structure = program.structure
    if not (program.is_any_length and rows.missing):
        return []
    lengths = lengths_of(structure, rows.dataset)
    if lengths.min() == structure.n_steps or not is_stretchable(program):
        return []
    return strata(lengths, fewest_steps(structure), structure.n_steps, share)


def cut(rows: Rows, stratum: Stratum, program: Program) -> Rows:
    return for_inputs(rows.select(stratum.positions), program.structure.inputs)
