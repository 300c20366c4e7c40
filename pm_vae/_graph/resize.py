"""Copying a graph declared on some rows into one that takes any number of them."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar.basic import Identity, Second
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty, ARange
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from pm_vae._graph import dropout, random, scan
from pm_vae._graph.axes import Axes, Axis, data_inputs, size_position
from pm_vae._graph.interpret import PASS_THROUGH, ShapeReader
from pm_vae._graph.walk import inputs_of, op_of, postorder, remake, substitute, wrap


class Resizer:
    """Rebuilds graphs with `n_rows` wherever they held the declared number of rows.

    Shapes become constants or multiples of `n_rows`, so in a rebuilt graph one variable is an
    ancestor of another only if its value matters. Every leaf that is not a constant must
    have its replacement in `memo`, or be in `fixed`.
    `lengths` has the new length of the rows' axis and then, where the rows are groups, of each
    axis of observations. `longer` reads the same graphs with all of those longer.
    """

    def __init__(self, axes: Axes, lengths: Mapping[Axis, Variable], longer: ShapeReader) -> None:
        self.axes = axes
        self.lengths = lengths
        self.longer = longer
        self.reader = axes.reader
        self.n_rows = next(iter(lengths.values()))
        # For each axis of observations, the row of each of them.
        self.owners: dict[Axis, Variable] = {}
        self.memo: dict[Variable, Variable] = {}
        self.fixed: set[Variable] = set()
        self._constant_cache: dict[Variable, bool] = {}

    def kind(self, axis: Axis) -> Axis | None:
        """Which key of `lengths` an axis runs in step with."""
        return next((known for known in self.lengths if self.axes.are_one(known, axis)), None)

    def kind_of(self, var: Variable) -> Axis | None:
        return next((self.kind((var, axis)) for axis in self.row_axes(var)), None)

    def is_row(self, axis: Axis) -> bool:
        return self.kind(axis) is not None

    def length(self, var: Variable) -> Variable:
        """The new number of rows, or of observations, in a variable."""
        return self.lengths[self.kind_of(var) or next(iter(self.lengths))]

    def multiple(self, axis: Axis) -> tuple[int, int]:
        """How many entries an axis has for each row or observation, and how many are left."""
        return divmod(self.axes.length(axis), self.axes.length(self.kind(axis) or axis))

    def row_axes(self, var: Variable) -> list[int]:
        return [axis for axis in range(getattr(var.type, "ndim", 0)) if self.is_row((var, axis))]

    def lengths_of(self, var: Variable) -> tuple[int, ...]:
        """A variable's shape on the declared number of rows."""
        return self.reader.shape(var)

    def array_for(self, var: Variable, values: np.ndarray) -> np.ndarray:
        """Some values of a variable, for its place in the rebuilt graphs."""
        return values

    def shape(self, var: Variable) -> list[Variable]:
        declared = self.lengths_of(var)
        lengths = [pt.constant(length, dtype="int64") for length in declared]
        for axis in self.row_axes(var):
            length = self.lengths[cast(Axis, self.kind((var, axis)))]
            times = declared[axis] // self.axes.length(cast(Axis, self.kind((var, axis))))
            lengths[axis] = length if times == 1 else length * times
        return lengths

    def fault(self, outputs: Sequence[Variable]) -> Variable | None:
        """The first variable on the way to `outputs` in which one row depends on others."""
        for var in postorder(outputs, self._parents):
            rows = self.row_axes(var)
            if var in self.axes.counters or self._is_constant(var):
                continue
            if len(rows) > 1 or any(self.multiple((var, axis))[1] for axis in rows):
                return var
            if var.owner and any(map(self.is_row, self.axes.mixed[var.owner])):
                return var
            if isinstance(op_of(var), Shape | Shape_i) or var in self.fixed:
                return var  # the number of rows is used as a value
        return None

    def __call__(self, outputs: Sequence[Variable]) -> list[Variable]:
        memo = self.memo
        for var in postorder(outputs, lambda var: () if var in memo else self._parents(var)):
            if var in memo:
                continue
            if isinstance(var.type, RandomType) and var.owner is None:
                memo[var] = var.type()
            elif var in self.axes.counters and self.row_axes(var):
                memo[var] = pt.arange(self.length(var)).reshape(self.shape(var))
            elif self._is_constant(var):
                memo[var] = self._constant(var)
            elif var in self.fixed:
                count = self.reader.value(var)
                equal = (x for axis, x in self.lengths.items() if self.axes.length(axis) == count)
                memo[var] = next(equal, self.n_rows)
            elif isinstance(var, SharedVariable):
                memo[var] = var  # the number of a scan's step
            else:
                for old, new in zip(var.owner.outputs, self._rebuild(var.owner)):
                    memo.setdefault(old, new)
        return [memo[var] for var in outputs]

    def index(self, entry: Variable) -> Variable:
        """What stands for an index of groups."""
        owners = self.owners[cast(Axis, self.kind_of(entry))]
        return owners.dimshuffle([0 if self.is_row((entry, a)) else "x" for a in range(entry.ndim)])

    def _parents(self, var: Variable) -> Sequence[Variable]:
        if var in self.axes.counters and self.row_axes(var):
            return ()
        if self._is_constant(var) or (isinstance(op_of(var), ARange) and var in self.memo):
            return ()
        return data_inputs(var)[1:] if isinstance(op_of(var), Second) else self.axes.parents(var)

    def _is_constant(self, var: Variable) -> bool:
        """Whether a variable is fixed, has no rows, and does not count them."""
        if var not in self._constant_cache:
            self._constant_cache[var] = self.is_fixed(var) and self._keeps_its_value(var)
        return self._constant_cache[var]

    def _keeps_its_value(self, var: Variable) -> bool:
        """Whether a fixed variable is the same with more rows, and in a training step."""
        if isinstance(var, Constant):
            return True
        if dropout.marker(var) is not None:
            return False
        return np.array_equal(self.reader.value(var), self.longer.value(var), equal_nan=True)

    def is_fixed(self, var: Variable) -> bool:
        """Whether a variable has no rows and is known before the fit."""
        if not hasattr(var.type, "dtype"):
            return isinstance(var, Constant)
        return not any(
            random.is_random(op_of(part))
            or isinstance(op_of(part), AllocEmpty)  # PyMC knows a scan's buffers by their form
            or self.row_axes(part)
            or not (part.owner or isinstance(part, Constant) or part in self.fixed)
            for part in postorder([var], self.reader.parents)
        )

    def _constant(self, var: Variable) -> Variable:
        if isinstance(var, Constant):
            return var
        value = self.reader.value(var)
        if isinstance(var.type, pt.TensorType):
            return pt.constant(np.array(value, var.dtype))
        return var.type.make_constant(value)

    def _inputs(self, node: Apply) -> list[Variable]:
        return [self.memo.get(var, var) for var in node.inputs]

    def _rebuild(self, node: Apply) -> Sequence[Variable]:
        op = op_of(node.outputs[0])
        out = node.outputs[0]
        if isinstance(op, Shape | Shape_i):
            shape = self.shape(node.inputs[0])
            return [shape[op.i] if isinstance(op, Shape_i) else pt.stack(shape)]
        if isinstance(op, (*PASS_THROUGH, Identity)) or type(op) is ViewOp:
            return [self.memo[node.inputs[0]]]
        if isinstance(op, Second):
            return [pt.broadcast_to(self.memo[node.inputs[1]], self.shape(out))]

        inputs = self._inputs(node)
        entry = self.axes.gathers.get(node)
        if entry is not None:
            inputs = [self.index(x) if x is entry else new for x, new in zip(node.inputs, inputs)]
        if isinstance(op, Scan):
            return self._scan(node, inputs)
        if random.is_random(op):
            draws, core_ndim = random.draws(node)
            batch = self.shape(draws)[: draws.ndim - core_ndim]
            position = random.size_position(node)
            if position is not None and isinstance(inputs[position].type, pt.TensorType):
                inputs[position] = pt.as_tensor(batch, dtype="int64")
            if random.is_derived(op):
                return self._derived(node, inputs)
        elif isinstance(op, Reshape):
            inputs[1] = pt.as_tensor(self.shape(out), dtype="int64")
        elif inputs[size_position(node)]:
            inputs[size_position(node)] = self.shape(out)
        return remake(node, inputs)

    def _scan(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        entries, outputs = ([self.memo[var] for var in group] for group in self.axes.bodies[node])
        changing = set(entries)
        for var in postorder(outputs):
            if changing.intersection(inputs_of(var)):
                changing.add(var)

        def is_outside(var: Variable) -> bool:
            return var not in changing and (not var.owner or isinstance(var.type, pt.TensorType))

        body = postorder(outputs, lambda v: () if v in entries or is_outside(v) else inputs_of(v))
        fixed = [var for var in body if is_outside(var) and not isinstance(var, Constant)]
        inner = [var.type() for var in (*entries, *fixed)]
        outputs = substitute(outputs, dict(zip((*entries, *fixed), inner)))
        given = scan.parts(node.op, inputs)._replace(fixed=fixed)
        return scan.assemble(node, given, inner, outputs)

    def _derived(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        """A `CustomDist` whose graph, too, takes any number of rows."""
        outputs = [self.memo[var] for var in self.axes.bodies[node][1]]
        inner = [
            var.type() if hasattr(var.type, "dtype") or not isinstance(var, Constant) else var
            for var in inputs
        ]
        memo = {old: new for old, new in zip(inputs, inner) if not isinstance(old, Constant)}
        rows = self.row_axes(node.outputs[0])
        if rows and isinstance(inner[0].type, pt.TensorType) and rows[0] < inner[0].type.shape[0]:
            memo[self.length(node.outputs[0])] = inner[0][rows[0]]
        # Whatever else the graph now reads, such as an array with rows, is one more parameter.
        reached = postorder(outputs, lambda var: () if var in memo else inputs_of(var))
        more = [v for v in reached if not (v.owner or v in memo or isinstance(v, Constant))]
        memo.update((var, var.type()) for var in more)
        draws = wrap(
            node.op, inputs + more, inner + [memo[v] for v in more], substitute(outputs, memo)
        )
        op = draws[0].owner.op
        op.extended_signature = op.extended_signature.replace("->", ",()" * len(more) + "->")
        return draws
