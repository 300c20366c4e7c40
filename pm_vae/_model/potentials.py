"""Taking a potential apart into terms of single rows and global terms."""

import math
from collections.abc import Iterator

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum

from pm_vae._base.validate import warn
from pm_vae._graph.axes import data_inputs
from pm_vae._graph.resize import Resizer
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.declared import Declared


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
    elif var.ndim == 0 and isinstance(op, ps.Add):
        parts = [(x, []) for x in inputs]
    elif var.ndim == 0 and isinstance(op, ps.Sub):
        parts = [(inputs[0], []), (inputs[1], [minus])]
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


def _multipliers(var: Variable, resizer: Resizer) -> list[Variable]:
    """The scalars that a term of rows is multiplied by."""
    op = op_of(var)
    if isinstance(op, ps.Neg | ps.Identity | ViewOp):
        return _multipliers(var.owner.inputs[0], resizer)
    if not isinstance(op, ps.Mul):
        return []
    scalars = [x for x in var.owner.inputs if all(x.type.broadcastable)]
    rest = [x for x in var.owner.inputs if x not in scalars]
    return scalars + [x for part in rest for x in _multipliers(part, resizer)]


def scale_by_hand(
    name: str, potential: Variable, resizer: Resizer, declared: Declared
) -> float | None:
    """N / B, if the potential has that factor to make a `pm.Minibatch` stand for all N rows.

    PyMC asks for it, since it scales no potential. A fit counts every row once by itself.
    """
    held = next((held for held in declared.containers.values() if held.batch_size), None)
    parts = [(part, more) for part, more in summands(potential, resizer) if resizer.row_axes(part)]
    if held is None or not held.batch_size or not parts:
        return None
    n_rows = np.shape(held.values)[0]
    ratio = n_rows / held.batch_size

    def numbers(variables: list[Variable]) -> list[float]:
        scalars = [x for x in variables if all(getattr(x.type, "broadcastable", [False]))]
        values = declared.reader([x for x in scalars if resizer.is_fixed(x)])
        return [abs(np.asarray(value).item()) for value in values]

    factors = [numbers(more + _multipliers(part, resizer)) for part, more in parts]
    if all(np.isclose([*group, math.prod(group)], ratio, rtol=1e-3).any() for group in factors):
        return ratio
    inner = numbers([var for var in postorder([potential], data_inputs) if not var.owner])
    if any(math.prod(group) > 1 for group in factors) or {ratio, n_rows} & set(inner):
        warn(
            f"{name!r} is a potential on a pm.Minibatch, and seems to be scaled to the whole data "
            f"set. The fit multiplies it by {ratio:g} itself. Write it for the rows as they are."
        )
    return None
