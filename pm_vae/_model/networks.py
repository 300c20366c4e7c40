"""Which of a model's point estimates are the weights of a network.

A network has a hidden layer. It may come from `pm_vae.nets`, be written out with matrices, or lie
inside a JAX function, where one matrix is taken as the sign of it. An ordinary model can have such
layers too, as in ``(z * exp(x @ a)) @ b``, so those that are not ours must also be large.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import pytensor.scalar as ps
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot

from pm_vae._graph.convolution import Convolution
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder
from pm_vae._model.parameters import Parameter

_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Identity, ps.Second)

# Up to so many weights can be estimated like any parameters, with standard errors.
_MOST_PLAIN_WEIGHTS = 2000


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


# A point estimate, or a global variable.
W = TypeVar("W", bound=_Shaped)


def _weights_in(operands: Sequence[Variable], parameters: Mapping[Variable, W]) -> set[W]:
    """The parameters behind those operands that are made of parameters and constants alone."""
    found = set()
    for operand in operands:
        read = [leaf for leaf in leaves([operand]) if not isinstance(leaf, Constant)]
        if all(leaf in parameters for leaf in read):
            found |= {parameters[leaf] for leaf in read}
    return found


def _is_wrapped_jax(var: Variable) -> bool:
    # Its class is known by name, since importing that would import JAX.
    return type(op_of(var)).__name__ == "JAXOp"


def _weights_of_layer(var: Variable, parameters: Mapping[Variable, W]) -> set[W]:
    """The weights with which a layer makes `var`. The set is empty if no layer makes it."""
    op = op_of(var)
    if not (isinstance(getattr(op, "core_op", op), Dot | Convolution) or _is_wrapped_jax(var)):
        return set()
    weights = _weights_in(inputs_of(var), parameters)
    return weights if any(len(p.shape) > 1 for p in weights) else set()


def _is_activation(var: Variable) -> bool:
    return var.owner and isinstance(var.owner.op, Elemwise) and not isinstance(op_of(var), _LINEAR)


def _layers(by_variable: Mapping[Variable, W], graphs: Sequence[Variable]) -> tuple[set[W], bool]:
    """The unknowns that are the weights and biases of layers, and whether a layer is hidden."""
    found: set[W] = set()
    is_hidden = False
    layers: set[Variable] = set()
    # What depends on a layer's output, and what depends on an activation of that.
    after_layer: set[Variable] = set()
    after_activation: set[Variable] = set()
    for var in postorder(graphs):
        operands = inputs_of(var)
        if not after_layer.isdisjoint(operands):
            after_layer.add(var)
            if _is_activation(var) or not after_activation.isdisjoint(operands):
                after_activation.add(var)
        if isinstance(op_of(var), ps.Add) and not layers.isdisjoint(operands):
            found |= _weights_in(operands, by_variable)
        if weights := _weights_of_layer(var, by_variable):
            found |= weights
            is_hidden |= var in after_activation or _is_wrapped_jax(var)
            layers.add(var)
            after_layer.add(var)
    return found, is_hidden


def has_hidden_layer(unknowns: Mapping[Variable, W], graphs: Sequence[Variable]) -> bool:
    return _layers(unknowns, graphs)[1]


def _foreign_weights(parameters: Sequence[Parameter], graphs: Sequence[Variable]) -> set[Parameter]:
    """The weights and biases of the layers that others have written, if they make a network."""
    found, is_hidden = _layers({p.variable: p for p in parameters}, graphs)
    found = {p for p in found if p.declaration.role == "value"}
    is_large = sum(math.prod(p.shape) for p in found) > _MOST_PLAIN_WEIGHTS
    return found if is_hidden and is_large else set()


def network_weights(parameters: Sequence[Parameter], graphs: Sequence[Variable]) -> list[Parameter]:
    """The weights and biases of the network in `graphs`, if there is one."""
    found = _foreign_weights(parameters, graphs)
    # Of our own layers, only a hidden one has a bias of this role.
    if found or any(p.declaration.role == "bias" for p in parameters):
        found |= {p for p in parameters if p.declaration.role != "value"}
    return [p for p in parameters if p in found]
