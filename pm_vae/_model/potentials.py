"""Taking a potential apart into terms of single rows and global terms."""

from collections.abc import Iterator

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum

from pm_vae._graph.axes import data_inputs
from pm_vae._graph.resize import Resizer
from pm_vae._graph.walk import op_of, postorder


def summands(var: Variable, resizer: Resizer) -> Iterator[tuple[Variable, list[Variable]]]:
    """Parts and their scalar factors, such that the parts' scaled sums add up to `var.sum()`.

    This undoes a sum over rows, which looks like dependence between them but is none.
    """

    def reads_rows(var: Variable) -> bool:
        return any(map(resizer.row_axes, postorder([var], data_inputs)))

    op = op_of(var)
    if resizer.row_axes(var) or not reads_rows(var):
        yield var, []
        return
    inputs = var.owner.inputs
    minus = pt.constant(-1.0)
    parts: list[tuple[Variable, list[Variable]]] = []
    if isinstance(op, Sum | ps.Identity) or type(op) is ViewOp:
        parts = [(inputs[0], [])]
    elif var.ndim == 0 and isinstance(op, ps.Neg):
        parts = [(inputs[0], [minus])]
    elif var.ndim == 0 and isinstance(op, ps.Add | ps.Sub):
        parts = [(x, [minus] if i and isinstance(op, ps.Sub) else []) for i, x in enumerate(inputs)]
    elif var.ndim == 0 and isinstance(op, ps.TrueDiv) and not reads_rows(inputs[1]):
        parts = [(inputs[0], [1 / inputs[1]])]
    elif var.ndim == 0 and isinstance(op, ps.Mul) and sum(map(reads_rows, inputs)) == 1:
        part = next(filter(reads_rows, inputs))
        parts = [(part, [x for x in inputs if x is not part])]
    else:
        yield var, []
    for part, factors in parts:
        for inner, more in summands(part, resizer):
            yield inner, factors + more
