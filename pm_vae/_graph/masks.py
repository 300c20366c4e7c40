"""Boolean masks, whose selections have no length until the mask is known."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.math import Sum

from pm_vae._base import compat
from pm_vae._graph.walk import op_of, postorder, reapply, substitute


def _is_mask(entry: object) -> bool:
    return isinstance(entry, Variable) and getattr(entry, "dtype", None) == "bool"


def summed_in_place(term: Variable) -> Variable:
    """A term with the total of `x[mask]`, summed or not, that keeps the rows of x."""
    var = term
    while isinstance(op_of(var), Sum | ps.Identity | ViewOp):
        var = var.owner.inputs[0]
    if isinstance(op_of(var), compat.GET_ITEM):
        x = var.owner.inputs[0]
        mask, *rest = compat.indices(var.owner)
        if _is_mask(mask) and not rest:
            return pt.switch(pt.shape_padright(mask, x.ndim - mask.ndim), x, 0)
    return term


def as_indices(
    outputs: Sequence[Variable], value: Callable[[Variable], np.ndarray | None]
) -> list[Variable]:
    """The graphs with positions in place of each mask that selects, and whose value is known."""
    assigning = {
        entry
        for var in postorder(outputs)
        if isinstance(op_of(var), compat.SET_ITEM)
        for entry in var.owner.inputs[2:]
    }

    def positions(entry: Variable) -> list[Variable]:
        known = value(entry) if _is_mask(entry) and entry not in assigning else None
        return [entry] if known is None else [pt.constant(x) for x in np.nonzero(known)]

    def build(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, Nonzero):
            known = value(node.inputs[0])
            if known is not None:
                return [pt.constant(x) for x in np.nonzero(known)]
        outputs = reapply(node, inputs)
        if isinstance(node.op, compat.GET_ITEM):
            entries = compat.indices(outputs[0].owner)
            index = [x for entry in entries for x in positions(entry)]
            if any(new is not old for new, old in zip(index, entries)):
                return [inputs[0][tuple(index)]]
        return outputs

    return substitute(outputs, {}, build)


def is_subset(var: Variable) -> bool:
    """Whether a variable picks some entries, in order, as a mask does."""
    return isinstance(op_of(var), compat.GET_ITEM) and any(
        isinstance(index, Constant) and np.ndim(index.data) == 1 and all(np.diff(index.data) > 0)
        for index in var.owner.inputs[1:]
    )
