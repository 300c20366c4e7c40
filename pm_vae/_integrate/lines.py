"""Local draws for many rows, which are made once and moved with the global values along a line.

With many rows the global draws lie close together, so a row's mean and log sd are linear in them
but for a slight bend. That is checked for each row, and a row that fails gets a chain.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from scipy import special

from pm_vae._base import hashed
from pm_vae._integrate import chains
from pm_vae._integrate.integrand import Integrand
from pm_vae._integrate.protocol import Integral, LocalDraws, Spread
from pm_vae._problem.chunks import Chunk, even_size
from pm_vae._problem.unconstrained import size_of


@dataclass(frozen=True)
class Limits:
    """When lines serve, and what they cost.

    Attributes
    ----------
    least_numbers
        Numbers in the training rows. For fewer, a chain costs no more.
    most_global_values
        Each takes two more calls for each chunk.
    bend
        In a row's own sds, how far its mean or log sd may bend within one posterior sd.
    probes, stray
        At so many of the global draws, the root mean square by which it may leave the curve. That
        also sees the product of two global values, which bends along neither.
    most_bent
        The share of a chunk's rows that may fail. With more, chains take all further rows.
    points
        Candidates for each row in one call.
    least_pool
        Candidates for each row, however few draws are asked for.
    draws_per_stratum
        A row of one value has stratified candidates, each of which is worth so many draws.
    numbers_per_call, draws_per_chunk
        Numbers in a call's largest array, and in a chunk's draws.
    """

    least_numbers: int = 2**12
    most_global_values: int = 200
    bend: float = 0.15
    probes: int = 4
    stray: float = 0.1
    most_bent: float = 0.05
    points: int = 50
    least_pool: int = 500
    draws_per_stratum: int = 4
    numbers_per_call: int = 2**18
    draws_per_chunk: int = 2**21


LIMITS = Limits()


class _Kernel:
    """Weighted candidates for each row of a chunk, around its Gaussian at some global values."""

    def __init__(self, integral: Integral, n_rows: int) -> None:
        self.integrand = model = Integrand(integral, n_rows)
        uniform = pt.tensor(shape=(n_rows, LIMITS.points, model.size))
        start, skip = model.start_inputs(), pt.dscalar()
        solution = model.solve(start, skip)
        points, log_weights = model.proposed(solution, uniform)
        inputs = [model.theta, skip, uniform, *start, *model.weight_inputs, *model.data_inputs]
        outputs = [points[:, 0], log_weights[:, 0], solution.mean, solution.chol]
        self.function = integral.exact_runner.function(inputs, outputs)


class _Candidates:
    """The kernel on one chunk, with each row's Gaussian solved at the global values' mean."""

    def __init__(self, kernel: _Kernel, integral: Integral, chunk: Chunk, mean: np.ndarray) -> None:
        model = kernel.integrand
        self._function, self._keys = kernel.function, chunk.keys
        self._shape = (model.n_rows, LIMITS.points, model.size)
        arrays = [*model.weights_of(integral), *model.data_of(chunk)]
        self._arrays = integral.exact_runner.place(arrays)
        self._start: list[ArrayLike] = [*integral.start.of_rows(chunk.rows).filled(model.n_rows)]
        self._uniform = integral.exact_runner.place([self._stratified(0, 1)])[0]
        self.at_mean = self.at(mean)
        self._mean, self._start = mean, self.at_mean[2:]

    def _stratified(self, number: int, count: int) -> np.ndarray:
        """Uniform numbers, whose first values fill their strata over `count` calls."""
        keys = hashed.key(self._keys, "line", number)
        uniform = (
            hashed.uniform(keys, math.prod(self._shape[1:])).reshape(self._shape).astype(float)
        )
        strata = number + count * np.arange(LIMITS.points)
        uniform[..., 0] = (strata + uniform[..., 0]) / (count * LIMITS.points)
        return uniform

    def at(self, theta: np.ndarray) -> list[ArrayLike]:
        """The kernel's outputs, always for the same standardized candidates."""
        return self._function([theta, np.array(0.0), self._uniform, *self._start, *self._arrays])

    def pool(self, size: float) -> list[list[ArrayLike]]:
        count, rest = math.ceil(size / LIMITS.points), [*self._start, *self._arrays]
        uniforms = (self._stratified(number, count) for number in range(count))
        return [self._function([self._mean, np.array(1.0), x, *rest]) for x in uniforms]


def _moments(outputs: list[ArrayLike]) -> np.ndarray:
    """Each row's posterior mean and log sd, by (moment, row, value)."""
    points = np.asarray(outputs[0])
    weights = special.softmax(np.asarray(outputs[1]), axis=1)[..., None]
    mean = (weights * points).sum(axis=1)
    variance = (weights * (points - mean[:, None]) ** 2).sum(axis=1)
    return np.array([mean, np.log(variance) / 2])


