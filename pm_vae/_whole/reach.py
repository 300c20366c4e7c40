"""Which of the field's values each element of a graph reads."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy import sparse

from pm_vae._base import compat
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.linear import COPYING, JOINING, descendants, is_dot, nonlinear_parts
from pm_vae._graph.walk import postorder
from pm_vae._whole.joint import Joint

Shape = tuple[int, ...]
# True where an element, in C order, reads a value of the field.
Pattern: TypeAlias = sparse.csr_array

# An element that reads more values than this joins them all to each other.
_MOST_READ = 32
# The most totals, such as that of a sum-to-zero constraint, that are set aside.
_MOST_TOTALS = 8


def _links(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Pattern:
    return Pattern((np.ones(rows.size, bool), (rows.ravel(), columns.ravel())), shape)


def _numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _broadcast(pattern: Pattern, shape: Shape, wider: Shape) -> Pattern:
    if tuple(shape) == tuple(wider):
        return pattern
    return pattern[np.broadcast_to(_numbered(shape), wider).ravel()]


def _reduced(pattern: Pattern, shape: Shape, axes: Sequence[int]) -> tuple[Pattern, Shape]:
    """The pattern of a sum over some axes, and its shape with those kept."""
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    targets = np.broadcast_to(_numbered(kept), shape)
    return _links(targets, _numbered(shape), (math.prod(kept), math.prod(shape))) @ pattern, kept


def _union(patterns: Sequence[Pattern]) -> Pattern:
    """Equal patterns stay one object, by which the terms of one likelihood are told."""
    first, *others = {id(x): x for x in patterns}.values()
    for other in others:
        both = first + other
        first = first if both.nnz == first.nnz else both
    return first


class Reach:
    """It follows a graph from the field to some outputs.

    Attributes
    ----------
    patterns
        Of each variable that reads the field, without the dense values and the totals.
    is_dense
        The values that may be joined to any other.
    totals
        Sums of many values. Without them the Hessian is sparse, and they add only a low rank.
    """

    def __init__(self, joint: Joint, field: Sequence[Variable], outputs: list[Variable]) -> None:
        self._values, size = joint.at_start, joint.size_of(field)
        self._varying = descendants(outputs, field)
        self._unknown = descendants(outputs, joint.start)
        identity = sparse.eye_array(size, dtype=bool, format="csr")
        self.patterns = {x: identity[place] for x, place in joint.places(field).items()}
        self.is_dense = np.zeros(size, bool)
        self.totals: list[Variable] = []
        for var in postorder(outputs):
            reads_field = var.owner and any(x in self.patterns for x in var.owner.inputs)
            if reads_field and var in self._varying and "float" in var.dtype:
                self._keep(var, self._pattern_of(var))

    def _shape(self, var: Variable) -> Shape:
        return np.shape(self._values.value(var))

    def _keep(self, var: Variable, pattern: Pattern) -> None:
        counts = np.diff(pattern.indptr)
        if len(counts) > _MOST_READ:
            # A coefficient is read by most of the observations.
            self.is_dense |= (
                np.bincount(pattern.indices, minlength=pattern.shape[1]) > len(counts) / 2
            )
        if counts.max(initial=0) > _MOST_READ:
            if self._is_total(var):
                self.totals.append(var)
                return
            self.is_dense[pattern[counts > _MOST_READ].indices] = True
        if self.is_dense[pattern.indices].any():
            pattern = pattern @ sparse.diags_array(~self.is_dense, dtype=bool)
            pattern.eliminate_zeros()
        if pattern.nnz:
            self.patterns[var] = pattern

    @property
    def n_totals(self) -> int:
        return sum(math.prod(self._shape(x)) for x in self.totals)

    def _is_total(self, var: Variable) -> bool:
        has_room = self.n_totals + math.prod(self._shape(var)) <= _MOST_TOTALS
        is_sum = isinstance(var.owner.op, Sum) or is_dot(var)
        return is_sum and has_room and not nonlinear_parts([var], self._varying)

    def _pattern_of(self, var: Variable) -> Pattern:
        node, op, shape = var.owner, var.owner.op, self._shape(var)
        read = [(self.patterns[x], self._shape(x)) for x in node.inputs if x in self.patterns]
        if isinstance(op, Elemwise):
            return _union([_broadcast(*x, shape) for x in read])
        if isinstance(op, COPYING + JOINING):
            return self._copied(var)
        if isinstance(op, compat.SET_ITEM):
            return self._scattered(node)
        if is_dot(var) and all(x.ndim <= 2 for x in node.inputs):
            return self._multiplied(*node.inputs)
        if isinstance(op, CAReduce | Softmax | LogSoftmax | CumOp) and node.inputs[0].ndim:
            every = np.arange(node.inputs[0].ndim)
            axes = every if op.axis is None else every[np.ravel(op.axis).astype(int)]
            reduced, kept = _reduced(*read[0], axes.tolist())
            if isinstance(op, CAReduce):
                return reduced
            return _broadcast(reduced, kept, read[0][1])
        if isinstance(op, Blockwise):
            return _union([self._by_batch(*x, op.batch_ndim(node), shape) for x in read])
        # Nothing is known of any other Op.
        self.is_dense[np.concatenate([pattern.indices for pattern, _ in read])] = True
        return Pattern((math.prod(shape), len(self.is_dense)), dtype=bool)

    @staticmethod
    def _by_batch(pattern: Pattern, shape: Shape, n_batch: int, output: Shape) -> Pattern:
        reduced, _ = _reduced(pattern, shape, range(n_batch, len(shape)))
        return _broadcast(reduced, (*shape[:n_batch], *[1] * (len(output) - n_batch)), output)

    def _copied(self, var: Variable) -> Pattern:
        """The Op itself rearranges the numbers of the elements. Number 0 reads nothing."""
        node, inputs, count = var.owner, self._values(var.owner.inputs), 1
        stacked = [Pattern((1, len(self.is_dense)), dtype=bool)]
        for i, x in enumerate(node.inputs):
            is_joined = isinstance(node.op, JOINING) and (x.ndim or "float" in x.dtype)
            if x in self.patterns:
                inputs[i] = (count + _numbered(self._shape(x))).astype("float64")
                stacked.append(self.patterns[x])
                count += stacked[-1].shape[0]
            elif is_joined:
                inputs[i] = np.zeros_like(inputs[i])
        numbers = np.ravel(Interpreter({}).apply(node, inputs)[var.index]).astype(int)
        if len(stacked) == 2 and np.array_equal(numbers, np.arange(1, count)):
            return stacked[1]
        return sparse.vstack(stacked, format="csr")[numbers]

    def _scattered(self, node: Apply) -> Pattern:
        whole, part = node.inputs[:2]
        found = [self.patterns[whole]] if whole in self.patterns else []
        if part in self.patterns:
            numbers = _numbered(self._shape(whole))
            targets = self._values.value(pt.constant(numbers)[tuple(compat.indices(node))])
            sources = _numbered(self._shape(part))
            shape = (numbers.size, sources.size)
            links = _links(targets, np.broadcast_to(sources, np.shape(targets)), shape)
            found.append(links @ self.patterns[part])
        return _union(found)

    def _nonzeros(self, var: Variable, shape: tuple[int, int]) -> Pattern:
        if var in self._unknown:
            return Pattern(np.ones(shape, bool))
        return Pattern(np.reshape(self._values.value(var), shape) != 0)

    def _multiplied(self, left: Variable, right: Variable) -> Pattern:
        inner, found = self._shape(left)[-1], []
        n_rows, n_columns = (math.prod(self._shape(x)) // inner for x in (left, right))
        if right in self.patterns:
            each_column = sparse.eye_array(n_columns, dtype=bool)
            links = sparse.kron(self._nonzeros(left, (n_rows, inner)), each_column, format="csr")
            found.append(links @ self.patterns[right])
        if left in self.patterns:
            each_row = sparse.eye_array(n_rows, dtype=bool)
            links = sparse.kron(each_row, self._nonzeros(right, (inner, n_columns)).T, format="csr")
            found.append(links @ self.patterns[left])
        return _union(found)
