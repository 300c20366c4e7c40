"""Which axes of a graph's variables are the same axis.

Lengths cannot tell: a model may have as many latent dimensions as rows. So each Op says which
axes of its inputs and outputs run in step, and which it mixes. The axis of the rows is then one
class of that relation, and a model can be minibatched if no Op mixes it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogSoftmax, Softmax

from pm_vae._base import compat
from pm_vae._graph import random, scan
from pm_vae._graph.interpret import PASS_THROUGH, ShapeReader, operands
from pm_vae._graph.recurrence import Recurrence
from pm_vae._graph.walk import inline, one_step, op_of, postorder

Axis = tuple[Variable, int]


def _is_tensor(var: object) -> bool:
    return isinstance(getattr(var, "type", None), pt.TensorType)


def _axes(var: Variable) -> list[Axis]:
    return [(var, axis) for axis in range(var.ndim)] if _is_tensor(var) else []


def size_position(node: Apply) -> slice:
    """Where among a node's inputs its output's shape is given."""
    if isinstance(node.op, AllocEmpty):
        return slice(0, None)
    if isinstance(node.op, Alloc | Reshape):
        return slice(1, None)
    position = random.size_position(node) if random.is_random(node.op) else None
    return slice(0, 0) if position is None else slice(position, position + 1)


def data_inputs(var: Variable) -> list[Variable]:
    """The inputs whose entries, rather than whose shapes, reach a variable."""
    if var.owner is None or isinstance(var.owner.op, Shape | Shape_i):
        return []
    inputs = list(operands(var))
    del inputs[size_position(var.owner)]
    return inputs


class Axes:
    """Classes of axes that run in step, for graphs declared on `n_rows` rows."""

    def __init__(
        self,
        reader: ShapeReader,
        n_rows: int,
        fixed_single_row: bool,
        other_lengths: Collection[int] = (),
    ) -> None:
        self.reader = reader
        self.n_rows = n_rows
        # Where the rows are groups, these include the lengths of the axes of observations.
        self._lengths = (n_rows, *other_lengths)
        # An axis of static length 1 broadcasts, unless the rows themselves are declared so.
        self._link_ones = fixed_single_row
        self._parent: dict[Axis, Axis] = {}
        self._seen: set[Apply] = set()
        self.mixed: dict[Apply, list[Axis]] = defaultdict(list)
        self.counters: set[Variable] = set()
        # The nodes that give each observation its group's entry, and the index in each.
        self.gathers: dict[Apply, Variable] = {}
        # The entries and outputs of inner graphs that can hold rows of their own.
        self.bodies: dict[Apply, tuple[list[Variable], list[Variable]]] = {}

    def parents(self, var: Variable) -> list[Variable]:
        """The data inputs of a variable, and the inner graph that makes it."""
        entries, outputs = self.bodies.get(var.owner, ([], []))
        inputs = (x for x in data_inputs(var) if x is not self.gathers.get(var.owner))
        return [*inputs, *entries, *outputs]

    def find(self, axis: Axis) -> Axis:
        while axis in self._parent:
            axis = self._parent[axis]
        return axis

    def are_one(self, a: Axis, b: Axis) -> bool:
        return self.find(a) == self.find(b)

    def join(self, *axes: Axis) -> None:
        roots = list(dict.fromkeys(map(self.find, axes)))
        self._parent.update((root, roots[0]) for root in roots[1:])

    def length(self, axis: Axis) -> int:
        return self.reader.shape(axis[0])[axis[1]]

    def align(self, axes: Sequence[Axis], onto: Sequence[Axis]) -> None:
        """Join axes as broadcasting pairs them, from the right."""
        for axis, target in zip(reversed(axes), reversed(onto)):
            if self._link_ones or axis[0].type.shape[axis[1]] != 1:
                self.join(target, axis)

    def add(self, outputs: Iterable[Variable]) -> list[Apply]:
        nodes = []
        for var in postorder(outputs, data_inputs):
            if var.owner is not None and var.owner not in self._seen:
                self._seen.add(var.owner)
                self.mixed[var.owner] += self._link(var.owner)
                nodes.append(var.owner)
        return nodes

    def _link(self, node: Apply) -> list[Axis]:
        """Join the axes that a node keeps in step, and return those that it mixes."""
        op = node.op
        out = node.outputs[0]
        if random.is_derived(op):
            return self._body(node, list(node.inputs), inline(node, node.inputs), node.outputs)
        if random.is_random(op):
            return self._distribution(node)
        if isinstance(op, Scan):
            for buffer, output in zip(scan.parts(op, node.inputs).buffers, node.outputs):
                self.align(_axes(buffer), _axes(output))
            self._body(node, *one_step(node), scan.targets(node))
            return [axis for output in node.outputs for axis in _axes(output)[:1]]
        if isinstance(op, Recurrence):
            return self._recurrence(node)
        if isinstance(op, Einsum):
            return self._einsum(node)
        if isinstance(op, Blockwise):
            return self._blockwise(node)
        if isinstance(op, (Elemwise, Alloc, TypeCastingOp, *PASS_THROUGH)):
            for var in (*data_inputs(out), *node.outputs[1:]):
                self.align(_axes(var), _axes(out))
            return []
        if isinstance(op, Softmax | LogSoftmax | CumOp | SortOp | ArgSortOp | Join | Split):
            return self._along(node)
        if isinstance(op, Reshape):
            return self._reshape(node.inputs[0], out)
        if isinstance(op, compat.GET_ITEM + compat.SET_ITEM):
            return self._index(node)
        if isinstance(op, Shape | Shape_i | ARange | AllocEmpty):
            return []
        if isinstance(op, OpFromGraph):
            inner = inline(node, node.inputs)
            for inner_output, output in zip(inner, node.outputs):
                self.align(_axes(inner_output), _axes(output))
            # An input may only lend its shape, as the image does in a transposed convolution.
            for var in set(node.inputs) - set(postorder(inner, data_inputs)):
                first = self.reader.shape(var)[:1]
                if first == self.reader.shape(out)[:1] and set(first) & set(self._lengths):
                    self.join((out, 0), (var, 0))
            return [axis for part in self.add(inner) for axis in self.mixed[part]]
        if isinstance(
            op, DimShuffle | CAReduce | Argmax | Dot | ExtractDiag | MakeVector | compat.PortableOp
        ):
            return self._from_shape_inference(node)
        return self._opaque(node)

    def _body(
        self,
        node: Apply,
        entries: list[Variable],
        outputs: list[Variable],
        targets: Sequence[Variable],
    ) -> list[Axis]:
        if random.is_derived(node.op):
            del entries[size_position(node)]
        self.bodies[node] = (entries, outputs)
        self.add([*entries, *outputs])
        for output, target in zip(outputs, targets):
            self.align(_axes(output), _axes(target))
        return []

    def _recurrence(self, node: Apply) -> list[Axis]:
        """That of a recurrent layer, whose steps have the rows first."""
        sequences, starts, _ = node.op.split(node.inputs)
        stacks = [*sequences, *node.outputs]
        self.join(*((x, 0) for x in stacks))
        self.join(*((x, 1) for x in stacks), *((x, 0) for x in starts))
        return [(x, 0) for x in stacks]

    def _distribution(self, node: Apply) -> list[Axis]:
        parameters = random.parameters(node)
        draws, core_ndim = random.draws(node)
        if random.has_own_logp(node.op):
            # Such a logp may take parameters of any shape, whatever its signature says.
            batch = self.reader.shape(draws)[: draws.ndim - core_ndim]

            def fits(var: Variable, ndim: int) -> bool:
                own = self.reader.shape(var)[: var.ndim - ndim]
                return all(n in (1, m) for n, m in zip(own[::-1], batch[::-1]))

            parameters = [pair for pair in parameters if fits(*pair)]
        return self._gufunc(parameters, (draws, core_ndim))

    def _einsum(self, node: Apply) -> list[Axis]:
        given, arrow, wanted = node.op.subscripts.replace(" ", "").partition("->")
        if not arrow:
            once = sorted(c for c in given if c.isalpha() and given.count(c) == 1)
            wanted = "..." + "".join(once)

        def labelled(subscripts: str, var: Variable) -> dict[Axis, str | int]:
            before, _, after = subscripts.partition("...")
            unnamed = range(len(before) + len(after) - var.ndim, 0)
            return dict(zip(_axes(var), [*before, *unnamed, *after]))

        kept = {label: axis for axis, label in labelled(wanted, node.outputs[0]).items()}
        mixed = []
        for subscripts, var in zip(given.split(","), node.inputs):
            for axis, label in labelled(subscripts, var).items():
                if label in kept:
                    self.align([axis], [kept[label]])
                else:
                    mixed.append(axis)
        return mixed

    def _gufunc(
        self, inputs: Sequence[tuple[Variable, int]], output: tuple[Variable, int]
    ) -> list[Axis]:
        mixed = []
        batch = _axes(output[0])[: output[0].ndim - output[1]]
        for var, core_ndim in (*inputs, output):
            split = var.ndim - core_ndim
            self.align(_axes(var)[:split], batch)
            mixed += _axes(var)[split:]
        return mixed

    def _blockwise(self, node: Apply) -> list[Axis]:
        op = node.op
        out = node.outputs[0]
        inputs = [(var, len(core)) for var, core in zip(node.inputs, op.inputs_sig)]
        others = [(var, len(core)) for var, core in zip(node.outputs, op.outputs_sig)]
        mixed = self._gufunc(inputs + others[1:], others[0])
        if isinstance(op.core_op, compat.SOLVE) and len(op.inputs_sig[-1]) == 2:
            # Each column of the right-hand side is solved for alone.
            columns = [_axes(node.inputs[-1])[-1], _axes(out)[-1]]
            self.align(columns[:1], columns[1:])
            return [axis for axis in mixed if axis not in columns]
        if not isinstance(op.core_op, Dot):
            return mixed
        left, right = (_axes(var) for var in node.inputs)
        self.align([left[-2], right[-1]], _axes(out))
        return [left[-1], right[-2]]

    def _along(self, node: Apply) -> list[Axis]:
        along, inputs = compat.axis_and_operands(node)
        tensors = [*(inputs if isinstance(node.op, Join) else inputs[:1]), *node.outputs]
        if along is None:
            return [axis for var in tensors for axis in _axes(var)]
        mixed = []
        for position, axes in enumerate(zip(*map(_axes, tensors))):
            if position in np.mod(along, tensors[0].ndim).reshape(-1):
                mixed += axes
                if isinstance(node.op, Join | Split):
                    continue
            self.join(*axes)
        return mixed

    def _reshape(self, source: Variable, target: Variable) -> list[Axis]:
        # Axes with the same number of entries before them share their slowest part, so
        # (row, time, k) -> (row * time, k) still keeps each row's entries together.
        starts: dict[int, list[Axis]] = defaultdict(list)
        for var in (source, target):
            shape = self.reader.shape(var)
            for axis, length in enumerate(shape):
                if length > 1 or (axis == 0 and self.n_rows == 1):
                    starts[math.prod(shape[:axis])].append((var, axis))
        linked: list[Axis] = []
        for axes in starts.values():
            first = dict(reversed(axes))  # the first such axis of the source, and of the target
            if len(first) == 2:
                self.join(*first.items())
                linked += first.items()
        return [axis for axis in _axes(source) + _axes(target) if axis not in linked]

    def _index(self, node: Apply) -> list[Axis]:
        entries = compat.indices(node)
        arrays = [entry for entry in entries if _is_tensor(entry)]
        if any(array.dtype == "bool" for array in arrays):
            return self._opaque(node)
        source = _axes(node.inputs[0])
        result: list[list[Axis]] = []  # for each axis of the selection, those in step with it
        gathered: list[list[Axis]] = [[] for _ in range(max((a.ndim for a in arrays), default=0))]
        mixed = []
        places = []
        for entry in entries:
            if entry is None:
                result.append([])
                continue
            axis = source.pop(0)
            if isinstance(entry, slice):
                if entry == slice(None):
                    result.append([axis])
                else:
                    result.append([])
                    mixed.append(axis)
                continue
            places.append(len(result))
            own = [a for a in _axes(entry) if self._link_ones or entry.type.shape[a[1]] != 1]
            for a in own:
                gathered[a[1] - entry.ndim].append(a)
            if len(arrays) > 1 and own and self._counts(entry, self.length(axis)):
                # x[arange(n), column] picks within each row.
                self.counters.add(entry)
                self.join(axis, own[0])
            else:
                mixed.append(axis)
        result += [[axis] for axis in source]
        # As in NumPy, arrays that are not next to each other put their axes first.
        at = places[0] if len(set(places)) == 1 else 0
        result[at:at] = gathered

        if isinstance(node.op, compat.GET_ITEM):
            other = _axes(node.outputs[0])
        else:
            self.align(_axes(node.inputs[0]), _axes(node.outputs[0]))
            other = _axes(node.inputs[1])
        for axes in result:
            self.join(*axes)
        for axis, axes in zip(reversed(other), reversed(result)):
            self.align([axis], axes[:1])
            if not axes:
                mixed.append(axis)
        return mixed

    def _counts(self, index: Variable, length: int) -> bool:
        """Whether an index is 0, 1, ..., length - 1 whatever the data."""
        while isinstance(op_of(index), DimShuffle | Reshape):
            index = index.owner.inputs[0]
        return (isinstance(index, Constant) or isinstance(op_of(index), ARange)) and np.array_equal(
            np.ravel(self.reader.value(index)), np.arange(length)
        )

    def _from_shape_inference(self, node: Apply) -> list[Axis]:
        symbols = [tuple(pt.lscalar() for _ in _axes(var)) for var in node.inputs]
        unused = {
            symbol: axis
            for var, shape in zip(node.inputs, symbols)
            for symbol, axis in zip(shape, _axes(var))
        }
        mixed = []
        out = node.outputs[0]
        for axis, length in zip(_axes(out), compat.infer_shape(node, symbols)[0]):
            if length in unused:
                self.join(axis, unused.pop(length))
            elif out.type.shape[axis[1]] != 1:
                mixed.append(axis)
        return mixed + list(unused.values())

    def _opaque(self, node: Apply) -> list[Axis]:
        """For an unknown Op, go by length. A numerical test of the model checks the outcome."""
        first = self.reader.shape(node.outputs[0])[:1]
        leading = bool(first) and first[0] in self._lengths
        length = first[0] if leading else self.n_rows
        matching = []
        for var in (*node.inputs, *node.outputs):
            candidates = _axes(var)[:1] if leading else _axes(var)
            matching += [axis for axis in candidates if self.length(axis) == length][:1]
        self.join(*matching)
        return []
