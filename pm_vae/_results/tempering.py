"""Sequential Monte Carlo from a prior to a posterior far in its tail, for many cases at once.

The conditions come in by degrees, so the particles follow every mode that the prior reaches.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy.special import logsumexp

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Schedule:
    # The fraction of the particles that each rise in temperature leaves effective.
    effective_fraction: float = 0.5
    # Metropolis moves at each temperature, plus one for each dimension.
    least_moves: int = 6
    # A move is a difference of two particles times a factor from this range. Within one of
    # several modes only the small ones are accepted.
    stretches: tuple[float, float] = (0.05, 1.5)
    # The last temperature is reached after this many, even where no particle fits the conditions.
    most_temperatures: int = 200
    # Halvings in the search for a rise, whose logarithm is sought down to that of this one.
    bisections: int = 20
    least_rise: float = 1e-12


SCHEDULE = Schedule()


class Particles(NamedTuple, Generic[K]):
    """All arrays are by (case, particle)."""

    values: dict[K, np.ndarray]
    log_priors: dict[K, np.ndarray]
    log_likelihood: np.ndarray

    def mapped(self, change: Callable[..., np.ndarray], *others: "Particles[K]") -> "Particles[K]":
        every = (self, *others)
        return Particles(
            {key: change(*(x.values[key] for x in every)) for key in self.values},
            {key: change(*(x.log_priors[key] for x in every)) for key in self.values},
            change(*(x.log_likelihood for x in every)),
        )


# Given some of the values, it draws the others from their prior and scores them all.
Completion = Callable[[Mapping[K, np.ndarray]], Particles[K]]


def effective_size(log_weights: np.ndarray) -> np.ndarray:
    """Kish's, along the last axis."""
    log_weights = log_weights - log_weights.max(axis=-1, keepdims=True)
    return np.exp(2 * logsumexp(log_weights, axis=-1) - logsumexp(2 * log_weights, axis=-1))


def _next_temperature(log_likelihood: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    wanted = SCHEDULE.effective_fraction * log_likelihood.shape[1]
    low, high = np.full(temperature.shape, np.log(SCHEDULE.least_rise)), np.ones(temperature.shape)
    for _ in range(SCHEDULE.bisections):
        middle = (low + high) / 2
        is_mild = (effective_size(np.exp(middle) * log_likelihood) > wanted)[:, None]
        low, high = np.where(is_mild, middle, low), np.where(is_mild, high, middle)
    return np.minimum(temperature + np.exp(low), 1.0)


def _resampled(
    particles: Particles[K], log_weights: np.ndarray, rng: np.random.Generator
) -> Particles[K]:
    """Systematic resampling, which leaves particles of equal weight as they are."""
    n_cases, size = log_weights.shape
    edges = np.cumsum(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), axis=1)
    picks = [np.searchsorted(x, (np.arange(size) + rng.random()) / size * x[-1]) for x in edges]
    return particles.mapped(lambda x: x[np.arange(n_cases)[:, None], np.array(picks)])


def _broadcast(by_particle: np.ndarray, like: np.ndarray) -> np.ndarray:
    return by_particle.reshape(*by_particle.shape, *[1] * (like.ndim - 2))


def _stepped(
    values: Mapping[K, np.ndarray], shape: tuple[int, ...], rng: np.random.Generator
) -> dict[K, np.ndarray]:
    """Differential evolution, whose steps have the population's shape and keep linear ties."""
    first, second = rng.permutation(shape[1]), rng.permutation(shape[1])
    low, high = np.log(SCHEDULE.stretches)
    stretch = np.exp(rng.uniform(low, high, shape))
    return {k: x + _broadcast(stretch, x) * (x[:, first] - x[:, second]) for k, x in values.items()}


def _metropolis(
    old: Particles[K],
    complete: Completion[K],
    proposed: Mapping[K, np.ndarray],
    temperature: np.ndarray,
    rng: np.random.Generator,
) -> Particles[K]:
    """What `proposed` leaves out is drawn from its prior, which so cancels from the ratio."""
    new = complete(proposed)
    log_ratio = temperature * (new.log_likelihood - old.log_likelihood)
    for key in proposed:
        log_ratio += new.log_priors[key] - old.log_priors[key]
    accepts = -rng.exponential(size=log_ratio.shape) < log_ratio

    def chosen(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(_broadcast(accepts, x), x, y)

    return new.mapped(chosen, old)


def tempered(
    complete: Completion[K], discrete: Collection[K], rng: np.random.Generator
) -> dict[K, np.ndarray]:
    """Particles of equal weight from each case's posterior, in random order."""
    particles = complete({})
    shape = particles.log_likelihood.shape
    n_dims = sum(x[0, 0].size for x in particles.values.values())
    temperature = np.zeros((shape[0], 1))
    for remaining in reversed(range(SCHEDULE.most_temperatures)):
        before, temperature = temperature, _next_temperature(particles.log_likelihood, temperature)
        if not remaining:
            temperature = np.ones_like(temperature)
        particles = _resampled(particles, (temperature - before) * particles.log_likelihood, rng)
        for _ in range(SCHEDULE.least_moves + n_dims):
            held = {key: x for key, x in particles.values.items() if key in discrete}
            free = {key: x for key, x in particles.values.items() if key not in discrete}
            if free:
                proposed = held | _stepped(free, shape, rng)
                particles = _metropolis(particles, complete, proposed, temperature, rng)
            if held:
                kept = {key: particles.values[key] for key in free}
                particles = _metropolis(particles, complete, kept, temperature, rng)
        if temperature.min() == 1:
            break
    order = rng.permutation(shape[1])
    return {key: x[:, order] for key, x in particles.values.items()}
