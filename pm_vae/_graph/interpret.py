"""Evaluating graphs with NumPy, without compiling them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import Add, Mul, Reciprocal, Second
from pytensor.scalar.math import Softplus
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pm_vae._base import compat, private
from pm_vae._base.types import Storage
from pm_vae._graph import scan
from pm_vae._graph.looping import Until
from pm_vae._graph.recurrence import Recurrence
from pm_vae._graph.walk import inline, inputs_of, one_step, op_of, postorder

# Ops that hand on their first input; the others only describe it.
PASS_THROUGH = (CheckAndRaise, SpecifyShape)
# NumPy's functions take a limited number of operands, so a longer sum or product goes in pairs.
_MOST_OPERANDS = 16


def operands(var: Variable) -> Sequence[Variable]:
    """The inputs whose values a variable needs."""
    inputs = inputs_of(var)
    return inputs[:1] if isinstance(op_of(var), PASS_THROUGH) else inputs


def _put(buffer: np.ndarray, position: int, value: np.ndarray) -> np.ndarray:
    buffer[position] = value
    return buffer


class Interpreter:
    """Values of variables, given those of some of their ancestors. Parameter checks are skipped."""

    def __init__(self, values: Mapping[Variable, object]) -> None:
        self.values: dict[Variable, Any] = dict(values)

    def __call__(self, outputs: Sequence[Variable]) -> list[Any]:
        values = self.values
        for var in postorder(outputs, lambda var: () if var in values else self.parents(var)):
            if var in values:
                continue
            if var.owner is None:
                values[var] = self.leaf(var)
            else:
                results = self.apply(var.owner, [values[parent] for parent in self.parents(var)])
                values.update(zip(var.owner.outputs, results))
        return [values[var] for var in outputs]

    def value(self, var: Variable) -> Any:
        return self([var])[0]

    def parents(self, var: Variable) -> Sequence[Variable]:
        return operands(var)

    def leaf(self, var: Variable) -> object:
        if isinstance(var, Constant):
            return var.data
        if isinstance(var, SharedVariable):
            return var.get_value(borrow=True)
        raise KeyError(f"no value for {var}")

    def apply(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        if isinstance(op, PASS_THROUGH):
            return inputs[:1]
        if isinstance(op, OpFromGraph):
            return self.inside(op, inputs)
        if isinstance(op, Scan):
            return self._scan(op, inputs)
        if isinstance(op, Until | Recurrence):
            return op.run(lambda *xs: Interpreter(dict(zip(op.inputs, xs)))(op.outputs), inputs)
        if isinstance(op, Blockwise) and not (
            op.gufunc_spec or getattr(op.core_op, "gufunc_spec", None)
        ):
            return self._each(node, inputs)
        if isinstance(op, CAReduce) and not node.inputs[0].ndim:
            # PyTensor's own version fails on the last axis of a scalar.
            return [np.asarray(inputs[0], node.outputs[0].dtype)]
        if isinstance(op, Alloc):
            # PyTensor's own version broadcasts only the axes that are declared to.
            return [np.full(tuple(map(int, inputs[1:])), inputs[0], node.outputs[0].dtype)]
        if isinstance(op, AllocEmpty):
            # Stale memory can overflow, with a warning, when it is cast to float32.
            return [np.zeros(tuple(map(int, inputs)), op.dtype)]
        with np.errstate(all="ignore"):
            if isinstance(op_of(node.outputs[0]), Softplus):
                # PyTensor's own version loops in Python.
                return [np.logaddexp(0.0, inputs[0])]
            if isinstance(op_of(node.outputs[0]), Reciprocal):
                # PyTensor's own version divides whole numbers as whole numbers.
                return [np.asarray(1.0 / np.asarray(inputs[0]), node.outputs[0].dtype)]
            scalar_op = op_of(node.outputs[0])
            if len(inputs) > _MOST_OPERANDS and isinstance(scalar_op, Add | Mul):
                terms = (np.asarray(x, node.outputs[0].dtype) for x in inputs)
                return [reduce(np.add if isinstance(scalar_op, Add) else np.multiply, terms)]
            arrays = [
                np.asarray(value, var.dtype) if isinstance(var.type, pt.TensorType) else value
                for var, value in zip(node.inputs, inputs)
            ]
            if isinstance(op, RandomVariable) and "int" in op.dtype:
                # Our data is floating-point, and NumPy wants a number of trials as an integer.
                arrays[2:] = [x.astype("int64") if np.all(x % 1 == 0) else x for x in arrays[2:]]
            if isinstance(op, Elemwise) and len(arrays) == 1 and "float" in node.outputs[0].dtype:
                # NumPy takes the logarithm of an int8 in float16.
                is_byte = arrays[0].itemsize == 1
                if is_byte:
                    arrays = [arrays[0].astype(node.outputs[0].dtype)]
            storage: Storage = [[None] for _ in node.outputs]
            op.perform(node, arrays, storage)
        return [cell[0] for cell in storage]

    def inside(self, op: OpFromGraph | Scan, inputs: Sequence[object]) -> list[Any]:
        """The outputs of an Op's inner graph."""
        return Interpreter(dict(zip(op.inner_inputs, inputs)))(op.inner_outputs)

    # PyTensor would compile the inner graph of these two, which takes seconds.
    def _scan(self, op: Scan, inputs: list[Any]) -> list[Any]:
        given = scan.parts(op, inputs)
        given = given._replace(buffers=[np.array(buffer) for buffer in given.buffers])
        traces = []
        unused = 0
        for step in range(int(given.n_steps)):
            (_, states), others, stop = scan.advance(
                op, given, step, lambda entries: self.inside(op, entries), _put
            )
            given = given._replace(states=states)
            traces.append(others)
            if stop:
                unused = int(given.n_steps) - step - 1
                break
        buffers = [buffer[: len(buffer) - unused] for buffer in given.buffers]
        stacks = [np.array([trace[i] for trace in traces]) for i in range(len(given.lengths))]
        return [*buffers, *stacks, *given.states]

    def _each(self, node: Apply, inputs: list[np.ndarray]) -> list[np.ndarray]:
        core = private.core_node(node)
        n_batch = node.op.batch_ndim(node)
        batch = np.broadcast_shapes(*(np.shape(x)[:n_batch] for x in inputs))
        arrays = [np.broadcast_to(x, batch + np.shape(x)[n_batch:]) for x in inputs]
        plain = Interpreter({})
        found = [plain.apply(core, [np.array(x[i]) for x in arrays]) for i in np.ndindex(batch)]
        return [np.reshape(values, batch + np.shape(values[0])) for values in zip(*found)]


