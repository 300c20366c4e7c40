"""A log density, which is all that the algorithms of this folder know of a model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pm_vae._marginal.peak import Peak, Target, find_peak


@dataclass(frozen=True)
class LogDensity:
    """A function of a vector, which gives the log density there and its gradient.

    Attributes
    ----------
    evaluate
        That function. The value is -inf where the density is not finite.
    is_bounded
        For each entry, whether it is a logarithm or the like, on which long steps are unsafe.
    restart
        It is called before each search, for a density that remembers work done at earlier points.
    """

    evaluate: Target
    is_bounded: np.ndarray
    restart: Callable[[], None] = lambda: None

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        return self.evaluate(point)

    def given(self, last: np.ndarray) -> "LogDensity":
        """The log density and gradient of the first entries, with the `last` ones held fixed."""
        count = len(self.is_bounded) - len(last)

        def evaluate(first: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.evaluate(np.r_[first, last])
            return value, gradient[:count]

        return LogDensity(evaluate, self.is_bounded[:count], self.restart)

    def peak_from(self, start: np.ndarray, factor: np.ndarray | None = None) -> Peak:
        """The mode that a search from `start` reaches. `factor` is a guess of the peak's."""
        self.restart()
        return find_peak(self.evaluate, start, self.is_bounded, factor)
