"""The joint density and its derivatives, compiled by JAX in float64."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar.math import Softplus

from pm_vae._base.types import Array
from pm_vae._graph.walk import op_of
from pm_vae._model.refusals import blaming
from pm_vae._runners.forks import require_own_jax
from pm_vae._runners.interrupts import raise_if_pressed
from pm_vae._runners.jax_special import SpecialTracer
from pm_vae._runners.jax_translations import translations
from pm_vae._whole.joint import Joint
from pm_vae._whole.pattern import HessianPattern
from pm_vae._whole.scales import Parts

# Numbers in the arrays of all the directions that are differentiated at once.
_NUMBERS_AT_ONCE = 2**22


def _softplus(x: Array) -> Array:
    """With one exponential for all derivatives, which hold at 0 too, where most models start."""
    is_positive = x > 0
    return jnp.where(is_positive, x, 0) + jnp.log1p(jnp.exp(jnp.where(is_positive, -x, x)))


class _Tracer(SpecialTracer):
    """JAX differentiates what this traces. No derivative passes through the variables in `held`."""

    def __init__(self, values: Mapping[Variable, Array], held: Collection[Variable] = ()) -> None:
        super().__init__(values)
        self._held = held

    def _translate(self, node: Apply, inputs: list[Array]) -> Sequence[Array]:
        if isinstance(op_of(node.outputs[0]), Softplus):
            return [_softplus(inputs[0])]
        outputs = super()._translate(node, inputs)
        return jax.lax.stop_gradient(outputs) if node.outputs[0] in self._held else outputs


def _compiled(function: Callable[..., Array], *examples: np.ndarray) -> Callable[..., np.ndarray]:
    """A graph that JAX cannot trace is refused at once. It is compiled at the first call."""
    require_own_jax()
    translations()
    jitted = jax.jit(function)
    with jax.enable_x64(True), blaming("the model"):
        jitted.trace(*examples)

    def call(*arguments: Array) -> np.ndarray:
        raise_if_pressed()
        with jax.enable_x64(True):
            return np.asarray(jitted(*arguments))

    return call


def _named(joint: Joint, variables: Sequence[Variable], vector: Array) -> dict[Variable, Array]:
    places = joint.places(variables).items()
    return {x: vector[place].reshape(joint.start[x].shape) for x, place in places}


def outputs_of(
    joint: Joint, variables: Sequence[Variable], outputs: Sequence[Variable]
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from draws of the variables, by (draw, value), to the outputs' draws."""
    with blaming("the model"):
        examples, fixed = joint.at_start(outputs), joint.fixed_parts(outputs)
    sizes = [np.size(x) for x in examples]
    count = max(1, min(500, _NUMBERS_AT_ONCE // (joint.size_of(variables) + sum(sizes))))

    def once(vector: Array) -> Array:
        found = _Tracer(fixed | _named(joint, variables, vector))(outputs)
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(x) for x in found)])

    compiled = _compiled(jax.vmap(once), np.zeros((count, joint.size_of(variables))))

    def call(draws: np.ndarray) -> list[np.ndarray]:
        found = [np.empty((len(draws), *np.shape(x)), y.dtype) for x, y in zip(examples, outputs)]
        for first in range(0, len(draws), count):
            numbers = np.arange(first, min(first + count, len(draws)))
            flat = compiled(draws[np.resize(numbers, count)])[: len(numbers)]
            for whole, part in zip(found, np.split(flat, np.cumsum(sizes), axis=1)):
                whole[numbers] = part.reshape(len(numbers), *whole.shape[1:])
        return found

    return call


