"""Tracing a PyTensor graph with JAX.

Whatever depends only on shapes and constants is computed with NumPy while tracing, so shapes stay
concrete without a rewrite. All else goes to PyTensor's own translations, apart from the few Ops
here.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import SplineWrapper
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar.basic import Add, Cast, Mul
from pytensor.scalar.math import Softplus
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from scipy.interpolate import PPoly

from pm_vae._base import compat, private
from pm_vae._base.types import Array
from pm_vae._graph import scan
from pm_vae._graph.convolution import Convolution
from pm_vae._graph.interpret import PASS_THROUGH, Interpreter
from pm_vae._graph.looping import Until
from pm_vae._graph.mapping import Map
from pm_vae._graph.recurrence import Recurrence
from pm_vae._graph.walk import op_of
from pm_vae._runners.base import Uncompilable
from pm_vae._runners.jax_convolution import convolve
from pm_vae._runners.jax_translations import translations

# An array of one repeated value is a constant of the program if it has at most this many entries.
_LARGEST_CONSTANT_FILL = 256
# XLA's own reduction is fast enough for a sum that leaves fewer columns than this.
_FEWEST_COLUMNS_FOR_PRODUCT = 256


class Untranslatable(Exception):
    """An Op cannot run in JAX, through no fault in the translations of this package."""


class NoTranslation(Untranslatable):
    """PyTensor has no translation for an Op."""


def _lengths(values: Iterable[Array]) -> tuple[int, ...]:
    """The lengths of a shape as integers, which JAX must know while it traces."""
    try:
        return tuple(int(value) for value in values)
    except jax.errors.ConcretizationTypeError as error:
        raise Untranslatable("its shape depends on values") from error


def _by_pytensor(node: Apply, inputs: list[Array]) -> Sequence[Array]:
    """The outputs of PyTensor's own translation, whose failures are not ours to mend."""
    translate = translations()
    try:
        result = translate(node.op, node=node)(*inputs)
    except NotImplementedError as error:
        raise NoTranslation(str(error)) from error
    except (AttributeError, TypeError, IndexError) as error:
        raise Untranslatable(str(error)) from error
    return result if isinstance(result, tuple | list) else [result]


def _stays_in_numpy(node: Apply, inputs: list[Array]) -> bool:
    """Whether a node is computed once, while tracing."""
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(inputs)):
        return False
    # An array of int64 may hold shapes, so it stays however large it is.
    if isinstance(node.op, Alloc) and node.outputs[0].dtype != "int64":
        return math.prod(_lengths(inputs[1:])) <= _LARGEST_CONSTANT_FILL
    return True


def _map(tracer: type[Interpreter], op: Map, inputs: list[Array]) -> Sequence[Array]:
    def once(*entries: Array) -> list[Array]:
        return tracer(dict(zip(op.inputs, [*entries, *inputs[op.n_mapped :]])))(op.outputs)

    return jax.vmap(once)(*inputs[: op.n_mapped])


def _until(tracer: type[Interpreter], op: Until, inputs: list[Array]) -> Sequence[Array]:
    def goes_on(carry: tuple[Array, ...]) -> Array:
        count, *_, is_done = carry
        return (count < op.limit) & ~is_done

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, *state = carry
        new = tracer(dict(zip(op.inputs, [*state, *inputs[op.n_state :]])))(op.outputs)
        return count + 1, *(jnp.asarray(x, old.dtype) for x, old in zip(new, state))

    start: tuple[Any, ...] = (0, *map(jnp.asarray, inputs[: op.n_state]))
    return jax.lax.while_loop(goes_on, step, start)[1:]


