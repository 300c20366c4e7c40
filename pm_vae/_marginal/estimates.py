"""The maximum of the point estimates' likelihood, with the variables integrated out too."""

import numpy as np

from pm_vae._marginal.averaged import Averaged
from pm_vae._marginal.density import LogDensity
from pm_vae._marginal.maximum import Maximum, maximum
from pm_vae._marginal.peak import Peak, find_peak

# Pairs of mirrored draws of the variables: one for each variable, within these bounds.
_FEWEST_PAIRS = 8
_MOST_PAIRS = 32
# The draws are placed anew at most this often.
_MOST_ROUNDS = 8
# The estimates have settled when a round moves them by under this many standard errors.
_SETTLED = 0.2
# On a plain, one more step of this length from the boundary makes no difference.
_SETTLED_ON_A_PLAIN = 1.5


def _mirrored_noise(size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws in pairs, whose covariance is exact where there are enough."""
    half = rng.normal(size=(int(np.clip(size, _FEWEST_PAIRS, _MOST_PAIRS)), size))
    if size <= len(half):
        half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.r_[half, -half]


def with_variables_integrated_out(
    joint: LogDensity, peak: Peak, estimates: np.ndarray, rng: np.random.Generator
) -> tuple[Maximum, Peak]:
    """The point estimates, and the variables' peak there.

    `joint` takes the variables and then the estimates. `peak` is the variables' at `estimates`.
    """
    is_bounded, noise = joint.is_bounded[len(peak.point) :], _mirrored_noise(len(peak.point), rng)
    units, factor = np.zeros(len(estimates)), None
    for _ in range(_MOST_ROUNDS):
        origin = estimates
        steps = np.where(units > 0, 1e-3 * units, 1e-5 * (1 + np.abs(origin)))
        averaged = Averaged(joint, peak, origin, noise, steps, is_bounded)
        # A search would wander over a plain, so only `maximum` goes on from one.
        is_on_plain = factor is not None and not units.all()
        end = origin if is_on_plain else find_peak(averaged, origin, is_bounded, factor).point
        found = maximum(averaged, end, is_bounded)
        estimates, factor = found.peak.point, found.peak.factor
        # The draws hold over about one unit of a logarithm, however large its error.
        units = np.where(is_bounded, np.minimum(found.peak.sd, 1), found.peak.sd)
        peak = joint.given(estimates).peak_from(averaged.centre(estimates), peak.factor)
        tolerance = np.where(units > 0, _SETTLED * units, _SETTLED_ON_A_PLAIN)
        if np.all(np.abs(estimates - origin) < tolerance):
            return found, peak
    return found._replace(peak=found.peak._replace(is_mode=False)), peak
