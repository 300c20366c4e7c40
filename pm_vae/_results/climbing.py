"""The ladder for a fit's rows. Those for which q's own weights fail get the higher rungs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._anneal import annealing, ladder, solve, weights
from pm_vae._anneal.density import chain_keys
from pm_vae._anneal.ladder import Climbed, Effort
from pm_vae._anneal.mixture import Mixture
from pm_vae._anneal.weights import Estimate
from pm_vae._base import hashed
from pm_vae._data.rows import Rows
from pm_vae._graph.precision import Precision
from pm_vae._model.structure import Input, Site
from pm_vae._problem.chunks import Chunk
from pm_vae._problem.outcomes import n_outcomes
from pm_vae._problem.unconstrained import size_of, unconstrained, unconstrained_shape
from pm_vae._q.terms import Terms
from pm_vae._results import kernels
from pm_vae._results.collect import Outputs, all_of
from pm_vae._results.kernels import Query
from pm_vae._results.refinement import chunks
from pm_vae._results.row_densities import CHAINS_PER_CALL, RowDensities, unshaped
from pm_vae._variational.fit import Fit

# Draws of q, whose moments are where the search for a row's Gaussian begins.
_DRAWS_FOR_A_START = 20
# Moves from a kept point to a draw. Another draw of the global variables takes more.
_MOVES = 3
_MOVES_WITH_GLOBALS = 8
# Numbers in the chains that are moved together.
_NUMBERS_AT_ONCE = 2**20
# The higher rungs sum over a row's discrete outcomes at every move.
_MOST_OUTCOMES = 64
_AMPLE_DRAWS = 128


def _side_by_side(terms: Terms, values: list[Variable]) -> dict[None, Variable]:
    flat = [x.reshape((terms.structure.n_rows, -1)) for x in values]
    return {None: terms.draws.arrange(terms.scope.fill_one(pt.concatenate(flat, axis=1)))[:, :, 0]}


def _unconstrained(terms: Terms) -> dict[None, Variable]:
    sites = terms.structure.continuous_locals
    return _side_by_side(terms, [unconstrained(site, site.value) for site in sites])


def _coordinates(terms: Terms) -> dict[None, Variable]:
    values = [unconstrained(site, site.value) for site in unshaped(terms.program)]
    return _side_by_side(terms, [*values, *(q.base for q in terms.program.shaped)])


# A row's continuous variables side by side, as q draws them; and as points of `RowDensities`.
UNCONSTRAINED = Query(_unconstrained, enumerate=False)
_COORDINATES = Query(_coordinates, enumerate=False)


def can_climb(fit: Fit) -> bool:
    """Whether a row has continuous variables, and few enough outcomes to sum out the others."""
    is_summed = not any(q.site.per_row for q in fit.program.scored)
    is_summed &= n_outcomes(fit.structure.discrete_locals) <= _MOST_OUTCOMES
    return bool(fit.structure.continuous_locals) and is_summed


def effort_for(fit: Fit, factor: float = 1.0) -> Effort:
    """Each chain has one draw of the global variables, so those call for more chains."""
    effort = Effort(solves=not fit.program.shaped).times(factor)
    if fit.structure.globals:
        return replace(effort, chains=2 * effort.chains, growth=(2, 2))
    return effort


class FirstRung:
    """What q's own weights say of each row. A row that has not been judged counts as good."""

    def __init__(self, fit: Fit, n_rows: int) -> None:
        self._precision = float(np.finfo(fit.settings.dtype).eps)
        self.estimate = Estimate.blank(n_rows)
        # Such a q is solved for each global draw, and no rung would even out the weights of those.
        is_solved = len(fit.program.solved) == len(fit.structure.continuous_locals)
        self._follows_globals = is_solved and bool(fit.structure.globals)
        # A rare long step has an unbounded weight under a Gaussian q, which its draws seldom show.
        chains = [site.chain for site in fit.structure.locals if site.chain]
        self._hides_a_tail = not all(chain.has_normal_steps for chain in chains)

    def judge(self, rows: slice | np.ndarray, log_weights: np.ndarray) -> None:
        found = weights.of_draws(log_weights, weights.FROM_Q, self._precision)
        if self._follows_globals:
            found = found._replace(is_good=found.is_reliable)
        if self._hides_a_tail:
            found.is_good[:] = False
        self.estimate.put(rows, found)

    def accept_for_draws(self) -> None:
        """Sound weights with as many effective draws as a higher rung would give need no other."""
        estimate = self.estimate
        estimate.is_good[:] |= estimate.is_reliable & (estimate.error**2 * _AMPLE_DRAWS < 1)

    def watching(self, rows: slice | np.ndarray, draws: Iterator[Outputs]) -> Iterator[Outputs]:
        """The same draws, whose output None has the log weights."""
        parts = []
        for outputs in draws:
            parts.append(outputs[None])
            yield outputs
        self.judge(rows, np.concatenate(parts, axis=1))


