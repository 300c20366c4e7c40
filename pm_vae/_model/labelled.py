"""Lowering the labelled tensors of `pm.dims` to plain ones."""

from collections.abc import Callable, Sequence

import pymc as pm
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scalar.basic import Clip

from pm_vae._graph import random
from pm_vae._graph.walk import op_of, postorder, reapply, substitute


def is_labelled(var: Variable) -> bool:
    return hasattr(var.type, "dims")


def with_dims(tensor: Variable, dims: Sequence[str]) -> Variable:
    from pytensor.xtensor.basic import xtensor_from_tensor

    return xtensor_from_tensor(tensor, dims=dims)


def lower(outputs: list[Variable]) -> list[Variable]:
    """The same graphs on tensors. This rewrites them in place."""
    if not any(map(is_labelled, postorder(outputs))):
        return outputs
    tensors = [var.values if is_labelled(var) else var for var in outputs]
    tensors = rewrite_graph(tensors, include=("lower_xtensor",))
    if any(_is_censored(var.owner) for var in postorder(tensors) if var.owner):
        return rewrite_graph(substitute(tensors, {}, _plain), include=("lower_xtensor",))
    return tensors


def as_distribution(rv: Variable) -> Variable:
    """A lowered variable as a distribution. In PyMC 5, the labelled `Censored` is a bare clip."""
    if not (isinstance(op_of(rv), Clip) and random.is_random(op_of(rv.owner.inputs[0]))):
        return rv
    dist, *bounds = rv.owner.inputs
    return pm.Censored.dist(dist, *(None if bound is dist else bound for bound in bounds))


def _is_censored(node: Apply) -> bool:
    return type(node.op).__name__ == "DimCensoredRV"  # by name, since PyMC 5 lacks it


def _plain(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A builder for `substitute` that lowers the labelled `Censored`, which PyMC does not."""
    if not _is_censored(node) or not random.is_random(op_of(inputs[0].owner.inputs[0])):
        return reapply(node, inputs)
    dist, *bounds, rng = inputs
    dims = dist.type.dims
    limits = [
        x.values.dimshuffle([x.type.dims.index(d) if d in x.type.dims else "x" for d in dims])
        for x in bounds
    ]
    return [with_dims(pm.Censored.dist(dist.owner.inputs[0], *lower(limits)), dims), rng]


class Lowered(Transform):
    """A transform from `pm.dims`, for a tensor whose axes are `dims`."""

    def __init__(self, transform: Transform, dims: Sequence[str]) -> None:
        self.transform = transform
        self.dims = tuple(dims)
        self.name = transform.name

    def _apply(self, method: Callable[[Variable], Variable], value: Variable) -> Variable:
        blank = value.type()
        result = method(with_dims(blank, self.dims))
        result = result.transpose(*(dim for dim in self.dims if dim in result.type.dims))
        return substitute(lower([result]), {blank: value})[0]

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.forward, value)

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.backward, value)

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return self._apply(self.transform.log_jac_det, value)
