"""The inverse autoregressive flow of Kingma and others (2016)."""

from typing import final

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_room_for
from pm_vae._model.parameters import Fixed, Initializer, declare
from pm_vae._q.families import Family, Normal, Params
from pm_vae._q.gamma import Noise


def _uniform(shape: tuple[int, int]) -> Initializer:
    return lambda rng: rng.uniform(-1, 1, shape) / np.sqrt(shape[0])


@final
class Flow(Family):
    """Standard normal noise through masked affine steps, then shifted and scaled.

    Its parameters are a location, a scale and a context vector, which every step reads. It starts
    as the identity, and has a cheap density only at its own draws.
    """

    constraints = ("location", "positive", "real")

    def __init__(self, name: str, size: int, n_steps: int, hidden: int) -> None:
        require_room_for(name, (n_steps, hidden, 3 * size))
        self.size = size
        # A hidden unit of degree d sees the first d dimensions, and feeds the later ones.
        degrees = np.arange(hidden) % size if hidden >= size else np.arange(hidden) * size // hidden
        self.steps = []
        for i in range(n_steps):
            rank = np.arange(size)[:: -1 if i % 2 else 1]
            first = declare(f"{name}.{i}.in", _uniform((size, hidden)), "weight")
            bias = declare(f"{name}.{i}.bias", Fixed(np.zeros(hidden)), "bias")
            last = declare(f"{name}.{i}.out", Fixed(np.zeros((hidden, 2 * size))), "weight")
            sees = rank[:, None] < degrees
            self.steps.append([first * sees, bias, last * np.tile(~sees.T, 2)])

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, Variable]:
        loc, scale, context = params
        x, log_density = Normal().draw([pt.constant(0.0), pt.constant(1.0)], noise)
        for first, bias, last in self.steps:
            out = pt.tanh(x @ first + bias + context) @ last
            log_scale = 2 * pt.tanh(out[:, self.size :] / 2)
            x = x * pt.exp(log_scale) + out[:, : self.size]
            log_density = log_density - log_scale
        return loc + scale * x, log_density - pt.log(scale)
