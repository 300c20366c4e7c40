"""The modes of each row's posterior, by Newton's method from other starts."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from pm_vae._base import hashed
from pm_vae._integrate.solutions import RowModes, Solutions


class Solver(Protocol):
    def __call__(
        self,
        start: Sequence[ArrayLike],
        observation: int | None = None,
        at: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Each row's log mass, and each case's mean and Cholesky factor.

        Each group reads only the `observation` of that number, if one is given. A standardized
        point for each row, `at`, takes the place of its lattice.
        """


# In a row's own standard deviations. Its points cover a mode that is nearer.
_REACH = 3.0
# In nats below the highest. A far mode adds to a row's sd even with little mass.
_LEAST_MASS = 8.0
_MOST_MODES = 4
# Starts lie this far to each side of all the rows' centre, in their standard deviations.
_OFFSETS = (1.0, 2.5)
# No slope leads to the mode of an outlier class, so the first axes are scanned: this far in the
# same units, with points so many of a row's own standard deviations apart, within these counts.
_SCANNED_AXES = 2
_SCANNED_REACH = 3.5
_SCANNED_STEP = 4.0
_SCANNED_POINTS = (12, 128)
# A group is also started from each of so many of its observations.
_MOST_OBSERVATIONS = 8


def only(index: np.ndarray, number: int) -> np.ndarray:
    """A chunk's index, under which each group counts only one of its observations."""
    is_real = index >= 0
    owners = np.where(is_real, index, -1).astype(int)
    _, firsts, groups, sizes = np.unique(owners, True, True, True)
    is_kept = np.arange(len(index)) - firsts[groups] == number % sizes[groups]
    return np.where(is_real & ~is_kept, -1 - index, index)


def _scanned(
    solve: Solver, start: list[np.ndarray], axis: int, centre: float, spread: float
) -> Iterator[np.ndarray]:
    """Each case's mean, moved along an axis to each of its row's highest bumps in turn."""
    masses, mean, chol = solve(start)
    rows, n_cases = np.arange(len(masses)), len(mean) // len(masses)
    sd = np.median(np.linalg.norm(chol[:, axis], axis=1))
    count = int(
        np.clip(np.nan_to_num(2 * _SCANNED_REACH * spread / (_SCANNED_STEP * sd)), *_SCANNED_POINTS)
    )
    grid = centre + spread * np.linspace(-_SCANNED_REACH, _SCANNED_REACH, count)
    direction, own = np.linalg.inv(chol[::n_cases])[:, :, axis], mean[::n_cases, axis]
    heights = np.array([solve(start, at=direction * (x - own)[:, None])[0] for x in grid])
    is_bump = (heights[1:-1] > heights[:-2]) & (heights[1:-1] > heights[2:])
    is_bump &= np.abs(grid[1:-1, None] - own) > grid[1] - grid[0]
    for best in np.argsort(np.where(is_bump, -heights[1:-1], np.inf), axis=0)[: _MOST_MODES - 1]:
        if is_bump[best, rows].any():
            moved = mean.copy()
            moved[:, axis] = np.repeat(np.where(is_bump[best, rows], grid[1 + best], own), n_cases)
            yield moved


def _starts(
    solve: Solver, mean: np.ndarray, chol: np.ndarray, n_observations: int
) -> Iterator[Sequence[np.ndarray]]:
    centre = np.broadcast_to(mean.mean(axis=0), mean.shape)
    spread = np.sqrt(mean.var(axis=0) + (chol**2).sum(axis=2).mean(axis=0))
    yield -mean, chol
    yield 2 * centre - mean, chol
    for number, offset in enumerate(_OFFSETS):
        move = offset * spread * hashed.generator("signs", number).choice([-1, 1], len(spread))
        yield centre + move, chol
        yield centre - move, chol
    for axis in range(min(len(spread), _SCANNED_AXES)):
        for moved in _scanned(solve, [mean, chol], axis, centre[0, axis], spread[axis]):
            yield moved, chol
    if n_observations > 1:
        count = min(n_observations, _MOST_OBSERVATIONS)
        for number in np.linspace(0, n_observations - 1, count).astype(int).tolist():
            yield solve([mean, chol], number)[1], chol


def search(solve: Solver, start: Sequence[ArrayLike], rows: slice, n_observations: int) -> RowModes:
    """The modes of a chunk's rows, whose groups have up to `n_observations`."""
    highest, mean, chol = solve(start)
    n_rows, size = len(highest), mean.shape[1]
    # By (row, mode, outcome, ...). A row with fewer modes repeats its first.
    means = np.repeat(mean.reshape(n_rows, 1, -1, size), _MOST_MODES, axis=1)
    chols = np.repeat(chol.reshape(n_rows, 1, -1, size, size), _MOST_MODES, axis=1)
    counts = np.ones(n_rows, int)
    for other_start in _starts(solve, mean, chol, n_observations):
        mass, other_mean, other_chol = solve(other_start)
        other_mean = other_mean.reshape(means[:, 0].shape)
        moves = np.linalg.solve(chols, (other_mean[:, None] - means)[..., None])[..., 0]
        is_far = (np.linalg.norm(moves, axis=-1).max(axis=2) > _REACH).all(axis=1)
        new = np.flatnonzero(is_far & (mass > highest - _LEAST_MASS) & (counts < _MOST_MODES))
        means[new, counts[new]] = other_mean[new]
        chols[new, counts[new]] = other_chol.reshape(chols[:, 0].shape)[new]
        counts[new], highest = counts[new] + 1, np.fmax(highest, mass)
    found = np.flatnonzero(counts[: rows.stop - rows.start] > 1)
    return RowModes(rows.start + found, Solutions(means[found], chols[found]))


def joined(chunks: Sequence[RowModes]) -> RowModes:
    """The results of `search`, with no more modes than some row has."""
    means, chols = (np.concatenate(x) for x in zip(*(chunk.solutions for chunk in chunks)))
    n_modes = 1 + (means != means[:, :1]).any(axis=(0, 2, 3)).sum()
    shape = (len(means), n_modes * means.shape[2], means.shape[3])
    solutions = Solutions(
        means[:, :n_modes].reshape(shape), chols[:, :n_modes].reshape(*shape, shape[2])
    )
    return RowModes(np.concatenate([chunk.rows for chunk in chunks]), solutions)
