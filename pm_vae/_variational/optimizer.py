"""Our optimizers, Adam and SOAP, with a warm-up, a decay and a rate for each parameter."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import final

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.described import Described
from pm_vae._base.validate import non_negative, positive
from pm_vae._model.parameters import Fixed, Parameter
from pm_vae._problem.offsets import least_offset
from pm_vae._q.program import Program
from pm_vae._variational import eigenbasis
from pm_vae._variational.eigenbasis import Layer
from pm_vae._variational.schedule import Cycle

_NETWORK_RATE = 3e-3
_FREE_RATE = 3e-2


@dataclass(frozen=True)
class Own(Described):
    """An optimizer of ours, which has a schedule and a rate for each parameter."""

    learning_rate: float | Callable[[int], float] = _NETWORK_RATE
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight_decay", non_negative("weight_decay", self.weight_decay))
        if not callable(self.learning_rate):
            object.__setattr__(self, "learning_rate", positive("learning_rate", self.learning_rate))


@final
@dataclass(frozen=True)
class Adam(Own):
    """Adam with a schedule and weight decay, for `obj_optimizer`. It is most models' default.

    Parameters
    ----------
    learning_rate : float or callable
        That of a network's weights; other parameters move in proportion. A number is the peak of a
        warm-up and a cosine decay. A function of the step, such as `Warmup` or an Optax schedule,
        gives the rate itself, and unlike a callback does not slow the steps down.
    weight_decay : float
        Each step shrinks a network's weights, but not its biases, by this times the rate
        (Loshchilov and Hutter 2019).

    Examples
    --------
    >>> pv.fit(obj_optimizer=pv.Adam(lambda step: 1e-3 * 0.5 ** (step // 2000), weight_decay=0.1))
    """


@final
@dataclass(frozen=True)
class SOAP(Own):
    """Adam in the eigenbasis of each layer's gradients (Vyas and others 2024), for `obj_optimizer`.

    A step costs up to twice Adam's, and a deep network needs far fewer. A layer's inputs or outputs
    are rotated if there are at most 320, or 640 in a convolution. All else is left to Adam.

    Parameters
    ----------
    learning_rate : float or callable
        As for `Adam`, but a number is held for half of the fit and then falls linearly to zero.
        Rotated weights of the model move three times as fast as an encoder's.
    weight_decay : float
        As for `Adam`.

    Examples
    --------
    >>> pv.fit(obj_optimizer=pv.SOAP(weight_decay=0.01))
    """


def rate_factors(own: Own | None, cycle: Cycle, steps: np.ndarray) -> np.ndarray:
    """Each step's rate over the usual one. A schedule of the user's replaces a whole cycle."""
    if own and not callable(own.learning_rate):
        return cycle.factors(steps, isinstance(own, SOAP)) * (own.learning_rate / _NETWORK_RATE)
    factors = np.ones(len(steps)) if cycle.shape in ("whole", "level") else cycle.factors(steps)
    if own and callable(rate := own.learning_rate):
        rates = [non_negative(f"learning_rate({x})", float(rate(x))) for x in steps.tolist()]
        return factors * rates / _NETWORK_RATE
    return factors


def _rate(parameter: Parameter, value: Variable, least_offset: float) -> Variable | float:
    role = parameter.declaration.role
    if role in ("weight", "bias", "output_bias"):
        # Adam moves all of a unit's weights at once, so very wide layers need smaller steps.
        return _NETWORK_RATE * min(1, 1024 / parameter.fan_in)
    rate = float(np.clip(0.3 / parameter.fan_in, _NETWORK_RATE, _FREE_RATE))
    if role == "spread":
        return rate
    # Steps in proportion to the value let a mean of 1000 be reached from 0.
    start = parameter.declaration.initializer
    if isinstance(start, Fixed):
        offset = np.where(np.abs(start.value) >= least_offset, start.value, 0)
        if offset.any():
            value = value - offset
    return rate * pt.maximum(1, pt.abs(value) / 5)


def _rotated_rate(parameter: Parameter, layer: Layer, is_decoder: bool) -> float:
    # An encoder at the decoder's rate is so noisy that latent dimensions are given up.
    rate = _NETWORK_RATE * (3 if is_decoder else 1)
    if layer.sides[0].axis == 0:
        return rate
    # Inputs that are not rotated stay correlated, and their steps add up.
    return rate * min(1, max(160 / parameter.fan_in, 5 / math.sqrt(parameter.fan_in)))


def _along(
    units: np.ndarray, gradients: Mapping[Parameter, Variable], factor: Variable
) -> dict[Variable, Variable]:
    """Adam on several parameters at once, along the columns of `units`."""
    moved = pytensor.shared(np.zeros(len(units)), shape=(len(units),))
    slope = pt.concatenate([x.ravel() for x in gradients.values()]) @ units
    updates = pm.adam([slope], [moved], learning_rate=factor * _FREE_RATE, beta2=0.99)
    step, start = units @ (updates[moved] - moved), 0
    for p in gradients:
        stop = start + math.prod(p.shape)
        updates[p.variable] = p.variable + step[start:stop].reshape(p.shape)
        start = stop
    return updates


def own_updates(
    own: Own,
    values: Mapping[Parameter, Variable],
    gradients: Mapping[Parameter, Variable],
    program: Program,
    factor: Variable,
    decay: Variable,
    haste: Variable,
    n_rows: int,
) -> tuple[dict[Variable, Variable], list[Layer]]:
    """The new value of each array, and the layers whose bases must be turned between steps.

    `values` are the weights in the units of the gradients. `decay` adds to the optimizer's, and
    `haste` multiplies the rates outside a network's layers.
    """
    updates, offset = dict[Variable, Variable](), least_offset(program.structure, program.scaling)
    rates = {p: factor * _rate(p, values[p], offset) for p in gradients}
    rates |= {p: haste * x for p, x in rates.items() if p.declaration.role in ("value", "direct")}
    weights = [p for p in gradients if p.declaration.role == "weight"]
    turning = [p for p in weights if isinstance(own, SOAP) and p.name not in program.frozen]
    layers = {p: Layer.of_weight(p.shape) for p in turning}
    if layers := {p: layer for p, layer in layers.items() if layer.sides}:
        rotated = {layer: layer.into(gradients[p], n_rows) for p, layer in layers.items()}
        steps, updates = eigenbasis.directions(rotated)
        for (p, layer), step in zip(layers.items(), steps):
            rate = factor * _rotated_rate(p, layer, p in program.structure.used_parameters)
            updates[p.variable] = p.variable - rate * step.reshape(p.shape)
    if program.preconditioner.steps is not None:
        chosen = [
            *(x.mean for x in program.gaussians.values()),
            *program.structure.plain_parameters,
        ]
        updates |= _along(program.preconditioner.steps, {p: gradients[p] for p in chosen}, factor)
    for p, gradient in gradients.items():
        if p.variable not in updates:
            updates |= pm.adam([gradient], [p.variable], learning_rate=rates[p], beta2=0.99)
    for p in weights:
        updates[p.variable] -= rates[p] * (own.weight_decay + decay) * values[p]
    return updates, list(layers.values())