def _recurrence(tracer: type[Interpreter], op: Recurrence, inputs: list[Array]) -> Sequence[Array]:
    sequences, starts, fixed = op.split(inputs)

    def step(
        states: list[jax.Array], entries: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        found = tracer(dict(zip(op.inputs, [*entries, *states, *fixed])))(op.outputs)
        following = [jnp.broadcast_to(x, y.shape).astype(y.dtype) for x, y in zip(found, states)]
        return following, [*following, *map(jnp.asarray, found[len(states) :])]

    sequences, starts = ([jnp.asarray(x) for x in group] for group in (sequences, starts))
    if not starts:
        return jax.vmap(lambda entries: step([], entries)[1])(sequences)
    return jax.lax.scan(step, starts, sequences, reverse=op.backwards)[1]


def _scan(tracer: type["Tracer"], op: Scan, inputs: list[Array]) -> Sequence[Array]:
    if op.info.as_while:
        raise Untranslatable("it stops on a condition")
    given = scan.parts(op, inputs)
    given = given._replace(sequences=[jnp.asarray(x) for x in given.sequences])

    def evaluate(entries: list[Array]) -> list[Array]:
        return tracer(dict(zip(op.inner_inputs, entries)))(op.inner_outputs)

    def put(buffer: jax.Array, position: int | jax.Array, value: Array) -> jax.Array:
        return buffer.at[position].set(jnp.asarray(value, buffer.dtype))

    def step(carry: scan.Carry, number: jax.Array) -> tuple[scan.Carry, list[Array]]:
        now = given._replace(buffers=carry[0], states=carry[1])
        return scan.advance(op, now, number, evaluate, put)[:2]

    start: scan.Carry = ([jnp.asarray(x) for x in given.buffers], given.states)
    (n_steps,) = _lengths([given.n_steps])
    (buffers, states), stacks = jax.lax.scan(step, start, jnp.arange(n_steps))
    return [*buffers, *stacks, *states]


def _blockwise(tracer: type["Tracer"], node: Apply, inputs: list[Array]) -> Sequence[Array]:
    """Map over the inputs that vary. PyTensor maps over all, so shapes are no longer concrete."""
    core = private.core_node(node)

    def is_uniform(x: Array) -> bool:
        return len(x) == 1 or (
            isinstance(x, np.ndarray) and x.dtype.kind == "i" and (x == x[0]).all()
        )

    def over(n_batch: int, values: Sequence[Array]) -> Sequence[Array]:
        if not n_batch:
            return tracer({}).apply(core, list(values))
        varying = {i: x for i, x in enumerate(values) if not is_uniform(x)}

        def once(entries: dict[int, Array]) -> Sequence[Array]:
            return over(n_batch - 1, [entries.get(i, x[0]) for i, x in enumerate(values)])

        if varying:
            return jax.vmap(once)(varying)
        return [jnp.broadcast_to(x, (max(map(len, values)), *x.shape)) for x in once({})]

    return over(node.op.batch_ndim(node), inputs)


def _spline(op: SplineWrapper, x: Array) -> jax.Array:
    """The density of `pm.Interpolated`, or its slope: polynomial pieces, and 0 beyond them."""
    pieces = PPoly.from_spline(private.spline_parts(op.spline))
    is_wide = np.diff(pieces.x) > 0
    starts = pieces.x[:-1][is_wide]
    coefficients = pieces.c[:, is_wide]
    i = jnp.maximum(jnp.searchsorted(starts, x, side="right") - 1, 0)
    value = jnp.polyval(jnp.asarray(coefficients)[:, i], x - jnp.asarray(starts)[i])
    return jnp.where((x < pieces.x[0]) | (x > pieces.x[-1]), 0, value)


def _sums_columns(op: Sum, x: Array) -> bool:
    """Whether this sums a wide array over its leading axes, as the gradient of a bias does."""
    count = len(op.axis or ())
    return (
        jax.default_backend() == "cpu"
        and jnp.issubdtype(x.dtype, jnp.floating)
        and op.axis == tuple(range(count))
        and math.prod(x.shape[:count]) > 1
        and math.prod(x.shape[count:])
        >= max(_FEWEST_COLUMNS_FOR_PRODUCT, math.prod(x.shape[:count]))
    )


class Tracer(Interpreter):
    def leaf(self, var: Variable) -> object:
        # JAX remembers its conversion of each array object, even from a fit of another precision.
        value = super().leaf(var)
        return value.view() if isinstance(value, np.ndarray) else value

    def apply(self, node: Apply, inputs: list[Array]) -> Sequence[Array]:
        op = node.op
        if isinstance(op, PASS_THROUGH):
            return inputs[:1]
        if isinstance(op, Shape | Shape_i):
            shape = np.array(np.shape(inputs[0]), "int64")
            return [shape[op.i] if isinstance(op, Shape_i) else shape]
        if _stays_in_numpy(node, inputs):
            return super().apply(node, inputs)
        try:
            outputs = self._translate(node, inputs)
        except Untranslatable as error:
            cause = str(error).partition("\n")[0]
            raise Uncompilable(
                f"JAX cannot compile the Op {op} ({cause}). Pass "
                'backend="numba", which runs any Op, or write that part with other functions.'
            ) from error
        return [
            value.astype(jax.dtypes.canonicalize_dtype(var.dtype))
            if isinstance(value, jax.Array) and isinstance(var.type, pt.TensorType)
            else value
            for var, value in zip(node.outputs, outputs)
        ]

    def _translate(self, node: Apply, inputs: list[Array]) -> Sequence[Array]:
        op = op_of(node.outputs[0])
        if isinstance(op, SplineWrapper):
            return [_spline(op, inputs[0])]
        if isinstance(op, Cast) or (isinstance(op, Add | Mul) and len(inputs) == 1):
            return inputs
        if isinstance(op, CAReduce) and not node.inputs[0].ndim:
            # PyTensor's own translation fails on the last axis of a scalar.
            return inputs
        if isinstance(op, Softplus):
            return [jnp.maximum(inputs[0], 0) + jnp.log1p(jnp.exp(-jnp.abs(inputs[0])))]
        if isinstance(op, Reshape):
            return [jnp.reshape(inputs[0], _lengths(inputs[1]))]
        if isinstance(op, Alloc):
            return [jnp.broadcast_to(inputs[0], _lengths(inputs[1:]))]
        if isinstance(op, Split):
            axis = compat.axis_and_operands(node)[0]
            return jnp.split(inputs[0], np.cumsum(_lengths(inputs[-1]))[:-1], axis)
        if isinstance(getattr(op, "core_op", None), Dot):
            return [jnp.matmul(*inputs)]
        if isinstance(node.op, Sum) and _sums_columns(node.op, inputs[0]):
            # XLA's own reduction walks down each column, up to a hundred times slower.
            x = inputs[0]
            count = len(node.op.axis)
            return [jnp.tensordot(jnp.ones(x.shape[:count], x.dtype), x, count)]
        if isinstance(op, Convolution):
            return [convolve(op, inputs[0], inputs[1])]
        if isinstance(op, Scan):
            return _scan(type(self), op, inputs)
        if isinstance(op, Blockwise):
            return _blockwise(type(self), node, inputs)
        if isinstance(op, Until):
            return _until(type(self), op, inputs)
        if isinstance(op, Recurrence):
            return _recurrence(type(self), op, inputs)
        if isinstance(op, Map):
            return _map(type(self), op, inputs)
        if isinstance(op, compat.GET_ITEM + compat.SET_ITEM):
            inputs = [jnp.asarray(inputs[0]), *inputs[1:]]  # NumPy cannot take a traced index
        translate = translations()
        if translate.dispatch(type(op)) is translate.dispatch(OpFromGraph):
            return type(self)(dict(zip(node.op.inner_inputs, inputs)))(node.op.inner_outputs)
        return _by_pytensor(node, inputs)
