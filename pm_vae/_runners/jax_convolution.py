"""Convolutions in JAX.

On a CPU they are written as matrix products. XLA's own are several times slower there, and fifty
times slower inside a loop.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pm_vae._graph.convolution import Convolution


def _native(op: Convolution, image: Any, kernel: Any) -> Any:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(image, kernel, op.stride, op.padding, None, None, layout)


def _windows(x: Any, axis: int, count: int, length: int, stride: int) -> list[Any]:
    reach = (length - 1) * stride + 1
    return [jax.lax.slice_in_dim(x, i, i + reach, stride, axis) for i in range(count)]


def _product(x: Any, matrix: Any) -> Any:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _by_products(op: Convolution, image: Any, kernel: Any) -> Any:
    height, width, channels, outputs = kernel.shape
    (_, rows, columns, _), (down, across) = op.sizes[2], op.stride
    padded = jnp.pad(image, [(0, 0), *op.padding, (0, 0)])
    strips = jnp.concatenate(_windows(padded, 2, width, columns, across), axis=-1)
    if down > 1 or width * channels <= outputs:
        patches = jnp.concatenate(_windows(strips, 1, height, rows, down), axis=-1)
        return _product(patches, kernel.reshape(-1, outputs))
    # Summing over the kernel's rows after the product moves less memory than whole patches do.
    parts = _product(strips, kernel.transpose(1, 2, 0, 3).reshape(width * channels, -1))
    return sum(parts[:, i : i + rows, :, i * outputs : (i + 1) * outputs] for i in range(height))


def convolve(op: Convolution, a: Any, b: Any, dtype: type = float) -> Any:
    correlate = partial(_by_products if jax.default_backend() == "cpu" else _native, op)
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    if op.wanted == 2:
        return correlate(a, b)
    if op.wanted == 1:
        return jax.vjp(lambda k: correlate(a, k), jnp.zeros(op.sizes[1], a.dtype))[1](b)[0]
    image = jnp.zeros((len(b), *op.sizes[0][1:]), a.dtype)
    return jax.vjp(lambda x: correlate(x, a), image)[1](b)[0]
