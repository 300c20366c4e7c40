"""Refusing requests that could never finish or would not fit in memory, before any work is done."""

import math
from collections.abc import Mapping

import psutil

from pm_vae._base import cgroups
from pm_vae._base.validate import whole_number

# A fit of more steps, or a result of more draws, would not finish.
MOST_STEPS = 10**9
MOST_DRAWS = 10**7
# The most entries of a latent variable, units of a layer, or rows of a chunk.
LARGEST_SIZE = 10**6
MOST_LAYERS = 100
# A weight is held with its gradient, its optimizer state and their next values.
_COPIES_OF_A_WEIGHT = 5
# A smaller request is granted without asking the system how much is free.
_ALWAYS_GRANTED_BYTES = 2**24
# The rest is for working space, and for whatever the user does with the result.
_USABLE_SHARE_OF_MEMORY = 0.6


def steps(name: str, value: object, minimum: int = 1) -> int:
    return whole_number(name, value, minimum, (MOST_STEPS, "steps"))


def draws(name: str, value: object, minimum: int = 1) -> int:
    return whole_number(name, value, minimum, (MOST_DRAWS, "draws"))


def size(name: str, value: object, minimum: int = 1) -> int:
    return whole_number(name, value, minimum, (LARGEST_SIZE, "for a size"))


def depth(name: str, value: object) -> int:
    return whole_number(name, value, 1, (MOST_LAYERS, "layers"))


def _free_bytes() -> float:
    # psutil reports the host's memory, even inside a container.
    free = max(0, min(psutil.virtual_memory().available, cgroups.free_bytes()))
    process = psutil.Process()
    # A cluster's scheduler may cap the process far below what the machine has.
    cap = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return free if cap < 0 else max(0, min(free, cap - process.memory_info().vms))


def require_memory(
    shapes: Mapping[str, tuple[int, ...]], way_out: str, what: str = "The result", copies: int = 1
) -> None:
    sizes = {name: 8 * copies * math.prod(shape) for name, shape in shapes.items()}
    needed = sum(sizes.values())
    if needed <= _ALWAYS_GRANTED_BYTES:
        return
    free = _free_bytes()
    if needed > _USABLE_SHARE_OF_MEMORY * free:
        largest = max(sizes, key=lambda name: sizes[name])
        raise ValueError(
            f"{what} would take {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are "
            f"free. Its largest part is {largest!r}, of shape {shapes[largest]}. {way_out}"
        )


def require_room_for(name: str, shape: tuple[int, ...]) -> None:
    """Call this before making the first value of a trained array."""
    fix = "Lower the latent size or the sizes of the layers."
    require_memory({name: shape}, fix, "Training", _COPIES_OF_A_WEIGHT)
