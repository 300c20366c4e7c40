"""The grid on which a column's numbers lie, such as cents, or multiples of five."""

from typing import TypedDict

import numpy as np

# Numbers with more digits than this count as unrounded.
_MOST_DECIMALS, _MOST_DIGITS = 6, 14


class Rounding(TypedDict):
    """The grid is the origin plus multiples of the step. A step of 0 means no grid."""

    step: float
    origin: float
    decimals: int


def rounding_of(x: np.ndarray, precision: float) -> Rounding:
    """`precision` is the relative error of the dtype in which the numbers came."""
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = x * 10.0**decimals
        size = np.abs(scaled)
        # A tolerance that is no longer small would find a grid in any numbers.
        if size.max() > 10.0**_MOST_DIGITS or (decimals and precision * np.median(size) > 0.02):
            break
        if np.all(np.abs(scaled - np.round(scaled)) <= 2 * precision * size):
            whole = np.unique(np.round(scaled).astype("int64"))
            step = max(int(np.gcd.reduce(np.diff(whole))), 1)
            origin = int(whole[0] % step)
            return Rounding(
                step=step / 10**decimals, origin=origin / 10**decimals, decimals=decimals
            )
    return Rounding(step=0.0, origin=0.0, decimals=0)


def rounded(x: np.ndarray, step: float, origin: float, decimals: int) -> np.ndarray:
    if not step:
        return x
    return np.round(origin + step * np.round((x - origin) / step), int(decimals))
