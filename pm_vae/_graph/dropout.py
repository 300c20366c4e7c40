"""Dropout in a graph: a factor of 1, which only a training step replaces by its mask."""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from pm_vae._graph.walk import op_of


class Dropped(NamedTuple):
    rate: float
    # The shape of one row.
    shape: tuple[int, ...]


def with_dropout(x: Variable, dropped: Dropped) -> Variable:
    factor = pt.constant(1.0, name="dropout", dtype=x.dtype)
    factor.tag.pm_vae_dropout = dropped
    return x * factor


def marker(factor: Variable) -> Variable | None:
    """The constant behind a factor that stands for dropout."""
    while isinstance(op_of(factor), DimShuffle):
        factor = factor.owner.inputs[0]
    return factor if hasattr(factor.tag, "pm_vae_dropout") else None
