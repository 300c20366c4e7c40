"""The likelihood of the point estimates, with the global variables integrated out by a few draws.

The draws move and shrink with the estimates, so few suffice, even as a variance goes to zero.
"""

import math

import numpy as np
from scipy import special

from pm_vae._marginal.peak import Peak, Target

# The natural logarithm of the most by which a spread may change, which keeps squares finite.
_MOST_GROWTH = 100.0


class Averaged:
    """A target near `origin`, where the variables have `peak`. `whole` takes them both.

    `noise` is standard normal, in mirrored pairs. `steps` are for differences in each estimate.
    """

    def __init__(
        self,
        whole: Target,
        peak: Peak,
        origin: np.ndarray,
        noise: np.ndarray,
        steps: np.ndarray,
        is_bounded: np.ndarray,
    ) -> None:
        self.whole, self.origin = whole, origin
        self.offsets, self.log_proposal = noise @ peak.factor.T, -(noise**2).sum(axis=1) / 2
        covariance, moves = peak.factor @ peak.factor.T, np.diag(steps)
        # One more Newton step, since an error of the mode would not shrink with the spread.
        self.mode = peak.point + covariance @ self._gradients(peak.point[None], origin)[0]
        still = np.zeros(len(self.mode))
        changes = [self._change(self.mode[None], still, move)[0] for move in moves]
        # By (variable, estimate): the derivatives of the mode, and of the log standard deviation.
        self.slopes = covariance @ np.transpose(changes) / steps
        self.growth = np.zeros_like(self.slopes)
        for entry in np.flatnonzero(is_bounded):
            change = self._change(
                self.mode + self.offsets, self.slopes @ moves[entry], moves[entry]
            )
            response = np.nan_to_num(change) @ covariance / steps[entry]
            along = (response * self.offsets).sum(axis=0) / (self.offsets**2).sum(axis=0)
            # No standard deviation follows a scale faster than in proportion.
            self.growth[:, entry] = np.clip(along / 2, -1, 1)

    def _gradients(self, draws: np.ndarray, points: np.ndarray) -> np.ndarray:
        return np.array([self.whole(np.r_[x, points])[1][: len(x)] for x in draws])

    def _change(self, draws: np.ndarray, shift: np.ndarray, move: np.ndarray) -> np.ndarray:
        """How each draw's gradient changes as the draws shift and the estimates move."""
        ahead = self._gradients(draws + shift, self.origin + move)
        return (ahead - self._gradients(draws - shift, self.origin - move)) / 2

    def _log_changes(self, points: np.ndarray) -> np.ndarray:
        return np.clip(self.growth * (points - self.origin), -_MOST_GROWTH, _MOST_GROWTH)

    def centre(self, points: np.ndarray) -> np.ndarray:
        """The variables' mode at other estimates. Shrinkage moves it with their variance."""
        slopes = self.slopes * special.exprel(2 * self._log_changes(points))
        return self.mode + slopes @ (points - self.origin)

    def __call__(self, points: np.ndarray) -> tuple[float, np.ndarray]:
        count, changes = len(self.mode), self._log_changes(points)
        offsets = self.offsets * np.exp(changes.sum(axis=1))
        found = [self.whole(np.r_[x, points]) for x in self.centre(points) + offsets]
        log_weights = np.array([value for value, _ in found]) - self.log_proposal
        if not np.isfinite(log_weights).any():
            return -math.inf, np.zeros(len(points))
        weights = special.softmax(log_weights)
        gradients = np.nan_to_num([gradient for _, gradient in found])
        by_centre = weights @ gradients[:, :count] @ (self.slopes * np.exp(2 * changes))
        by_spread = (weights @ (gradients[:, :count] * offsets) + 1) @ self.growth
        value = special.logsumexp(log_weights) + changes.sum()
        return float(value), weights @ gradients[:, count:] + by_centre + by_spread
