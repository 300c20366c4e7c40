"""Objectives and guides describe themselves for the file, in plain values."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NoReturn, TypeAlias

import numpy as np

Plain: TypeAlias = "bool | int | float | str | list[Plain] | dict[str, Plain] | None"

# Written in place of a value that a file cannot hold.
CODE = "a Python function"


def absent(*args: object) -> NoReturn:
    """Stands for a function that was not passed again, so that saving again marks it too."""
    raise AssertionError("A fit that lacks options does not train.")


def plain(value: object) -> Plain:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Described):
        value = {"class": type(value).__name__, **value.describe()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    # NaN would differ from itself.
    if isinstance(value, Enum) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    return value if isinstance(value, None | int | float | str) else CODE


class Described:
    def describe(self) -> Mapping[str, object]:
        """The options that a saved fit records, by default the public attributes.

        A checkpoint is refused if they have changed. Functions and other objects are not compared.
        """
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}