class ShapeReader(Interpreter):
    """An interpreter that finds shapes without computing the arrays that have them."""

    def __init__(self, values: Mapping[Variable, object]) -> None:
        super().__init__(values)
        self.shapes: dict[Variable, tuple[int, ...]] = {}

    def parents(self, var: Variable) -> Sequence[Variable]:
        op = op_of(var)
        if isinstance(op, Shape | Shape_i):
            return ()
        return var.owner.inputs[1:] if isinstance(op, Second) else operands(var)

    def leaf(self, var: Variable) -> object:
        if isinstance(var, Constant | SharedVariable) or var not in self.shapes:
            return super().leaf(var)
        # Only an Op without shape inference asks for the value of a placeholder.
        return np.ones(self.shapes[var], var.dtype)

    def apply(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = op_of(node.outputs[0])
        if isinstance(op, Shape | Shape_i):
            shape = np.array(self.shape(node.inputs[0]), "int64")
            return [shape[op.i] if isinstance(op, Shape_i) else shape]
        if isinstance(op, Second):
            return [np.broadcast_to(inputs[0], self.shape(node.outputs[0]))]
        return super().apply(node, inputs)

    def shape(self, var: Variable) -> tuple[int, ...]:
        if var not in self.shapes:
            self.shapes[var] = tuple(int(length) for length in self._infer(var))
        return self.shapes[var]

    def _infer(self, var: Variable) -> Sequence[int | np.ndarray]:
        if not isinstance(var.type, pt.TensorType):
            return ()
        if None not in var.type.shape:
            return var.type.shape
        node = var.owner
        if node is None:
            return np.shape(self.value(var))
        if isinstance(node.op, OpFromGraph):
            return self.shape(inline(node, node.inputs)[var.index])
        if isinstance(node.op, Scan):
            given = scan.parts(node.op, node.inputs)
            if var.index < len(given.buffers):
                return self.shape(given.buffers[var.index])
            output = one_step(node)[1][scan.targets(node).index(var)]
            return (self.value(given.n_steps), *self.shape(output))
        shapes = [self.shape(parent) for parent in node.inputs]
        if isinstance(node.op, Elemwise):
            return [max(lengths) for lengths in zip(*shapes)]
        try:
            symbolic = [tuple(pt.constant(n, dtype="int64") for n in shape) for shape in shapes]
            lengths = compat.infer_shape(node, symbolic)[var.index]
        except (AttributeError, NotImplementedError, pt.exceptions.ShapeError):
            return np.shape(self.value(var))
        return self([pt.as_tensor(length) for length in lengths])
