"""Filling in templates for a batch of rows and several draws of each.

Draws are extra rows: a batch of B rows with S draws each is a batch of B * S rows, with each
row's copies together. So a user's graph needs no axis for the draws, and its matrix products stay
two-dimensional. Each value is computed with as few copies as it needs and repeated on demand,
which is why an encoder runs once per row.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum

from pm_vae._graph import dropout, stable
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder, substitute, uncast
from pm_vae._model.structure import Input, Structure


class Value(NamedTuple):
    """A tensor with `copies` entries for each row along its first axis; 0 for a global one."""

    tensor: Variable
    copies: int


def repeat(x: Variable, times: int) -> Variable:
    if times == 1:
        return x
    rest = [x.type.shape[axis] or x.shape[axis] for axis in range(1, x.ndim)]
    # broadcast_to would copy the whole graph behind x, at each call, to infer its shape.
    spread = pt.second(np.zeros((times, *[1] * len(rest)), "int8"), x[:, None])
    return spread.reshape((x.shape[0] * times, *rest))


def _is_solve_by_row(var: Variable) -> bool:
    is_solve = type(var.owner.op.core_op).__name__ == "SolveTriangular"
    return is_solve and var.ndim == 3 and var.type.shape[0] is None


class Scope:
    """`indices` are the placeholders for the rows of observations, which count copies too."""

    def __init__(self, n_rows: Variable, batch_size: int, indices: Collection[Variable]) -> None:
        self.n_rows, self.batch_size, self.indices = n_rows, batch_size, indices
        self.values: dict[Variable, Value] = {}
        # For each input's placeholder, that of its missing cells, or None if it has none.
        self.missing: dict[Variable, Variable | None] = {}
        # In training, from a marker of dropout to its mask.
        self.dropout: Callable[[Variable], Variable] | None = None
        self._memos: dict[int, dict[Variable, Variable]] = {}

    def branch(self) -> "Scope":
        """A copy in which more placeholders can be bound, without a trace in this one."""
        other = Scope(self.n_rows, self.batch_size, self.indices)
        other.values, other.missing = dict(self.values), self.missing
        return other

    def lift(self, value: Value, copies: int) -> Variable:
        return repeat(value.tensor, copies // value.copies) if value.copies else value.tensor

    def fill(self, templates: Sequence[Variable], at_least: int = 0) -> list[Value]:
        """The templates on the values bound so far, all with the same number of copies."""
        used = leaves(templates)
        bound = [var for var in used if var in self.values]
        counts = [at_least, self.n_rows in used, *(self.values[var].copies for var in bound)]
        copies = int(max(counts))
        memo = self._memos.setdefault(copies, {})
        memo.setdefault(self.n_rows, pt.constant(self.batch_size * copies, dtype="int64"))
        masks = {var: self.missing[var] for var in bound if var in self.missing}
        for var in (*bound, *filter(lambda mask: mask is not None, masks.values())):
            if var not in memo and var in self.indices:
                memo[var] = (self.values[var].tensor[:, None] * copies + np.arange(copies)).ravel()
            elif var not in memo:
                memo[var] = self.lift(self.values[var], copies)

        def build(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            if isinstance(op_of(node.outputs[0]), ps.IsNan) and uncast(node.inputs[0]) in masks:
                mask = masks[uncast(node.inputs[0])]
                return [pt.zeros_like(inputs[0], dtype="bool") if mask is None else memo[mask]]
            if (
                self.dropout
                and isinstance(op_of(node.outputs[0]), ps.Mul)
                and (mark := dropout.marker(node.inputs[-1])) is not None
            ):
                return [inputs[0] * self._mask(node.inputs[0], self.dropout(mark), copies)]
            return stable.stabilizing(node, inputs)

        return [Value(tensor, copies) for tensor in substitute(templates, memo, build)]

    def _mask(self, x: Variable, mask: Variable, copies: int) -> Variable:
        used = leaves([x])
        read = [var for var in used if var in self.values and self.values[var].copies]
        if self.indices or not (read or self.n_rows in used):
            raise ValueError(
                "Dropout acts on a tensor with the model's rows first, in a fit without groups. "
                "Leave it out here."
            )
        return repeat(mask, copies)

    def hoist(self, templates: Sequence[Variable], only_costly: bool = False) -> list[Variable]:
        """The templates with a placeholder for each part that needs computing only once per row.

        Those are what elementwise functions, matrix products and sums within a row make of data
        and global values. With `only_costly`, a part stays unless it holds a sum or a solve.
        """
        shared: set[Variable] = set()
        by_row: set[Variable] = set()
        worthwhile: set[Variable] = set()
        for var in postorder(templates):
            inputs, op, value = inputs_of(var), getattr(var.owner, "op", None), self.values.get(var)
            if value is not None and value.copies == 1 and var not in self.indices:
                by_row.add(var)
            elif shared.issuperset(inputs) and var is not self.n_rows:
                is_known = (
                    value.copies == 0
                    if value
                    else var.owner or isinstance(var, Constant | SharedVariable)
                )
                if is_known:
                    shared.add(var)
            elif all(x in shared or x in by_row for x in inputs) and (
                (isinstance(op, Elemwise) and var.type.shape[0] is None)
                or (isinstance(op, DimShuffle) and op.new_order[:1] == (0,))
                or (isinstance(op, Dot) and inputs[0].ndim == 2 and inputs[1] in shared)
                or (isinstance(op, Blockwise) and _is_solve_by_row(var))
                or (isinstance(op, Sum) and op.axis is not None and 0 not in op.axis)
            ):
                by_row.add(var)
                if (
                    not only_costly
                    or isinstance(op, Sum | Blockwise)
                    or not worthwhile.isdisjoint(inputs)
                ):
                    worthwhile.add(var)
        used = {x for var in postorder(templates) if var not in by_row for x in inputs_of(var)}
        worthwhile &= used
        memo = {var: var.type() for var in postorder(templates) if var in worthwhile}
        self.values |= {new: self.fill_one(old) for old, new in memo.items()}
        return substitute(templates, memo)

    def fill_one(self, template: Variable, at_least: int = 0) -> Value:
        return self.fill([template], at_least)[0]


def batch_inputs(structure: Structure) -> dict[Input, Variable]:
    """A placeholder for each input's values in a batch."""
    return {item: item.variable.type(item.name) for item in structure.inputs}


def with_data(
    structure: Structure, inputs: Mapping[Input, Variable], n_rows: int, missing: Collection[Input]
) -> Scope:
    """A scope in which only the data has its values so far. Those in `missing` may hold NaN."""
    scope = Scope(structure.n_rows, n_rows, [item.variable for item in inputs if item.is_index])
    for item, x in inputs.items():
        scope.missing[item.variable] = None
        if item in missing:
            mask = scope.missing[item.variable] = pt.tensor(dtype="bool", shape=x.type.shape)
            scope.values[mask] = Value(pt.isnan(x), 1)
            x = pt.switch(pt.isnan(x), 0.0, x)
        scope.values[item.variable] = Value(x, 1)
    for site in structure.observed:
        scope.values[site.value] = scope.fill_one(site.observed, at_least=site.per_row)
    return scope