def gradients_of(
    joint: Joint, variables: Sequence[Variable], count: int
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """The log density and its gradient at points by (point, value), `count` of them at a time."""
    fixed = joint.fixed_parts([joint.log_density, joint.is_valid])

    def density(vector: Array) -> tuple[Array, Array]:
        tracer = _Tracer(fixed | _named(joint, variables, vector))
        return tracer.value(joint.log_density), tracer.value(joint.is_valid)

    def once(vector: Array) -> Array:
        (value, is_valid), gradient = jax.value_and_grad(density, has_aux=True)(vector)
        value = jnp.where(is_valid & jnp.isfinite(value), value, -math.inf)
        return jnp.r_[value, jnp.where(jnp.isfinite(gradient), gradient, 0)]

    compiled = _compiled(partial(jax.lax.map, once), np.zeros((count, joint.size_of(variables))))

    def call(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = np.resize(points, (math.ceil(len(points) / count), count, points.shape[1]))
        found = np.concatenate([compiled(part) for part in parts])[: len(points)]
        return found[:, 0], found[:, 1:]

    return call


class FieldDensity:
    """The log density as a function of the field, given the scales."""

    def __init__(self, joint: Joint, parts: Parts, pattern: HessianPattern) -> None:
        self._joint, self._parts, self.pattern = joint, parts, pattern
        start = [joint.flat_start(variables) for variables in parts]
        self.size = len(start[1])
        self._fixed = joint.fixed_parts([joint.log_density, joint.is_valid])
        self._widest = max(np.size(x) for x in joint.at_start.values.values())
        self._first = _compiled(self._first_order, *start)
        indices = (pattern.colours, pattern.sources, pattern.targets)
        self._second = _compiled(self._second_order, *start, *indices)
        with jax.enable_x64(True):
            self._indices = jax.device_put(indices)
        if pattern.totals:
            vectors = np.zeros((2 * pattern.n_totals, self.size))
            self.times_rest = _compiled(self._times_rest, *start, vectors)

    def gradient(self, scales: np.ndarray, field: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, which is -inf where it or the gradient is not finite, and the gradient."""
        found = self._first(scales, field)
        return float(found[0]), found[1:]

    def precision(
        self, scales: np.ndarray, field: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The same, and the negative Hessian's upper triangle with the totals held."""
        found = self._second(scales, field, *self._indices)
        return float(found[0]), found[1 : self.size + 1], found[self.size + 1 :]

    def _tracer(self, scales: Array, field: Array, holds_totals: bool = False) -> _Tracer:
        values = self._fixed | _named(self._joint, self._parts.scales, scales)
        values |= _named(self._joint, self._parts.field, field)
        return _Tracer(values, self.pattern.totals if holds_totals else ())

    def _value(self, scales: Array, field: Array, holds_totals: bool = False) -> Array:
        return self._tracer(scales, field, holds_totals).value(self._joint.log_density)

    def _first_order(self, scales: Array, field: Array) -> Array:
        value, gradient = jax.value_and_grad(self._value, 1)(scales, field)
        is_valid = self._tracer(scales, field).value(self._joint.is_valid)
        is_valid &= jnp.isfinite(value + gradient.sum())
        return jnp.r_[jnp.where(is_valid, value, -math.inf), gradient]

    def _mapped(self, function: Callable[[Array], Array], directions: Array) -> Array:
        count = max(1, _NUMBERS_AT_ONCE // self._widest)
        if len(directions) <= count:
            return jax.vmap(function)(directions)
        return jax.lax.map(function, directions, batch_size=count)

    def _times_hessian(
        self, scales: Array, field: Array, holds_totals: bool, vector: Array
    ) -> Array:
        gradient = jax.grad(partial(self._value, scales, holds_totals=holds_totals))
        return jax.jvp(gradient, (field,), (vector,))[1]

    def _times_rest(self, scales: Array, field: Array, vectors: Array) -> Array:
        """Each vector times the part of the negative Hessian that holding the totals leaves out."""
        whole, held = (partial(self._times_hessian, scales, field, x) for x in (False, True))
        return jax.vmap(held)(vectors) - jax.vmap(whole)(vectors)

    def _along_colours(self, scales: Array, field: Array, colours: Array) -> Array:
        """Each element's second derivative along each pair of colours."""
        parts = [part for block in self.pattern.blocks for part in block]

        def total(values: list[Array]) -> Array:
            tracer = self._tracer(scales, field, holds_totals=True)
            tracer.values.update(zip(parts, values))
            return tracer.value(self._joint.log_density)

        weights = dict(zip(parts, jax.grad(total)(self._tracer(scales, field)(parts))))

        def elements(field: Array) -> Array:
            tracer = self._tracer(scales, field, holds_totals=True)
            sums = [
                sum(jnp.ravel(weights[part] * tracer.value(part)) for part in block)
                for block in self.pattern.blocks
            ]
            return jnp.concatenate(sums)

        def second(pair: Array) -> Array:
            one, other = (jnp.asarray(colours == pair[i], float) for i in range(2))
            return jax.jvp(lambda x: jax.jvp(elements, (x,), (one,))[1], (field,), (other,))[1]

        return self._mapped(second, jnp.asarray(self.pattern.pairs))

    def _second_order(
        self, scales: Array, field: Array, colours: Array, sources: Array, targets: Array
    ) -> Array:
        derivatives = []
        if len(self.pattern.pairs):
            derivatives.append(self._along_colours(scales, field, colours).ravel())
        if len(self.pattern.dense):

            def column(value: Array) -> Array:
                return self._times_hessian(scales, field, True, jax.nn.one_hot(value, self.size))

            derivatives.append(self._mapped(column, jnp.asarray(self.pattern.dense)).ravel())
        picked = jnp.concatenate(derivatives)[sources]
        entries = -jax.ops.segment_sum(picked, targets, self.pattern.upper.nnz)
        return jnp.r_[self._first_order(scales, field), entries]
