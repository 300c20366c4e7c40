"""Two-dimensional convolution, channels last, and its two adjoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.graph.basic import Apply, Variable

from pm_vae._base.compat import PortableOp
from pm_vae._base.types import Shape, Storage

Pair = tuple[int, int]

# The three arrays of a convolution, by their position in `Convolution.sizes`.
IMAGE = 0
KERNEL = 1
RESPONSE = 2


class Convolution(PortableOp):
    """One of image, kernel and response, from the other two.

    A convolution is the trilinear form sum(response * correlate(image, kernel)). Its derivative
    in each argument is a bilinear function of the other two, so these three Ops are each other's
    gradients. `wanted` is IMAGE, KERNEL or RESPONSE, and `sizes` holds the static shape of each,
    with None for the rows. A transposed convolution is the Op that gives the image.
    """

    __props__ = ("wanted", "sizes", "stride", "padding")

    def __init__(
        self, wanted: int, sizes: tuple[Any, ...], stride: Pair, padding: tuple[Pair, Pair]
    ) -> None:
        self.wanted = wanted
        self.sizes = sizes
        self.stride = stride
        self.padding = padding

    def make_node(self, a: Variable, b: Variable) -> Apply:
        dtype = np.result_type(a.dtype, b.dtype).name
        return Apply(self, [a, b], [pt.tensor(dtype=dtype, shape=self.sizes[self.wanted])])

    def shapes(self, node: Apply, input_shapes: Sequence[Shape]) -> list[Shape]:
        size = self.sizes[self.wanted]
        if self.wanted == KERNEL:
            return [size]
        # The inputs are (image, kernel) for the response, and (kernel, response) for the image.
        with_rows = input_shapes[0] if self.wanted == RESPONSE else input_shapes[1]
        return [(with_rows[0], *size[1:])]

    def gradients(self, inputs: Sequence[Variable], cotangent: Variable) -> list[Variable]:
        three = list(inputs)
        three.insert(self.wanted, cotangent)
        return [
            Convolution(i, self.sizes, self.stride, self.padding)(*three[:i], *three[i + 1 :])
            for i in range(3)
            if i != self.wanted
        ]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: Storage) -> None:
        a, b = inputs
        height, width = self.sizes[KERNEL][:2]
        down, across = self.stride
        if self.wanted != IMAGE:
            padded = np.pad(a, [(0, 0), *self.padding, (0, 0)])
            patches = sliding_window_view(padded, (height, width), (1, 2))[:, ::down, ::across]
            if self.wanted == RESPONSE:
                result = np.tensordot(patches, b, ((4, 5, 3), (0, 1, 2)))
            else:
                result = np.tensordot(patches, b, ((0, 1, 2), (0, 1, 2))).transpose(1, 2, 0, 3)
        else:
            (top, bottom), (left, right) = self.padding
            _, rows, columns, channels = self.sizes[IMAGE]
            result = np.zeros((len(b), top + rows + bottom, left + columns + right, channels))
            for i, j in np.ndindex(height, width):
                reached = result[:, i::down, j::across][:, : b.shape[1], : b.shape[2]]
                reached += np.tensordot(b, a[i, j], (3, 1))
            result = result[:, top : top + rows, left : left + columns]
        storage[0][0] = np.ascontiguousarray(result, node.outputs[0].dtype)
