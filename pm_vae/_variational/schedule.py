"""How the rate changes over a run of steps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Shape = Literal["whole", "level", "linear", "cubic"]

# A whole cycle warms up for a twentieth of its steps, but no longer than this.
_LONGEST_WARM_UP = 200
# That of a level rate, whose length is not known in advance.
_WARM_UP = 50


@dataclass(frozen=True)
class Cycle:
    """Steps over which the rate is `peak` times its full value at most.

    A "whole" cycle rises and falls to zero. A "level" one rises and stays. The others only fall.
    """

    start: int
    stop: int
    peak: float = 1.0
    shape: Shape = "whole"
    # A weight decay that the fit has added to its optimizer's.
    decay: float = 0.0

    def factors(self, steps: np.ndarray, holds: bool = False) -> np.ndarray:
        """A whole cycle falls as a cosine, or if the rate `holds`, in a line over its last half."""
        length, done = max(self.stop - self.start, 1), steps - self.start
        part = np.minimum(done / length, 1)
        if self.shape == "level":
            return self.peak * np.minimum(1, (done + 1) / _WARM_UP)
        if self.shape == "linear":
            return self.peak * (1 - part)
        if self.shape == "cubic":
            return self.peak * (1 - part) ** 3
        warm = np.minimum(1, (done + 1) / np.clip(length / 20, 1, _LONGEST_WARM_UP))
        if holds:
            return self.peak * warm * np.minimum(1, 2 * (1 - part))
        return self.peak * warm * 0.5 * (1 + np.cos(np.pi * part))
