"""Tracing in float64, apart from the products that take a network's time."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.math import Dot

from pm_vae._base.types import Array
from pm_vae._graph.convolution import Convolution
from pm_vae._runners.jax_convolution import convolve
from pm_vae._runners.jax_special import SpecialTracer

# A product with a shorter side, such as a regression's, costs little in float64.
_SHORTEST_SIDE = 16


def _is_large(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return min(len(a), len(b)) > 1 and min(math.prod(a[:-1]), *b[-2:]) >= _SHORTEST_SIDE


class MixedTracer(SpecialTracer):
    def _translate(self, node: Apply, inputs: list[Array]) -> Sequence[Array]:
        op = getattr(node.op, "core_op", node.op)
        if isinstance(op, Convolution):
            return [convolve(op, inputs[0], inputs[1], np.float32)]
        is_real = isinstance(op, Dot) and "float" in node.outputs[0].dtype
        if is_real and _is_large(*map(np.shape, inputs)):
            return [jnp.matmul(*(jnp.asarray(x, np.float32) for x in inputs))]
        return super()._translate(node, inputs)
