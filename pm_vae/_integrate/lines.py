"""Local draws for many rows, which are made once and moved with the global values along a line.

With many rows the global draws lie close together, so a row's mean and log sd are linear in them.
That is checked for each row, and a row that fails gets a chain.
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
        In a row's own sds, how far its mean or log sd may leave the line within one posterior sd.
    probes, stray
        At so many of the global draws, the root mean square by which it may leave the line. That
        also sees the product of two global values, which bends along neither.
    most_bent
        The share of a chunk's rows that may fail. With more, chains take all further rows.
    points
        Candidates for each row in one call.
    least_pool
        Candidates for each row of one value, however few draws are asked for.
    numbers_per_call, draws_per_chunk
        Numbers in a call's largest array, and in a chunk's draws.
    """

    least_numbers: int = 2**12
    most_global_values: int = 200
    bend: float = 0.05
    probes: int = 4
    stray: float = 0.1
    most_bent: float = 0.05
    points: int = 50
    least_pool: int = 500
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
        self.at_mean = self.at(mean)
        self._start = self.at_mean[2:]

    def at(self, theta: np.ndarray, number: int = 0, is_solved: bool = False) -> list[ArrayLike]:
        """The kernel's outputs. Each `number` has other candidates."""
        keys = hashed.key(self._keys, "line", number)
        uniform = hashed.uniform(keys, math.prod(self._shape[1:])).reshape(self._shape)
        skip = np.array(float(is_solved))
        return self._function([theta, skip, uniform, *self._start, *self._arrays])


def _moments(outputs: list[ArrayLike]) -> np.ndarray:
    """Each row's posterior mean and log sd, by (moment, row, value)."""
    points = np.asarray(outputs[0])
    weights = special.softmax(np.asarray(outputs[1]), axis=1)[..., None]
    mean = (weights * points).sum(axis=1)
    variance = (weights * (points - mean[:, None]) ** 2).sum(axis=1)
    return np.array([mean, np.log(variance) / 2])


def _resampled(pool: list[list[ArrayLike]], keys: np.ndarray, n_draws: int) -> np.ndarray:
    """Draws by (row, draw, value), by systematic resampling."""
    points = np.concatenate([outputs[0] for outputs in pool], axis=1)
    log_weights = np.concatenate([outputs[1] for outputs in pool], axis=1)
    edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
    offset = hashed.uniform(hashed.key(keys, "resample"), 1)
    ends = (edges / edges[:, -1:] * n_draws + offset).astype(int)
    counts, size = np.diff(ends, prepend=0).ravel(), points.shape[2]
    return np.repeat(points.reshape(-1, size), counts, axis=0).reshape(len(points), n_draws, size)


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
    bend = np.linalg.norm((up + down - 2 * middle) / 2 / units, axis=0)
    # By (moment, row, global value, local value).
    slopes = np.moveaxis(up - down, 0, 2) / 2
    probes = noise[: LIMITS.probes]
    expected = middle + np.moveaxis(probes @ slopes, 2, 0)
    stray = np.sqrt((((moments_at(probes @ spread.chol.T) - expected) / units) ** 2).mean(axis=0))
    is_straight = ((bend < LIMITS.bend) & (stray < LIMITS.stray)).all(axis=(0, 2))
    bent = np.flatnonzero(~is_straight[: len(chunk)])
    if len(bent) > LIMITS.most_bent * len(chunk):
        return None
    wanted = max(len(noise), LIMITS.least_pool) * math.sqrt(middle.shape[-1])
    numbers = range(math.ceil(wanted / LIMITS.points))
    pool = [candidates.at(spread.mean, number, is_solved=True) for number in numbers]
    drawn = _resampled(pool, chunk.keys, len(noise))
    shift, log_widening = noise @ slopes[0], noise @ slopes[1]
    moved = drawn + shift + np.expm1(log_widening) * (drawn - middle[0, :, None])
    return moved[: len(chunk)], bent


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
