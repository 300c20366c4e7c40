"""Where a graph stops being linear in some of its variables."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pm_vae._base import compat
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder

# Each element of their output is one element of their first input.
COPYING = (
    ViewOp,
    DimShuffle,
    Reshape,
    SpecifyShape,
    Alloc,
    Split,
    ExtractDiag,
    Repeat,
    *compat.GET_ITEM,
)
JOINING = (Join, MakeVector)
_ADDING = (ps.Add, ps.Sub, ps.Neg, ps.Identity, ps.Second, Sum, *compat.SET_ITEM)


def is_dot(var: Variable) -> bool:
    op = op_of(var)
    return isinstance(getattr(op, "core_op", op), Dot)


def descendants(outputs: Iterable[Variable], sources: Collection[Variable]) -> set[Variable]:
    """The sources, and all variables of the graph that read their values, not only their shapes."""
    found = set(sources)
    for var in postorder(outputs):
        op = op_of(var)
        read = inputs_of(var)[1:] if isinstance(op, ps.Second) else inputs_of(var)
        if not isinstance(op, Shape | Shape_i) and not found.isdisjoint(read):
            found.add(var)
    return found


def _is_infinite(var: Variable) -> bool:
    return all(isinstance(x, Constant) and np.isinf(x.data).all() for x in leaves([var]))


def _is_linear(var: Variable, varying: Collection[Variable]) -> bool:
    op, inputs = op_of(var), inputs_of(var)
    is_varying = [x in varying for x in inputs]
    if any("float" not in x.dtype for x in inputs if x in varying):
        # A bound on the support does not bend the density within it.
        return isinstance(op, ps.Switch) and any(map(_is_infinite, inputs[1:]))
    if isinstance(op, ps.Mul) or is_dot(var):
        return sum(is_varying) == 1
    if isinstance(op, ps.TrueDiv):
        return not is_varying[1]
    if isinstance(op, CumOp):
        return op.mode == "add"
    return isinstance(op, (*COPYING, *JOINING, *_ADDING, ps.Switch, ps.Cast))


def nonlinear_parts(outputs: Sequence[Variable], varying: Collection[Variable]) -> list[Variable]:
    """The variables in which the outputs are linear, beside the sources of `varying` themselves."""

    def parents(var: Variable) -> Sequence[Variable]:
        if not _is_linear(var, varying):
            return ()
        return [x for x in inputs_of(var) if x in varying and "float" in x.dtype]

    reached = postorder([x for x in outputs if x in varying], parents)
    return [var for var in reached if var.owner and not _is_linear(var, varying)]
