"""Convolutions in JAX.

On a CPU they are written as matrix products. XLA's own are several times slower there, and fifty
times slower inside a loop.
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from pm_vae._base.types import Array
from pm_vae._graph.convolution import IMAGE, KERNEL, RESPONSE, Convolution, Pair

# Winograd's F(4, 3), from the points 0, ±1, ±2 and infinity (Lavin and Gray 2016), for each axis.
_POINTS = [0, 1, -1, 2, -2]
# With fewer channels, or fewer pixels along a side, the transforms cost more than the tiles save.
_FEWEST_CHANNELS_FOR_TILES = 32
_SHORTEST_SIDE_FOR_TILES = 8


def _evaluation(size: int) -> np.ndarray:
    """The matrix that takes the coefficients of a polynomial to its values at those points."""
    return np.r_[np.vander(_POINTS, size, increasing=True), np.eye(size)[-1:]]


@cache
def _transforms(dtype: np.dtype) -> list[np.ndarray]:
    """The transforms of a tile, of the kernel, and of their product to the response.

    They are made once, so that XLA sees that the kernel's gradient reuses the transformed image.
    """
    each_axis = (np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4).T)
    return [np.kron(x, x).astype(dtype) for x in each_axis]


def _native(op: Convolution, image: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(image, kernel, op.stride, op.padding, None, None, layout)


def _windows(x: jax.Array, axis: int, count: int, length: int, stride: int) -> list[jax.Array]:
    reach = (length - 1) * stride + 1
    return [jax.lax.slice_in_dim(x, i, i + reach, stride, axis) for i in range(count)]


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def _by_products(op: Convolution, image: jax.Array, kernel: jax.Array) -> jax.Array:
    height, width, channels, outputs = kernel.shape
    _, rows, columns, _ = op.sizes[RESPONSE]
    down, across = op.stride
    padded = jnp.pad(image, [(0, 0), *op.padding, (0, 0)])
    strips = jnp.concatenate(_windows(padded, 2, width, columns, across), axis=-1)
    if down > 1 or width * channels <= outputs:
        patches = jnp.concatenate(_windows(strips, 1, height, rows, down), axis=-1)
        return _product(patches, kernel.reshape(-1, outputs))
    # Summing over the kernel's rows after the product moves less memory than whole patches do.
    parts = _product(strips, kernel.transpose(1, 2, 0, 3).reshape(width * channels, -1))
    terms = [parts[:, i : i + rows, :, i * outputs : (i + 1) * outputs] for i in range(height)]
    return jnp.asarray(sum(terms))


def _by_tiles(padding: Sequence[Pair], image: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply a 3×3 kernel on tiles of 4×4 outputs, with a quarter of the multiplications."""
    count = len(image)
    channels, outputs = kernel.shape[2:]
    rows, columns = (n + sum(pair) - 2 for n, pair in zip(image.shape[1:3], padding))
    down, across = math.ceil(rows / 4), math.ceil(columns / 4)
    (top, bottom), (left, right) = padding
    edges = [(top, bottom + 4 * down - rows), (left, right + 4 * across - columns)]
    padded = jnp.pad(image, [(0, 0), *edges, (0, 0)])
    tiles = jnp.stack(
        [x for strip in _windows(padded, 1, 6, down, 4) for x in _windows(strip, 2, 6, across, 4)]
    )

    def mixed(matrix: np.ndarray, x: jax.Array, size: int) -> jax.Array:
        flat = jax.lax.dot(matrix, x.reshape(matrix.shape[1], -1))
        return flat.reshape(len(matrix), -1, size)

    of_image, of_kernel, to_response = _transforms(image.dtype)
    products = mixed(of_image, tiles, channels) @ mixed(of_kernel, kernel, outputs)
    found = mixed(to_response, products, outputs).reshape(4, 4, count, down, across, outputs)
    found = found.transpose(2, 3, 0, 4, 1, 5).reshape(count, 4 * down, 4 * across, outputs)
    return found[:, :rows, :columns]


def _suits_tiles(op: Convolution) -> bool:
    height, width, *channels = op.sizes[KERNEL]
    is_plain = (height, width, *op.stride) == (3, 3, 1, 1) and np.max(op.padding) <= 2
    return bool(
        is_plain
        and min(channels) >= _FEWEST_CHANNELS_FOR_TILES
        and min(op.sizes[RESPONSE][1:3]) >= _SHORTEST_SIDE_FOR_TILES
    )


def convolve(op: Convolution, a: Array, b: Array, dtype: type = float) -> jax.Array:
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    if jax.default_backend() != "cpu":
        correlate = partial(_native, op)
    elif not _suits_tiles(op):
        correlate = partial(_by_products, op)
    elif op.wanted != IMAGE:
        correlate = partial(_by_tiles, op.padding)
    else:
        # The adjoint of cutting tiles is slow, and this one is itself such a convolution.
        padding = [(2 - before, 2 - after) for before, after in op.padding]
        return _by_tiles(padding, b, a[::-1, ::-1].swapaxes(2, 3))
    if op.wanted == RESPONSE:
        return correlate(a, b)
    if op.wanted == KERNEL:
        kernel = jnp.zeros(op.sizes[KERNEL], a.dtype)
        _, pullback = jax.vjp(lambda k: correlate(a, k), kernel)
    else:
        image = jnp.zeros((len(b), *op.sizes[IMAGE][1:]), a.dtype)
        _, pullback = jax.vjp(lambda x: correlate(x, a), image)
    return pullback(b)[0]