def _resampled(pool: list[list[ArrayLike]], keys: np.ndarray, n_draws: int) -> np.ndarray:
    """Draws by (row, draw, value), by systematic resampling over the strata, in random order."""
    points, log_weights = (np.stack([outputs[i] for outputs in pool], axis=2) for i in range(2))
    log_weights = log_weights.reshape(len(keys), -1)
    edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
    offset = hashed.uniform(hashed.key(keys, "resample"), 1)
    ends = (edges / edges[:, -1:] * n_draws + offset).astype(int)
    chosen = np.repeat(np.arange(ends.size), np.diff(ends, prepend=0).ravel()).reshape(-1, n_draws)
    hashed.generator(keys[:1], "order").permuted(chosen, axis=1, out=chosen)
    return np.take(points.reshape(-1, points.shape[-1]), chosen, axis=0)


def _along_lines(
    candidates: _Candidates, chunk: Chunk, noise: np.ndarray, spread: Spread
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draws by (row, draw, value) and the rows whose lines bend, or None if too many do."""

    def moments_at(moves: np.ndarray) -> np.ndarray:
        # All calls are started before any is waited for.
        calls = [candidates.at(spread.mean + move) for move in moves]
        return np.array([_moments(outputs) for outputs in calls])

    middle = _moments(candidates.at_mean)
    up, down = moments_at(spread.chol.T), moments_at(-spread.chol.T)
    units = np.array([np.exp(middle[1]), np.ones_like(middle[1])])
    # By (moment, row, term, local value). The terms are each global value, and then its square.
    bends = (up + down - 2 * middle) / 2
    bend = np.linalg.norm(bends / units, axis=0)
    slopes = np.moveaxis(np.concatenate([(up - down) / 2, bends]), 0, 2)
    terms, probes = np.c_[noise, noise**2], noise[:: math.ceil(len(noise) / LIMITS.probes)]
    expected = middle + np.moveaxis(np.c_[probes, probes**2] @ slopes, 2, 0)
    stray = np.sqrt((((moments_at(probes @ spread.chol.T) - expected) / units) ** 2).mean(axis=0))
    is_straight = ((bend < LIMITS.bend) & (stray < LIMITS.stray)).all(axis=(0, 2))
    bent = np.flatnonzero(~is_straight[: len(chunk)])
    if len(bent) > LIMITS.most_bent * len(chunk):
        return None
    size = middle.shape[-1]
    wanted = len(noise) / LIMITS.draws_per_stratum if size == 1 else len(noise) * math.sqrt(size)
    drawn = _resampled(candidates.pool(max(wanted, LIMITS.least_pool)), chunk.keys, len(noise))
    # One matrix product for all rows, whose result is by (moment, row, local value, draw).
    moves = (slopes.mT.reshape(-1, terms.shape[1]) @ terms.T).reshape(*middle.shape, -1)
    shift, log_widening = moves.mT
    drawn -= middle[0, :, None]
    drawn *= np.exp(log_widening)
    drawn += shift
    drawn += middle[0, :, None]
    return drawn[: len(chunk)], bent


def _may_serve(integral: Integral) -> bool:
    problem = integral.problem
    is_plain = not any(x.discrete or x.transform or x.completes for x in problem.structure.locals)
    has_many_rows = problem.n_train * problem.row_width > LIMITS.least_numbers
    return is_plain and has_many_rows and 0 < integral.layout.size <= LIMITS.most_global_values


def draw(
    integral: Integral, thetas: np.ndarray, spread: Spread
) -> Iterator[tuple[slice, LocalDraws]]:
    """The draws of the first rows, up to a chunk in which the lines do not hold."""
    if not _may_serve(integral):
        return
    problem, sites = integral.problem, integral.problem.structure.locals
    most = min(
        LIMITS.numbers_per_call // (problem.row_width * LIMITS.points),
        LIMITS.draws_per_chunk // (len(thetas) * size_of(sites)),
    )
    n_rows = even_size(problem.n_train, most)
    key = (_Kernel, integral.rows.missing, n_rows)
    kernel = integral.kernels(key, lambda: _Kernel(integral, n_rows))
    noise = np.linalg.solve(spread.chol, (thetas - spread.mean).T).T
    for chunk in kernel.integrand.chunker(integral.rows, integral.seed):
        candidates = _Candidates(kernel, integral, chunk, spread.mean)
        found = _along_lines(candidates, chunk, noise, spread)
        if found is None:
            return
        flat, bent = found
        parts = np.split(flat, np.cumsum([site.size for site in sites]), axis=2)
        draws = {site: x.reshape(*x.shape[:2], *site.shape) for site, x in zip(sites, parts)}
        if len(bent):
            rows = chunk.rows.start + bent
            few = replace(
                integral, rows=integral.rows.select(rows), start=integral.start.of_rows(rows)
            )
            for site, x in chains.draw_all(few, thetas).items():
                draws[site][bent] = x
        yield chunk.rows, draws
