"""Draws without a chain, where the field is exactly Gaussian given the scales."""

import math
from dataclasses import replace

import numpy as np

from pm_vae._marginal import reweighting
from pm_vae._marginal.calibration import Calibration, GlobalDraws
from pm_vae._marginal.run import Run
from pm_vae._whole.conditionals import Anchor, refitted, remembered
from pm_vae._whole.field import Field

# One draw in so many is held against the density, which a hard bound could make differ.
_CHECKED_EVERY = 4
# In seconds for a factorization. Below it, the scales get an effective draw for each of the field.
_IS_CHEAP_BELOW = 1e-3
# In standard deviations. Farther out a factorization may lose its digits, which a weight forgives.
_TRUSTED_WITHIN = 5.0


def draw(field: Field, anchor: Anchor, run: Run, rng: np.random.Generator) -> GlobalDraws | None:
    """The scales and then the field, by (draw, value), or None if a check fails."""
    conditional = remembered(field.laplace, refitted(field.laplace, anchor))
    seconds = field.costs.factorization
    count, n_scales = run.chains * run.draws, len(anchor.peak.point)
    probe = rng.normal(size=field.density.size)

    def value(scales: np.ndarray) -> float:
        gaussian = conditional(scales)
        if gaussian is None:
            return -math.inf
        if np.abs(anchor.standardized(scales)).max() > _TRUSTED_WITHIN:
            return field.laplace.log_weight(scales, gaussian, probe)
        return gaussian.log_mass

    def values(points: np.ndarray) -> np.ndarray:
        return np.array(field.each(value, points, seconds))

    if n_scales:
        wanted = max(count, run.wanted) if seconds < _IS_CHEAP_BELOW else run.wanted
        found = reweighting.reweighted(values, anchor.peak, wanted, count, rng)
    else:
        checks = Calibration("sparse", [], anchor.middle.log_mass, 0.0, effective_size=count)
        found = GlobalDraws(np.zeros((count, 0)), checks)
    if found is None:
        return None
    draws = rng.normal(size=(count, n_scales + field.density.size))
    draws[:, :n_scales] = found.draws

    def fill(numbers: np.ndarray) -> bool:
        """Turn the noise of the draws that share their scales into the field."""
        scales, is_exact = found.draws[numbers[0]], True
        gaussian = conditional(scales)
        assert gaussian is not None
        for number in numbers:
            noise = draws[number, n_scales:]
            if number % _CHECKED_EVERY == 0:
                is_exact &= field.laplace.is_exact_at(scales, gaussian, noise)
            noise[:] = gaussian.mean + gaussian.root.times(noise)
        return is_exact

    changes = np.flatnonzero(np.diff(found.draws, axis=0).any(axis=1)) + 1
    if not all(field.each(fill, np.split(np.arange(count), changes), seconds)):
        return None
    return GlobalDraws(draws, replace(found.checks, method="sparse"))
