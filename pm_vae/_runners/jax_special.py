"""Special functions that JAX lacks, or gets wrong at large arguments.

The one that everyday distributions need is written here. SciPy computes the others, on the host.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
from jax.experimental.buffer_callback import Buffer, buffer_callback
from pytensor.graph.basic import Apply
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise

from pm_vae._base.types import Array
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.precision import is_special
from pm_vae._graph.walk import op_of
from pm_vae._runners.jax_ops import NoTranslation, Tracer

_IN_JAX = (ps.Erf, ps.Erfc, ps.Erfinv, ps.GammaLn, ps.Psi, ps.TriGamma, ps.Log1mexp)
# From this argument on, erfcx is a continued fraction of so many terms, since its factors would
# soon overflow.
_ERFCX_FRACTION_FROM = 6
_ERFCX_FRACTION_TERMS = 16


def _erfcx(x: jax.Array) -> jax.Array:
    """exp(x²) erfc(x). Before the factors overflow, Laplace's continued fraction takes over."""
    near = jnp.minimum(x, _ERFCX_FRACTION_FROM)
    far = jnp.maximum(x, _ERFCX_FRACTION_FROM)
    fraction = far
    for k in range(_ERFCX_FRACTION_TERMS, 0, -1):
        fraction = far + (k / 2) / fraction
    direct = jnp.exp(near * near) * jax.scipy.special.erfc(near)
    return jnp.where(x < _ERFCX_FRACTION_FROM, direct, 1 / (math.sqrt(math.pi) * fraction))


def _evaluate(node: Apply, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
    op = node.op.scalar_op
    if not isinstance(op, ScalarLoop):
        return Interpreter({}).apply(node, inputs)
    # The series in some gradients have more operands than a NumPy function takes.
    columns = (x.ravel().astype(var.dtype) for x, var in zip(inputs, node.inputs))
    found = np.array([op.impl(*element) for element in zip(*columns)])
    return list(found.T.reshape(-1, *inputs[0].shape))


def _on_host(node: Apply, inputs: list[Array]) -> list[jax.Array]:
    # Numbers cross as 32-bit words: the host's thread may have float64 turned off, and JAX would
    # round them there.
    dtype = jax.dtypes.canonicalize_dtype("float64")
    stacked = jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in inputs)), axis=-1)

    def compute(words: Buffer | jax.Array) -> np.ndarray:
        values = np.moveaxis(np.ascontiguousarray(words).view(dtype), -1, 0)
        found = _evaluate(node, list(values))
        return np.ascontiguousarray(np.stack(found, axis=-1), dtype).view("uint32")

    def fill(context: object, result: Buffer, words: Buffer) -> None:
        np.asarray(result)[...] = compute(words)

    shape = (*stacked.shape[:-1], len(node.outputs) * dtype.itemsize // 4)
    result = jax.ShapeDtypeStruct(shape, np.uint32)
    words = jax.lax.platform_dependent(
        stacked.view("uint32"),
        # On a CPU, pure_callback copies on XLA's threads, and waits forever if none is free.
        cpu=buffer_callback(fill, result, vmap_method="broadcast_all"),
        # NumPy cannot read a GPU's buffers, so there JAX must bring them to the host.
        default=lambda x: jax.pure_callback(compute, result, x, vmap_method="broadcast_all"),
    )
    return list(jnp.moveaxis(words.view(dtype), -1, 0))


class SpecialTracer(Tracer):
    def _translate(self, node: Apply, inputs: list[Array]) -> Sequence[Array]:
        op = op_of(node.outputs[0])
        if isinstance(op, ps.Erfcx):
            return [_erfcx(jnp.asarray(inputs[0], float))]
        if is_special(op) and not isinstance(op, _IN_JAX):
            return _on_host(node, inputs)
        try:
            return super()._translate(node, inputs)
        except NoTranslation:
            if not isinstance(node.op, Elemwise):
                raise
            return _on_host(node, inputs)
