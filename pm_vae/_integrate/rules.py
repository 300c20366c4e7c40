"""The standardized points at which a row's density is evaluated."""

import math
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import hashed

T = TypeVar("T", np.ndarray, Variable)

# A row's first rule has this many points for each value, up to the second number.
_FIRST_POINTS_PER_VALUE = 16
_MOST_FIRST_POINTS = 128
# The lattice's proposal has the tails of a Student-t with 25 degrees of freedom.
_LATTICE_TAIL = 0.04
# The search for a lattice tries at most this many multipliers.
_MULTIPLIERS = 64


def heavy_tailed(u: T, tail: float, width: float) -> tuple[T, T]:
    """Tukey's lambda distribution from uniform numbers, and the inverse of its density there.

    Its centre is like that of a normal distribution with the sd `width`. Its tails are like those
    of a Student-t with 1 / `tail` degrees of freedom.
    """
    library = np if isinstance(u, np.ndarray) else pt
    # This is faster than a power.
    low, high = (library.exp(-tail * library.log(x)) for x in (u, 1 - u))
    scale = 2.5 * width / 2 ** (2 + tail)
    return scale * (high - low) / tail, scale * (low / u + high / (1 - u))


def proposal_for_draws(uniform: Variable, size: int) -> tuple[Variable, Variable]:
    """Five degrees of freedom for each value keep the weights bounded, and few points wasted."""
    return heavy_tailed(uniform, tail=0.2 / size, width=1.0)


def proposal_width(size: int) -> float:
    """The sd of a lattice's proposal, in those of the row's Gaussian.

    A lattice's error falls fast under a proposal so wide that the weights fade out smoothly. The
    points that this wastes multiply with each dimension, so the width falls from 1.76 for one value
    towards that of the Gaussian. The constants are empirical.
    """
    return 0.94 + min(0.82, 1.5 / size)


@cache
def _lattice(count: int, size: int) -> np.ndarray:
    """Korobov's points, with the multiplier that integrates smooth periodic functions best."""
    # In many dimensions only interactions of a few values matter, so each value weighs less.
    weight = min(6, 24 / size)

    def points(multiplier: int) -> np.ndarray:
        powers = [pow(multiplier, i, count) for i in range(size)]
        return np.outer(np.arange(count), powers) % count / count

    def worst_error(u: np.ndarray) -> float:
        return float(np.prod(1 + weight * (u**2 - u + 1 / 6), axis=1).mean())

    odd = np.arange(1, count // 2 + 1, 2)
    if len(odd) > _MULTIPLIERS:
        # Evenly spaced ones would share their last bits, and so all make the same coarse lattice.
        odd = hashed.generator("lattice").choice(odd, _MULTIPLIERS, replace=False)
    return min(map(points, odd.tolist()), key=worst_error)


class Rule(NamedTuple):
    n_points: int
    # Whether the points lie on the axes, which is exact for a Gaussian and right for nothing else.
    is_on_axes: bool = False

    @classmethod
    def first(cls, size: int) -> "Rule":
        """A power of two, for a row with `size` continuous values."""
        if not size:
            return cls(1)
        return cls(min(_MOST_FIRST_POINTS, _FIRST_POINTS_PER_VALUE << (size - 1).bit_length()))

    def points(self, keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Standardized points by (row, point, value), and the log of the volume of each."""
        if not size:
            return np.zeros((len(keys), 1, 0)), np.zeros((len(keys), 1))
        if self.is_on_axes:
            axes = math.sqrt(size) * np.r_[np.eye(size), -np.eye(size)]
            volume = size * (1 + math.log(2 * math.pi)) / 2 - math.log(len(axes))
            return np.tile(axes, (len(keys), 1, 1)), np.full((len(keys), len(axes)), volume)
        # Each row shifts the lattice at random, which makes its estimate unbiased.
        u = (_lattice(self.n_points, size) + hashed.uniform(keys, size)[:, None]) % 1
        noise, inverse_density = heavy_tailed(
            u.clip(1e-9, 1 - 1e-9), _LATTICE_TAIL, proposal_width(size)
        )
        return noise, np.log(inverse_density).sum(axis=2) - math.log(self.n_points)
