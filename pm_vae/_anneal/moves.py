"""Markov moves in the coordinates of q's standard normal noise.

Position and momentum rotate exactly, as they would if the posterior were q. The gradient of
log p - log q kicks them, and Metropolis accepts. So the moves are exact for any q, and a good one
only makes them fast (Shahbaba and others 2014). Any leading axes run over separate chains.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# In nats. A path whose energy grows by more has diverged, as in PyMC's NUTS.
_DIVERGENT_FROM = 1000.0


class Position(NamedTuple):
    noise: np.ndarray
    # The variables that q makes of it, and their log density.
    values: np.ndarray
    log_density: np.ndarray
    # log p - log q but for a constant, and its gradient by the noise.
    excess: np.ndarray
    force: np.ndarray


class Move(NamedTuple):
    position: Position
    acceptance: np.ndarray
    energy: np.ndarray
    has_diverged: np.ndarray


class Chance(NamedTuple):
    """The random numbers of one move: standard normal ones, and a uniform one for each chain."""

    momentum: np.ndarray
    uniform: np.ndarray


def _either(is_first: np.ndarray, first: Position, second: Position) -> Position:
    if is_first.all():
        return first
    masks = (is_first.reshape(is_first.shape + (1,) * (x.ndim - is_first.ndim)) for x in first)
    return Position(*map(np.where, masks, first, second))


def moved(
    start: Position,
    at: Callable[[np.ndarray], Position],
    angle: np.ndarray | float,
    n_steps: int,
    chance: Chance,
    power: float = 1.0,
) -> Move:
    """One move through `angle`, which keeps q times (p / q) to that `power`.

    A quarter of a turn gives an independent draw if q is exact.
    """

    def energy(position: Position, momentum: np.ndarray) -> np.ndarray:
        squares = np.vecdot(position.noise, position.noise) + np.vecdot(momentum, momentum)
        return squares / 2 - power * position.excess

    step, position, momentum = np.asarray(angle)[..., None] / n_steps, start, chance.momentum
    cos, sin, kick = np.cos(step), np.sin(step), power * step / 2
    before = energy(start, momentum)
    after, has_diverged = before, np.zeros(before.shape, bool)
    for _ in range(n_steps):
        momentum = momentum + kick * position.force
        noise = cos * position.noise + sin * momentum
        momentum = cos * momentum - sin * position.noise
        position = at(noise)
        momentum = momentum + kick * position.force
        after = energy(position, momentum)
        has_diverged |= ~(after - before < _DIVERGENT_FROM)
        if has_diverged.all():
            break
    acceptance = np.where(has_diverged, 0.0, np.exp(np.minimum(0.0, before - after)))
    is_accepted = np.asarray(chance.uniform < acceptance)
    kept = _either(is_accepted, position, start)
    return Move(kept, acceptance, np.where(is_accepted, after, before), has_diverged)
