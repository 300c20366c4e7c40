"""Refusing results that would not fit in memory, before any work is done."""

import math
from collections.abc import Mapping

import psutil


def require_memory(shapes: Mapping[str, tuple[int, ...]], way_out: str) -> None:
    sizes = {name: 8 * math.prod(shape) for name, shape in shapes.items()}
    needed, available = sum(sizes.values()), psutil.virtual_memory().available
    # The rest is for working space, and for whatever the user does with the result.
    if needed > 0.6 * available:
        largest = max(sizes, key=lambda name: sizes[name])
        raise ValueError(
            f"The result would take {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} "
            f"GB are free. Its largest part is {largest!r}, of shape {shapes[largest]}. {way_out}"
        )
