"""The default optimizer: Adam with a warm-up, a cosine decay and a rate for each parameter."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import final

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._model.parameters import Fixed, Parameter
from pm_vae._options import Described
from pm_vae._q.offsets import least_offset
from pm_vae._q.program import Program
from pm_vae._validate import non_negative, positive

_NETWORK_RATE = 3e-3
_FREE_RATE = 3e-2


@dataclass(frozen=True)
class Cycle:
    """Steps over which the rate rises to `peak` times its full value and falls to zero."""

    start: int
    stop: int
    peak: float = 1.0

    def factors(self, steps: np.ndarray) -> np.ndarray:
        length, done = max(self.stop - self.start, 1), steps - self.start
        warm = np.minimum(1, (done + 1) / np.clip(length / 20, 1, 200))
        return self.peak * warm * 0.5 * (1 + np.cos(np.pi * np.minimum(done / length, 1)))


@final
@dataclass(frozen=True)
class Adam(Described):
    """The default optimizer, with another rate or with weight decay, for `obj_optimizer`.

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

    learning_rate: float | Callable[[int], float] = _NETWORK_RATE
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight_decay", non_negative("weight_decay", self.weight_decay))
        if not callable(self.learning_rate):
            object.__setattr__(self, "learning_rate", positive("learning_rate", self.learning_rate))


def rate_factors(adam: Adam | None, cycle: Cycle, steps: np.ndarray) -> np.ndarray:
    rate = adam.learning_rate if adam else _NETWORK_RATE
    if not callable(rate):
        return cycle.factors(steps) * (rate / _NETWORK_RATE)
    rates = [non_negative(f"learning_rate({step})", float(rate(step))) for step in steps.tolist()]
    return np.array(rates) / _NETWORK_RATE


def _rate(parameter: Parameter, least_offset: float) -> Variable | float:
    role = parameter.declaration.role
    if role in ("weight", "bias", "output_bias"):
        # Adam moves all of a unit's weights at once, so very wide layers need smaller steps.
        return _NETWORK_RATE * min(1, 1024 / parameter.fan_in)
    rate = float(np.clip(0.3 / parameter.fan_in, _NETWORK_RATE, _FREE_RATE))
    if role == "spread":
        return rate
    # Steps in proportion to the value let a mean of 1000 be reached from 0.
    value, start = parameter.variable, parameter.declaration.initializer
    if isinstance(start, Fixed) and (is_far := np.abs(start.value) >= least_offset).any():
        value = value - np.where(is_far, start.value, 0)
    return rate * pt.maximum(1, pt.abs(value) / 5)


def _along(
    units: np.ndarray, gradients: Mapping[Parameter, Variable], factor: Variable
) -> dict[Variable, Variable]:
    """Adam on several parameters at once, along the columns of `units`."""
    moved = pytensor.shared(np.zeros(len(units)), shape=(len(units),))
    slope = pt.concatenate([x.ravel() for x in gradients.values()]) @ units
    updates = pm.adam([slope], [moved], learning_rate=factor * _FREE_RATE, beta2=0.99)
    step, start = units @ (updates[moved] - moved), 0
    for p in gradients:
        part = step[start : (start := start + math.prod(p.shape))]
        updates[p.variable] = p.variable + part.reshape(p.shape)
    return updates


def default_updates(
    gradients: Mapping[Parameter, Variable], program: Program, factor: Variable, decay: float
) -> dict[Variable, Variable]:
    updates, offset = dict[Variable, Variable](), least_offset(program.structure, program.scaling)
    if program.form.steps is not None:
        chosen = [
            *(x.mean for x in program.gaussians.values()),
            *program.structure.plain_parameters,
        ]
        updates |= _along(program.form.steps, {p: gradients[p] for p in chosen}, factor)
    for parameter, gradient in gradients.items():
        if parameter.variable not in updates:
            rate = factor * _rate(parameter, offset)
            updates |= pm.adam([gradient], [parameter.variable], learning_rate=rate, beta2=0.99)
            if decay and parameter.declaration.role == "weight":
                updates[parameter.variable] -= rate * decay * parameter.variable
    return updates
