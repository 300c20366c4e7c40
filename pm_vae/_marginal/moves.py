"""Markov moves in the coordinates of q's standard normal noise.

Position and momentum rotate exactly, as they would if the posterior were q. The gradient of
log p - log q kicks them, and Metropolis accepts. So the moves are exact for any q, and a good one
only makes them fast (Shahbaba and others 2014).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# In nats. A path whose energy grows by more has diverged, as in PyMC's NUTS.
_DIVERGENT_FROM = 1000.0


class Position(NamedTuple):
    noise: np.ndarray
    # The variables that q makes of it, and their log density.
    values: np.ndarray
    log_density: float
    # log p - log q but for a constant, and its gradient by the noise.
    excess: float
    force: np.ndarray


class Move(NamedTuple):
    position: Position
    acceptance: float
    energy: float
    has_diverged: bool


def _energy(position: Position, momentum: np.ndarray) -> float:
    return (position.noise @ position.noise + momentum @ momentum) / 2 - position.excess


def moved(
    start: Position,
    at: Callable[[np.ndarray], Position],
    angle: float,
    n_steps: int,
    rng: np.random.Generator,
) -> Move:
    """One move through `angle`. A quarter of a turn gives an independent draw if q is exact."""
    step, position, momentum = angle / n_steps, start, rng.normal(size=len(start.noise))
    cos, sin, before = math.cos(step), math.sin(step), _energy(start, momentum)
    for _ in range(n_steps):
        momentum = momentum + step / 2 * position.force
        noise = cos * position.noise + sin * momentum
        momentum = cos * momentum - sin * position.noise
        position = at(noise)
        momentum = momentum + step / 2 * position.force
        after = _energy(position, momentum)
        if not after - before < _DIVERGENT_FROM:
            return Move(start, 0.0, before, has_diverged=True)
    acceptance = math.exp(min(0.0, before - after))
    if rng.random() < acceptance:
        return Move(position, acceptance, after, has_diverged=False)
    return Move(start, acceptance, before, has_diverged=False)
