"""Distributions with their axes in another order."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pm_vae._base import private
from pm_vae._graph import random
from pm_vae._graph.walk import op_of


@private.printed_as("CustomDist")
class Transposed(SymbolicRandomVariable):
    """A transposed `CustomDist`. A scan puts time first, and PyMC cannot derive its transpose."""

    default_output = 0

    @property
    def order(self) -> Sequence[int]:
        return self.inner_outputs[0].owner.op.new_order


@private.register_logp(Transposed)
def _density(op: Transposed, values: Sequence[Variable], rv: Variable, **_: object) -> Variable:
    density = pm.logp(rv, values[0].transpose(*np.argsort(op.order)))
    return density.transpose(op.order) if density.ndim == rv.ndim else density


@private.register_support_point(Transposed)
def _centre(op: Transposed, _: Variable, rv: Variable) -> Variable:
    return support_point(rv).transpose(op.order)


def orient(rv: Variable, order: Sequence[int]) -> Variable | None:
    """`rv.transpose(order)` as a distribution, if the transposition can go into its parameters."""
    while isinstance(op_of(rv), DimShuffle) and rv.owner.op.is_transpose:
        order = [rv.owner.op.new_order[axis] for axis in order]
        rv = rv.owner.inputs[0]
    op = op_of(rv)
    if list(order) == sorted(order):
        return rv if random.is_random(op) else None
    if random.is_derived(op) and not rv.owner.op.ndim_supp:
        blank = rv.type()
        return Transposed([blank], [blank.transpose(order)], ndim_supp=0)(rv)
    if not isinstance(op, RandomVariable):
        return None
    n_batch = rv.ndim - op.ndim_supp
    batch = list(order[:n_batch])
    if sorted(batch) != list(range(n_batch)):
        return None
    rng, size, *params = rv.owner.inputs
    if hasattr(size, "ndim"):
        size = pt.stack([size[axis] for axis in batch])
    params = [p.transpose(*batch, *range(n_batch, p.ndim)) for p in params]
    return op.make_node(rng, size, *params).default_output()
