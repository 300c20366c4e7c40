"""Checks of options, shared by every entry point so that their errors read alike."""

import math
import numbers
import sys
import warnings
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")

# A warning points at the first frame that belongs to none of these.
_INNER_PACKAGES = ("pm_vae", "contextlib", "pytensor", "pymc")


def whole_number(
    name: str, value: Any, minimum: int = 1, limit: tuple[int, str] | None = None
) -> int:
    """The value as an int. `limit` is the largest that is allowed, with its unit."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value < math.inf and value == int(value)):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if limit is not None:
        largest, unit = limit
        if value > largest:
            raise ValueError(
                f"{name} is {int(value):,}, above the limit of {largest:,} {unit}. Lower it."
            )
    return int(value)


def non_negative(name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and float(value) >= 0):
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def positive(name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {quoted(choices)}, not {value!r}.")
    return value


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep the call."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _INNER_PACKAGES:
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_if_channels_first(name: str, height: int, width: int, channels: int) -> None:
    if height in (1, 3) and min(width, channels) > 4:
        warn(
            f"{name!r} is read as images of {height} by {width} with {channels} channels, but they "
            "look channels-first. If so, move the channels last with np.moveaxis(images, 1, -1), "
            "or give layers channels_first=True."
        )


def quoted(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown
