"""How many digits a graph, or an array, needs."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

import numpy as np
import pytensor.scalar as ps
from numpy.typing import ArrayLike
from pytensor.graph.basic import Constant, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from pm_vae._base.compat import PortableOp
from pm_vae._graph.interpret import operands
from pm_vae._graph.walk import op_of, postorder


class Precision(IntEnum):
    SINGLE = 0
    # float64, but for large matrix products and convolutions.
    MIXED = 1
    DOUBLE = 2


# From here on, float32's rounding of a count, of a log rate or of a sum nears 0.01 nats.
LARGE = 2.0**16
# Data must stay below this, so that its squares fit in float32.
LARGEST_VALUE = 1e18
# A smaller number is near the end of float32's range, and a product with it underflows.
_TINY = 1e-30
# The least ratio of a column's spread to its distance from zero at which float32 keeps its digits.
LEAST_SPREAD = 2.0**-10
_FRAGILE = (Scan, ps.Sin, ps.Cos, ps.Tan, ps.Mod)


def is_product(var: Variable) -> bool:
    op = op_of(var)
    return isinstance(getattr(op, "core_op", op), Dot | PortableOp)


def is_special(op: object) -> bool:
    """Whether this is a special function other than a link, such as log Γ or erf."""
    is_link = isinstance(op, ps.Sigmoid | ps.Softplus)
    return type(op).__module__ == ps.GammaLn.__module__ and not is_link


def _numbers_of(var: Variable) -> Sequence[Variable]:
    """The inputs that give more than a shape."""
    op = op_of(var)
    inputs = operands(var)
    if isinstance(op, Shape | Shape_i | ps.Second):
        return inputs[1:]
    return inputs[:1] if isinstance(op, Alloc | Reshape) else inputs


def _varying(graphs: Sequence[Variable]) -> set[Variable]:
    """The variables that are not computed once, in float64, from constants and shapes."""
    found: set[Variable] = set()
    for var in postorder(graphs):
        is_input = var.owner is None and not isinstance(var, Constant)
        if is_input or not found.isdisjoint(_numbers_of(var)):
            found.add(var)
    return found


def last_ops(graphs: Sequence[Variable]) -> Iterator[object]:
    """The Ops that a runner computes after the last matrix products."""
    varying = _varying(graphs)
    last = postorder(graphs, lambda var: () if is_product(var) else _numbers_of(var))
    return (op_of(var) for var in last if var in varying)


def _factorizes(var: Variable, varying: set[Variable]) -> bool:
    op = op_of(var)
    module = type(getattr(op, "core_op", op)).__module__
    return "linalg" in module and var.owner.inputs[0] in varying


def of_graphs(graphs: Sequence[Variable]) -> Precision:
    """The precision that some graphs need.

    Special functions cancel or saturate, recursions pile up errors, a periodic function exposes
    those of a large argument, and a factorization multiplies them by its condition number.
    """
    varying = _varying(graphs)
    if any(_factorizes(var, varying) for var in varying):
        return Precision.DOUBLE
    is_fragile = any(is_special(op) or isinstance(op, _FRAGILE) for op in last_ops(graphs))
    return Precision.MIXED if is_fragile else Precision.SINGLE


def constants(graphs: Sequence[Variable]) -> list[np.ndarray]:
    """The constants that take part in arithmetic, which those in shapes and indices do not."""

    def parents(var: Variable) -> Sequence[Variable]:
        is_arithmetic = isinstance(getattr(var.owner, "op", None), Elemwise)
        rest = [x for x in _numbers_of(var)[1:] if is_arithmetic or _is_real(x)]
        return [*_numbers_of(var)[:1], *rest]

    used = postorder(graphs, parents)
    return [var.data for var in used if isinstance(var, Constant) and hasattr(var.type, "dtype")]


def _is_real(var: Variable) -> bool:
    return "float" in getattr(var.type, "dtype", "")


def of_values(arrays: Iterable[ArrayLike]) -> Precision:
    """The precision that some arrays need: float32 is too coarse for large numbers."""
    for values in map(np.asarray, arrays):
        if values.dtype.itemsize > 2 and np.any(np.abs(values[np.isfinite(values)]) > LARGE):
            return Precision.DOUBLE
    return Precision.SINGLE


def is_constant(values: np.ndarray) -> np.ndarray:
    """Which columns vary by no more than float64's rounding, or hold nothing."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return ~(high - low > 1e-15 * np.maximum(-low, high))


def is_offset(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Which columns lie far from zero for their spread, as timestamps do."""
    return (spread > 0) & (spread < LEAST_SPREAD * np.abs(centre))


def of_rows(arrays: Iterable[np.ndarray]) -> Precision:
    """The precision that rows of data need.

    float32 loses large and tiny numbers, and the digits of a column that lies far from zero.
    """
    for values in arrays:
        if values.dtype.itemsize == 1 or not values.size:
            continue
        values = np.where(np.isinf(values), np.nan, values).astype("float64", copy=False)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        size = np.maximum(-low, high)
        is_tiny = (np.abs(values) < _TINY) & (values != 0)
        if np.any((size > LARGE) | is_offset(size, high - low)) or is_tiny.any():
            return Precision.DOUBLE
    return Precision.SINGLE
