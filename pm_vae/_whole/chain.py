"""A Markov chain on the scales and on the noise of the field's Gaussian.

A step proposes new scales with the noise held, so that the field follows them and no funnel slows
it. Then the noise moves with the scales held.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pm_vae._anneal.moves import Chance, Position, moved
from pm_vae._marginal.proposal import Proposal
from pm_vae._whole.conditionals import Conditional
from pm_vae._whole.laplace import Gaussian

Gradient = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]

# The noise turns through a quarter of a circle, give or take this share.
_JITTER = 0.1
# A random walk's step, in standard deviations, is this over the root of the number of scales.
_WALK = 2.0
# Proposals are drawn so many at a time.
_STOCK = 32


@dataclass(frozen=True, eq=False)
class Kernel:
    """All that decides how chains move. Warm-up changes it between windows."""

    gradient: Gradient
    conditional: Conditional
    proposal: Proposal
    # The mean of the noise under the posterior, which is not 0 if that is skewed.
    shift: np.ndarray
    # Kicks in a move of the noise.
    n_kicks: int = 2
    # Whether every second proposal is a step of a random walk.
    walks: bool = True

    def position(self, scales: np.ndarray, gaussian: Gaussian, noise: np.ndarray) -> Position:
        field = gaussian.mean + gaussian.root.times(self.shift + noise)
        value, gradient = self.gradient(scales, field)
        excess = value + gaussian.log_volume + float(noise @ noise) / 2
        force = gaussian.root.transposed_times(gradient) + noise
        return Position(noise, field, np.array(value), np.array(excess), force)

    def log_weight(self, scales: np.ndarray, noise: np.ndarray) -> float:
        """log p - log q at a draw of the proposal and of the noise."""
        gaussian = self.conditional(scales)
        if gaussian is None:
            return -math.inf
        excess = float(self.position(scales, gaussian, noise).excess)
        return excess - float(self.proposal.log_density(scales[None])[0])


class Step(NamedTuple):
    scales: np.ndarray
    position: Position
    # The chance of accepting a draw of the proposal, or NaN if none was made; and that of the move.
    scale_acceptance: float
    acceptance: float
    energy: float
    has_diverged: bool


class Chain:
    def __init__(self, kernel: Kernel, scales: np.ndarray, rng: np.random.Generator) -> None:
        self._rng, self._scales, self._count = rng, scales, 0
        self._noise = rng.normal(size=len(kernel.shift))
        self.use(kernel)

    def use(self, kernel: Kernel) -> None:
        """Go on with another kernel, from the same scales and noise."""
        gaussian = kernel.conditional(self._scales)
        if gaussian is None:
            self._scales = kernel.proposal.mean
            gaussian = kernel.conditional(self._scales)
        assert gaussian is not None
        self._kernel, self._gaussian = kernel, gaussian
        self._position = kernel.position(self._scales, gaussian, self._noise)
        self._proposals, self._log_proposal = self._proposed(), self._log_density(self._scales)

    def _log_density(self, scales: np.ndarray) -> float:
        return float(self._kernel.proposal.log_density(scales[None])[0])

    def _proposed(self) -> Iterator[tuple[np.ndarray, float]]:
        while True:
            # The second draw of each pair mirrors the first, and is not independent.
            draws = self._kernel.proposal.draw(self._rng, 2 * _STOCK)[::2]
            yield from zip(draws, self._kernel.proposal.log_density(draws))

    def _move_scales(self) -> float:
        kernel, rng, size = self._kernel, self._rng, len(self._scales)
        is_walk, log_ratio = kernel.walks and self._count % 2, 0.0
        if is_walk:
            step = _WALK / math.sqrt(size) * rng.normal(size=size)
            scales = self._scales + kernel.proposal.spread @ step
            log_proposal = self._log_density(scales)
        else:
            scales, log_proposal = next(self._proposals)
            log_ratio = self._log_proposal - log_proposal
        gaussian, acceptance = kernel.conditional(scales), 0.0
        if gaussian is not None:
            position = kernel.position(scales, gaussian, self._noise)
            if math.isfinite(position.excess):
                gain = float(position.excess - self._position.excess)
                acceptance = math.exp(min(0.0, gain + log_ratio))
            if rng.random() < acceptance:
                self._scales, self._gaussian, self._position = scales, gaussian, position
                self._log_proposal = log_proposal
        return math.nan if is_walk else acceptance

    def step(self) -> Step:
        self._count += 1
        scale_acceptance = self._move_scales() if len(self._scales) else 1.0
        kernel, angle = self._kernel, math.pi / 2 * (1 + self._rng.uniform(-_JITTER, _JITTER))

        def at(noise: np.ndarray) -> Position:
            return kernel.position(self._scales, self._gaussian, noise)

        chance = Chance(self._rng.normal(size=len(self._noise)), self._rng.random(()))
        move = moved(self._position, at, angle, kernel.n_kicks, chance)
        self._position, self._noise = move.position, move.position.noise
        outcome = (float(move.acceptance), float(move.energy), bool(move.has_diverged))
        return Step(self._scales, move.position, scale_acceptance, *outcome)
