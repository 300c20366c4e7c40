"""Two numbers that stand for an array, so that a file can tell a change without holding it."""

import numpy as np
from numpy.typing import ArrayLike

from pm_vae._base import hashed


def digest(values: ArrayLike) -> np.ndarray:
    """A weighted sum that any changed entry moves, and the norm that bounds its rounding error.

    Both keep 24 bits, since a sum to the last digit could be solved for many binary entries.
    """
    flat = np.nan_to_num(np.ravel(values).astype("float64"), nan=0.5, posinf=1e3, neginf=-1e3)
    flat = flat.clip(-1e100, 1e100)
    weights = 2.0 * hashed.uniform(hashed.key("digest"), flat.size)[0] - 1
    mantissas, exponents = np.frexp([flat @ (weights + np.sign(weights)), np.sqrt(flat @ flat)])
    return np.ldexp(mantissas.astype("float32").astype("float64"), exponents)


def same_digests(a: np.ndarray, b: np.ndarray, rtol: float = 1e-6, atol: float = 1e-12) -> bool:
    return a.shape == b.shape and bool(np.all(np.abs(a - b) <= rtol * a[..., -1:] + atol))
