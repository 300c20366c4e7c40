"""Looking for a second mode in each row's posterior, by Newton's method from other starts."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

# From a start, and perhaps one standardized point for each row in place of its lattice, to each
# row's log mass, and each case's mean and Cholesky factor.
Solver = Callable[[list[ArrayLike], np.ndarray | None], list[np.ndarray]]

# In a row's own standard deviations, about how far its points go.
_REACH = 4.0
# In nats. A mode with less mass than this below the first does not matter.
_LEAST_MASS = 3.0
# In nats. Two modes have a valley between them that is at least this deep.
_LEAST_VALLEY = 1.0
# Where the density is looked at, on the way from one mode to the other.
_WAY = (0, 0.3, 0.5, 0.7, 1)


def has_other_mode(solve: Solver, start: list[ArrayLike]) -> np.ndarray:
    """For each row, whether a search from afar ends at another mode of real mass."""
    mass, mean, chol = solve(start, None)
    n_rows, size = len(mass), mean.shape[1]
    centre = np.broadcast_to(mean.mean(axis=0), mean.shape)
    reach = 2 * np.sqrt(mean.var(axis=0) + (chol**2).sum(axis=2).mean(axis=0))
    found = np.zeros(n_rows, bool)
    for other_start in (-mean, 2 * centre - mean, centre + reach, centre - reach):
        other_mass, other_mean, _ = solve([other_start, chol], None)
        moves = np.linalg.solve(chol, (other_mean - mean)[..., None]).reshape(n_rows, -1, size)
        # Of a row's outcomes, the one that has moved least is judged.
        move = moves[np.arange(n_rows), np.linalg.norm(moves, axis=2).argmin(axis=1)]
        is_far = (np.linalg.norm(move, axis=1) > _REACH) & (other_mass > mass - _LEAST_MASS)
        if is_far.any():
            # A search can also stall in a long tail, but then no valley lies between.
            heights = [solve([mean, chol], share * move)[0] for share in _WAY]
            lower_end = np.minimum(heights[0], heights[-1])
            found |= is_far & (np.min(heights[1:-1], axis=0) < lower_end - _LEAST_VALLEY)
    return found