@dataclass(frozen=True, eq=False)
class Climb:
    """Some rows, by their positions among all, with what the higher rungs have found for them."""

    rows: np.ndarray
    densities: RowDensities
    found: Climbed

    def select(self, places: np.ndarray) -> "Climb":
        return Climb(self.rows[places], self.densities.select(places), self.found.select(places))

    @cached_property
    def angles(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return annealing.tuned_angles(self.densities, self.found.q, self.found.points)

    def repeated(self, places: np.ndarray, labels: np.ndarray) -> "Climb":
        """Some rows, with other random numbers for each label."""
        some = self.select(places)
        keys = hashed.key(some.densities.keys, labels)
        other = replace(some, densities=replace(some.densities, keys=keys))
        vars(other)["angles"] = self.angles[places]
        return other

    def points(self, numbers: np.ndarray) -> Iterator[tuple[RowDensities, np.ndarray]]:
        """A draw of each row's posterior given each of these global draws, a few at a time."""
        q, kept = self.found.q, self.found.points
        n_moves = _MOVES_WITH_GLOBALS if self.densities.fit.structure.globals else _MOVES
        size = CHAINS_PER_CALL * max(1, _NUMBERS_AT_ONCE // (CHAINS_PER_CALL * q.mean.size))
        for first in range(0, len(numbers), size):
            given = replace(self.densities, numbers=numbers[first : first + size])
            counts = np.arange(first, min(first + size, len(numbers)))
            keys = hashed.key(given.keys[:, None], "draws", counts)
            # The kept points are taken in turn, from a random one on.
            places = (given.keys[:, None] % kept.shape[1]).astype(int) + counts
            starts = kept[np.arange(len(kept))[:, None], places % kept.shape[1]]
            with np.errstate(all="ignore"):
                points = annealing.settled(given, q, self.angles, starts, keys, n_moves)
            yield given, points

    def draws(self, numbers: np.ndarray) -> Iterator[dict[Site, np.ndarray]]:
        """The same, as each local variable by (row, draw)."""
        for count, (given, points) in enumerate(self.points(numbers)):
            keys = chain_keys(given, points.shape[1], "outcomes", count)
            yield given.values_at(points, hashed.uniform(keys, 1)[..., 0])


def _start_in_noise(fit: Fit, chunk: Chunk, draws: np.ndarray) -> Mixture:
    """Noise is standard normal, unless the row's q has been refined."""
    mean, sd = draws.mean(axis=1, dtype="float64"), draws.std(axis=1, dtype="float64")
    if not chunk.offsets:
        first = size_of(unshaped(fit.program))
        mean[:, first:], sd[:, first:] = 0, 1
    return Mixture.diagonal(mean[:, None], np.where(sd > 1e-7 * np.abs(mean), sd, 1.0)[:, None])


def _start(fit: Fit, densities: RowDensities, draws: np.ndarray) -> Mixture:
    scales = [(fit.program.scaling.variables[x.name], x) for x in fit.structure.continuous_locals]
    centre, unit = (
        np.concatenate(
            [np.broadcast_to(x[i], unconstrained_shape(site)).ravel() for x, site in scales]
        )
        for i in range(2)
    )
    mean, sd = draws.mean(axis=1, dtype="float64"), draws.std(axis=1, dtype="float64")
    mean = np.where(np.isfinite(mean), mean, centre)
    # A cell that was observed has no spread in q, and a standard normal density in the model.
    is_free = np.isfinite(sd) & (sd > 1e-7 * np.abs(mean))
    return solve.starts(densities, mean, np.where(is_free, sd, 1.0), centre, unit)


class Climber:
    """The higher rungs, for rows that may lack cells in `missing`."""

    def __init__(
        self,
        fit: Fit,
        missing: frozenset[Input],
        seed: int,
        effort: Effort | None = None,
        with_potentials: bool = True,
    ) -> None:
        self.fit, self.missing, self.seed = fit, missing, seed
        self.effort, self.with_potentials = effort or effort_for(fit), with_potentials
        self.kernel = kernels.kernel(fit, _COORDINATES, missing, _DRAWS_FOR_A_START)

    @np.errstate(all="ignore")
    def of_chunk(self, chunk: Chunk, rows: np.ndarray, numbers: np.ndarray | None = None) -> Climb:
        """`numbers` are as for `RowDensities`."""
        fit, seed = self.fit, self.seed
        draws = all_of(self.kernel.draws(fit, chunk, _DRAWS_FOR_A_START, seed))[None]
        densities = RowDensities.of(fit, chunk, self.missing, seed, self.with_potentials)
        densities = replace(densities, numbers=numbers)
        is_single = densities.precision is Precision.SINGLE
        if is_single and kernels.is_coarse(densities(draws[:, :1])[0]):
            densities = replace(densities, precision=Precision.MIXED)
        if fit.program.shaped:
            start = _start_in_noise(fit, chunk, draws)
        else:
            start = _start(fit, densities, draws)
        return Climb(rows, densities, ladder.climbed(densities, start, self.effort))

    def __call__(
        self, rows: Rows, positions: np.ndarray, numbers: np.ndarray | None = None
    ) -> Iterator[Climb]:
        some = rows.select(positions)
        for chunk in chunks(self.fit, some, self.kernel.n_rows, self.seed):
            yield self.of_chunk(chunk, positions[chunk.rows], numbers)


def climbs(
    fit: Fit,
    rows: Rows,
    estimate: Estimate,
    seed: int,
    effort: Effort | None = None,
    with_potentials: bool = True,
    numbers: np.ndarray | None = None,
) -> Iterator[Climb]:
    """The rows for which a higher rung does better than `estimate`, which takes their answers."""
    failed = np.flatnonzero(~estimate.is_good)
    if not (len(failed) and can_climb(fit)):
        return
    for climb in Climber(fit, rows.missing, seed, effort, with_potentials)(rows, failed, numbers):
        is_better = ladder.is_better(estimate.select(climb.rows), climb.found.estimate)
        if is_better.any():
            better = climb.select(np.flatnonzero(is_better))
            estimate.put(better.rows, better.found.estimate)
            yield better
