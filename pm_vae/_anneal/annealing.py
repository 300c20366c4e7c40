"""Chains between each row's mixture and its density (Neal 2001; Grosse and others 2015)."""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pm_vae._anneal.density import Densities, chain_keys
from pm_vae._anneal.mixture import Mixture, picked
from pm_vae._anneal.moves import Chance, Position, moved
from pm_vae._base import hashed

_KICKS = 3
# A move turns through up to this share less than its angle, so that no chain can cycle.
_JITTER = 0.3
# The angle is tuned by other chains than those that count, so that the weights stay unbiased.
_TUNING_CHAINS = 8
_TUNING_MOVES = 6
_ACCEPTANCE = 0.7
# The best Gaussian is too narrow for a skewed density. Annealing begins from one whose sds are
# larger by this share, over the root of the number of values.
_WIDENING = 0.45


class Weighted(NamedTuple):
    # By (row, chain, value), and by (row, chain).
    points: np.ndarray
    log_weights: np.ndarray

    def resampled(self, count: int, keys: np.ndarray) -> np.ndarray:
        """Points of equal weight, in random order."""
        uniform = hashed.uniform(hashed.key(keys, "resample"), count + 1)
        shares = (np.argsort(uniform[:, 1:], axis=1, kind="stable") + uniform[:, :1]) / count
        log_weights = np.nan_to_num(self.log_weights.astype("float64"), nan=-1e300, neginf=-1e300)
        edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
        chosen = [np.searchsorted(x, own * x[-1]) for x, own in zip(edges, shares)]
        return self.points[np.arange(len(chosen))[:, None], chosen]


def _drawn(q: Mixture, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal noise, and a component for each chain."""
    uniform = hashed.uniform(hashed.key(keys, "component"), 1)[..., 0]
    return hashed.normal(keys, q.size).astype("float64"), picked(q.log_shares, uniform)


def importance(densities: Densities, q: Mixture, count: int, label: str) -> Weighted:
    points = q.points(*_drawn(q, chain_keys(densities, count, label)))
    return Weighted(points, densities(points)[0] - q.log_density(points))


class _Chains:
    """They begin at `points`, or else at draws of q."""

    def __init__(
        self, densities: Densities, q: Mixture, keys: np.ndarray, points: np.ndarray | None = None
    ) -> None:
        self._keys, self._count = keys, 0
        if points is None:
            noise, components = _drawn(q, keys)
        else:
            noise, components = q.origins(points, hashed.uniform(keys, 1)[..., 0])
        self._at = partial(q.position, densities, components)
        self.position: Position = self._at(noise)

    def move(self, angles: np.ndarray, power: float) -> np.ndarray:
        """The chance with which each chain has accepted. `angles` suit a power of 1."""
        self._count += 1
        keys = hashed.key(self._keys, self._count)
        uniform = hashed.uniform(hashed.key(keys, "accept"), 2)
        chance = Chance(hashed.normal(keys, self.position.noise.shape[-1]), uniform[..., 0])
        angle = np.minimum(angles / math.sqrt(power), math.pi / 2)[:, None]
        angle = angle * (1 - _JITTER * uniform[..., 1])
        found = moved(self.position, self._at, angle, _KICKS, chance, power)
        self.position = found.position
        return found.acceptance


def tuned_angles(densities: Densities, q: Mixture, points: np.ndarray) -> np.ndarray:
    """For each row, the widest move that is mostly accepted near some draws of its density."""
    keys = chain_keys(densities, _TUNING_CHAINS, "tuning")
    chains = _Chains(densities, q, keys, points[:, :_TUNING_CHAINS])
    angles = np.full(len(keys), math.pi / 2)
    for gain in np.geomspace(2, 0.6, _TUNING_MOVES):
        acceptance = chains.move(angles, 1.0).mean(axis=1)
        angles = np.minimum(angles * np.exp(gain * (acceptance - _ACCEPTANCE)), math.pi / 2)
    return angles


def _start(q: Mixture) -> Mixture:
    factor = 1 + _WIDENING / math.sqrt(q.size)
    return Mixture(q.mean, [factor * x for x in q.roots], q.log_shares)


def _along(chains: _Chains, angles: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """Each chain's log weight for the way from the first power to the last."""
    log_weights = (powers[1] - powers[0]) * chains.position.excess
    for power, following in pairwise(powers[1:]):
        chains.move(angles, power)
        log_weights += (following - power) * chains.position.excess
    return log_weights


def annealed(
    densities: Densities, q: Mixture, angles: np.ndarray, n_chains: int, n_steps: int
) -> Weighted:
    """The mean weight estimates the integral, so its logarithm is too low on average."""
    chains = _Chains(densities, _start(q), chain_keys(densities, n_chains, "annealed", n_steps))
    log_weights = _along(chains, angles, np.linspace(0, 1, n_steps + 1))
    return Weighted(chains.position.values, log_weights)


def annealed_back(
    densities: Densities, q: Mixture, angles: np.ndarray, points: np.ndarray, n_steps: int
) -> np.ndarray:
    """Log weights from exact draws of the density. Their mean estimates one over the integral."""
    chains = _Chains(densities, _start(q), chain_keys(densities, points.shape[1], "back"), points)
    return _along(chains, angles, np.linspace(1, 0, n_steps + 1))


def settled(
    densities: Densities,
    q: Mixture,
    angles: np.ndarray,
    points: np.ndarray,
    keys: np.ndarray,
    n_moves: int,
) -> np.ndarray:
    """The points after some moves, each under its own chain's density."""
    chains = _Chains(densities, q, keys, points)
    for _ in range(n_moves):
        chains.move(angles, 1.0)
    return chains.position.values
