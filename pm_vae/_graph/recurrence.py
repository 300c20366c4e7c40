"""A step that is repeated along the first axis of some sequences, with a gradient.

The gradient of PyTensor's scan keeps a copy of every weight's gradient for every step, unless
rewrites remove those. This one gives each weight matrix one product, after the loop.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Dot

from pm_vae._base.compat import PYTENSOR_3, PortableOp, Shape
from pm_vae._base.types import Storage
from pm_vae._graph.looping import invariants
from pm_vae._graph.walk import inputs_of, op_of, postorder, substitute


def _is_real(var: Variable) -> bool:
    return "float" in var.dtype


def _is_product(var: Variable) -> bool:
    op = op_of(var)
    return isinstance(getattr(op, "core_op", op), Dot) and var.ndim == 2


class Recurrence(PortableOp):
    """Its inputs are sequences, the first states and what is fixed, in that order.

    The inner graph gives the next states and then any other values. Each is stacked over the steps.
    """

    def __init__(
        self,
        entries: list[Variable],
        states: list[Variable],
        fixed: list[Variable],
        outputs: list[Variable],
        backwards: bool,
    ) -> None:
        self.entries, self.states, self.fixed = entries, states, fixed
        self.inputs, self.outputs = [*entries, *states, *fixed], outputs
        self.backwards = backwards

    def __str__(self) -> str:
        return "Recurrence"

    def split(self, inputs: Sequence) -> tuple[list, list, list]:
        first, second = len(self.entries), len(self.entries) + len(self.states)
        return list(inputs[:first]), list(inputs[first:second]), list(inputs[second:])

    def make_node(self, *inputs: Variable) -> Apply:
        length = inputs[0].type.shape[0]
        outputs = [pt.tensor(dtype=y.dtype, shape=(length, *y.type.shape)) for y in self.outputs]
        return Apply(self, inputs, outputs)

    def shapes(self, node: Apply, input_shapes: Sequence[Shape]) -> list[Shape]:
        if any(None in y.type.shape[1:] or y.type.shape[:1] != (None,) for y in self.outputs):
            raise NotImplementedError
        # The one length that is not static is that of the rows.
        return [(*input_shapes[0][:2], *y.type.shape[1:]) for y in self.outputs]

    def run(
        self, step: Callable[..., Sequence[np.ndarray]], inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        sequences, states, fixed = self.split(inputs)
        order, found = slice(None, None, -1 if self.backwards else 1), []
        for entries in zip(*(x[order] for x in sequences)):
            found.append(step(*entries, *states, *fixed))
            states = list(found[-1][: len(states)])
        return [np.array(x[order], y.dtype) for x, y in zip(zip(*found), self.outputs)]

    @cached_property
    def _function(self) -> Callable[..., list[np.ndarray]]:
        return pytensor.function(self.inputs, self.outputs, mode="NUMBA", on_unused_input="ignore")

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: Storage) -> None:
        for cell, value in zip(storage, self.run(self._function, inputs)):
            cell[0] = value

    def _products_with(self, weight: Variable) -> list[Variable]:
        """The products ``x @ weight``, if the step reads that matrix in no other way."""
        users = [var for var in postorder(self.outputs) if weight in inputs_of(var)]
        is_plain = all(_is_product(var) and var.owner.inputs[0] is not weight for var in users)
        return users if is_plain and weight.ndim == 2 else []

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        sequences, starts, fixed = self.split(inputs)
        read = dict(zip(self.entries, sequences))
        for state, start, stack in zip(self.states, starts, outputs):
            parts = [stack[1:], start[None]] if self.backwards else [start[None], stack[:-1]]
            read[state] = pt.concatenate(parts)

        # The slopes of this inner product are those of one step.
        carried = [state.type() for state in self.states]
        inner = sum(((y * slope).sum() for y, slope in zip(self.outputs, carried)), pt.zeros(()))
        for y, cotangent in zip(self.outputs, cotangents):
            if _is_real(y) and not isinstance(cotangent.type, DisconnectedType):
                slope = y.type()
                read[slope], inner = cotangent, inner + (y * slope).sum()
        products = {weight: self._products_with(weight) for weight in self.fixed}
        plain = [x for x in (*self.entries, *self.fixed) if _is_real(x) and not products.get(x)]
        made = [product for group in products.values() for product in group]
        wanted = [*self.states, *plain, *made]
        slopes = pytensor.grad(inner, wanted, disconnected_inputs="ignore")
        factors = [product.owner.inputs[0] for product in made]

        # The products of the way forward are read, and not computed again.
        kept = {y: y.type() for y in self.outputs if _is_product(y)}
        read |= {kept[y]: stack for y, stack in zip(self.outputs, outputs) if y in kept}
        step = substitute([*slopes, *factors], kept | dict(zip(self.fixed, fixed)))
        zeros = {slope: pt.zeros_like(start) for slope, start in zip(carried, starts)}
        stacks = recur(read, zeros, step, backwards=not self.backwards, keeps_products=False)

        stacked, lefts = dict(zip(wanted, stacks)), dict(zip(made, stacks[len(wanted) :]))
        found = {x: stacked[x] for x in self.entries if x in stacked}
        found |= {x: stacked[x][-1 if self.backwards else 0] for x in self.states}
        found |= {x: stacked[x].sum(axis=0) for x in self.fixed if x in stacked}
        for weight, group in products.items():
            if group:
                found[weight] = sum(_as_rows(lefts[y]).T @ _as_rows(stacked[y]) for y in group)
        return [
            found[own] if own in found else pt.zeros_like(x, "float64")
            for own, x in zip(self.inputs, inputs)
        ]

    if not PYTENSOR_3:
        L_op = pullback


def _as_rows(stack: Variable) -> Variable:
    return stack.reshape((-1, stack.shape[2]))


def entry_of(sequence: Variable) -> Variable:
    """A placeholder for one step of a sequence."""
    return pt.tensor(dtype=sequence.dtype, shape=sequence.type.shape[1:])


def recur(
    sequences: Mapping[Variable, Variable],
    starts: Mapping[Variable, Variable],
    outputs: Sequence[Variable],
    backwards: bool = False,
    keeps_products: bool = True,
) -> list[Variable]:
    """Each of `outputs` at every step, along a new first axis. The first are the next states.

    The keys of `sequences` and `starts` stand for a step's entries and states. Whatever else the
    outputs read is computed once, outside. Without states, all steps may be taken at once.
    """
    count = len(outputs)
    following = [_like(state, y) for state, y in zip(starts, outputs)]
    outputs = [*following, *outputs[len(starts) :]]
    fixed = {var: var.type() for var in invariants(outputs, [*sequences, *starts])}
    outputs = substitute(outputs, dict(fixed))
    if keeps_products:
        outputs += [var for var in postorder(outputs) if _is_product(var) and var not in outputs]
    op = Recurrence([*sequences], [*starts], [*fixed.values()], outputs, backwards)
    first = (_like(state, x) for state, x in starts.items())
    return op(*sequences.values(), *first, *fixed, return_list=True)[:count]


def _like(state: Variable, x: Variable) -> Variable:
    x = pt.as_tensor(x).astype(state.dtype)
    return x if state.type.is_super(x.type) else pt.specify_shape(x, state.type.shape)
