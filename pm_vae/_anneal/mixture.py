"""For each row, a mixture of Gaussians."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pm_vae._anneal.density import Densities
from pm_vae._anneal.moves import Position

# A Gaussian has correlations within blocks of up to so many values. Its cost grows with the cube.
_MOST_VALUES_IN_A_BLOCK = 128


@cache
def blocks_of(size: int) -> list[slice]:
    edges = np.linspace(0, size, math.ceil(size / _MOST_VALUES_IN_A_BLOCK) + 1).astype(int)
    return list(map(slice, edges[:-1], edges[1:]))


def times(vectors: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Row vectors times a matrix with these blocks on its diagonal."""
    parts = [vectors[..., block] @ x for block, x in zip(blocks_of(vectors.shape[-1]), matrices)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _transposed(matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.ascontiguousarray(x.mT) for x in matrices]


def _own(by_component: np.ndarray, components: np.ndarray) -> np.ndarray:
    """From (row, component, chain, value) to each chain's own component."""
    if by_component.shape[1] == 1:
        return by_component[:, 0]
    n_rows, n_chains = components.shape
    return by_component[np.arange(n_rows)[:, None], components, np.arange(n_chains)]


def picked(log_weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A place along the last axis of the weights for each uniform number along its own."""
    edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=-1, keepdims=True)), axis=-1)
    return (edges[..., None, :-1] < uniform[..., None] * edges[..., None, -1:]).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A component's draw is its mean plus a row of standard normal noise times its roots."""

    # By (row, component, value).
    mean: np.ndarray
    # For each block, by (row, component, noise, value).
    roots: Sequence[np.ndarray]
    # By (row, component).
    log_shares: np.ndarray

    @classmethod
    def diagonal(cls, mean: np.ndarray, sd: np.ndarray) -> "Mixture":
        roots = [sd[..., None, x] * np.eye(x.stop - x.start) for x in blocks_of(mean.shape[-1])]
        return cls(mean, roots, np.full(mean.shape[:2], -math.log(mean.shape[1])))

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    @cached_property
    def log_volume(self) -> np.ndarray:
        """The logarithm of one over each component's density at its mean."""
        log_determinant = np.sum([np.linalg.slogdet(x)[1] for x in self.roots], axis=0)
        return log_determinant + self.size * math.log(2 * math.pi) / 2

    @cached_property
    def _inverses(self) -> list[np.ndarray]:
        return [np.linalg.inv(x) for x in self.roots]

    @cached_property
    def _transposed_inverses(self) -> list[np.ndarray]:
        return _transposed(self._inverses)

    @cached_property
    def _transposed_roots(self) -> list[np.ndarray]:
        return _transposed(self.roots)

    def select(self, rows: np.ndarray) -> "Mixture":
        return Mixture(self.mean[rows], [x[rows] for x in self.roots], self.log_shares[rows])

    def with_rows(self, rows: np.ndarray, other: "Mixture") -> "Mixture":
        """A copy in which some rows have the mixtures of `other`."""
        arrays = [np.array(x) for x in (self.mean, self.log_shares, *self.roots)]
        for whole, part in zip(arrays, (other.mean, other.log_shares, *other.roots)):
            whole[rows] = part
        return Mixture(arrays[0], arrays[2:], arrays[1])

    def widened(self, factor: float, share: float) -> "Mixture":
        """With a wider copy of each component, which bounds the weights in a heavy tail."""
        shares = [self.log_shares + math.log(1 - share), self.log_shares + math.log(share)]
        return Mixture(
            np.concatenate([self.mean, self.mean], axis=1),
            [np.concatenate([x, factor * x], axis=1) for x in self.roots],
            np.concatenate(shares, axis=1),
        )

    def points(self, noise: np.ndarray, components: np.ndarray) -> np.ndarray:
        return _own(self.mean[:, :, None] + times(noise[:, None], self.roots), components)

    def whitened(self, points: np.ndarray) -> np.ndarray:
        """The noise that gives the points, by (row, component, chain, value)."""
        return times(points[:, None] - self.mean[:, :, None], self._inverses)

    def _log_terms(self, whitened: np.ndarray) -> np.ndarray:
        return (self.log_shares - self.log_volume)[..., None] - np.vecdot(whitened, whitened) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self._log_terms(self.whitened(points)), axis=1)

    def origins(self, points: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A draw of the noise and of the component that the points came from."""
        whitened = self.whitened(points)
        components = picked(self._log_terms(whitened).mT, uniform[..., None])[..., 0]
        return _own(whitened, components), components

    def position(self, densities: Densities, components: np.ndarray, noise: np.ndarray) -> Position:
        """Each chain keeps its component, and so follows that component's share of the density."""
        points = self.points(noise, components)
        values, gradients = densities(points)
        if self.mean.shape[1] == 1:
            log_q = -np.vecdot(noise, noise) / 2 - self.log_volume
            force = times(gradients[:, None], self._transposed_roots)[:, 0] + noise
            return Position(noise, points, values, values - log_q, force)
        whitened = self.whitened(points)
        terms = self._log_terms(whitened)
        log_q = np.logaddexp.reduce(terms, axis=1)
        shares = np.exp(terms - log_q[:, None])[..., None]
        gradients = gradients + times(shares * whitened, self._transposed_inverses).sum(axis=1)
        force = _own(times(gradients[:, None], self._transposed_roots), components)
        return Position(noise, points, values, values - log_q, force)
