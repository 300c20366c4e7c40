"""Random numbers as a function of a key, made with the SplitMix64 hash.

Noise that depends only on (seed, step, position) or on (seed, row, draw) is what makes a fit the
same on every runner, after a restart, on several machines, and for any size of chunk.
"""

import math
import zlib

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pm_vae._base.types import Seed

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def key(*parts: ArrayLike) -> np.ndarray:
    """Keys from names, whole numbers and arrays of them, which broadcast."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        number = zlib.crc32(part.encode()) if isinstance(part, str) else part
        state = _mix(state * _GOLDEN + np.asarray(number).astype(np.uint64) + _GOLDEN)
    return state


def generator(*parts: ArrayLike) -> np.random.Generator:
    return np.random.default_rng(int(key(*parts)[0]))


def seed_from(random_seed: Seed) -> int:
    """One whole number from anything that seeds NumPy; None gives a fresh one."""
    try:
        return int(np.random.default_rng(random_seed).integers(2**63))
    except (TypeError, ValueError):
        raise ValueError(
            f"random_seed must be a non-negative integer or a Generator, not {random_seed!r}."
        ) from None


def bits(keys: np.ndarray, count: int, dtype: DTypeLike) -> np.ndarray:
    """`count` unsigned integers for each key, along a new last axis."""
    words = math.ceil(count * np.dtype(dtype).itemsize / 8)
    steps = np.arange(1, words + 1, dtype=np.uint64) * _GOLDEN
    return _mix(keys[..., None] + steps).view(dtype)[..., :count]


def uniform(keys: np.ndarray, count: int) -> np.ndarray:
    """Uniform numbers that lie strictly between 0 and 1, also in float32."""
    top = (bits(keys, count, np.uint32) >> np.uint32(9)).astype(np.float32)
    return (top + np.float32(0.5)) * np.float32(2**-23)


def normal(keys: np.ndarray, count: int) -> np.ndarray:
    """Standard normal numbers, by Box and Muller's transformation."""
    half = math.ceil(count / 2)
    u = (bits(keys, 2 * half, np.uint32).astype(np.float32) + np.float32(0.5)) * np.float32(2**-32)
    radius = np.sqrt(np.float32(-2) * np.log(u[..., :half]))
    angle = np.float32(2 * np.pi) * u[..., half:]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)], -1)[..., :count]


def fingerprints(values: np.ndarray) -> np.ndarray:
    """A key for each row of an array, from its contents as float32."""
    flat = np.asarray(values, np.float32).reshape(len(values), math.prod(values.shape[1:]))
    flat = flat + np.float32(0)  # -0 becomes 0
    words = np.where(np.isnan(flat), np.float32(np.nan), flat).view(np.uint32)
    weights = bits(key("fingerprint"), flat.shape[1], np.uint64)[0] | np.uint64(1)
    return (words * weights).sum(axis=1, dtype=np.uint64)
