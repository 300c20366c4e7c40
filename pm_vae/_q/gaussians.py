"""ADVI's Gaussian q for the global variables."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.sample import Scale
from pm_vae._limits import require_room_for
from pm_vae._model.parameters import Fixed, Parameter, Parameters, declare
from pm_vae._model.structure import Site, Structure
from pm_vae._q import families
from pm_vae._q.encoder import lower_triangle, side_by_side
from pm_vae._q.q import Q


class Gaussian(NamedTuple):
    q: Q
    mean: Parameter
    log_scale: Parameter
    # In a full-rank q, of the mean on the deviations of the variables before it.
    slopes: Parameter | None
    # A draw's distance from the mean, in units of the scale, of shape (1, size).
    deviation: Variable


def _zeros(name: str, shape: tuple[int, ...]) -> Variable:
    require_room_for(name, shape)
    return declare(name, Fixed(np.zeros(shape)), "spread")


def gaussians(
    structure: Structure, parameters: Parameters, scaling: Mapping[str, Scale], full_rank: bool
) -> dict[Site, Gaussian]:
    """One for each global variable. In a full-rank q, each is given those before it."""
    found: dict[Site, Gaussian] = {}
    for site in structure.globals:
        name, start = f"{site.name}_q", scaling[site.name].centre
        shape, size = start.shape, start.size
        mu = declare(f"{name}.mu", Fixed(start))
        # Many weights with a wide q would drown the signal at the start.
        spread = np.full(shape, math.log(0.1 if size <= 1000 else 0.01))
        log_sigma = declare(f"{name}.log_sigma", Fixed(spread), "spread")
        loc, scale = mu[None], pt.exp(log_sigma)[None]
        slopes = None
        if full_rank:
            loc, scale = loc.reshape((1, size)), scale.reshape((1, size))
            below, mean = np.zeros((1, 1, 1)), loc
            if size > 1:
                packed = _zeros(f"{name}.correlation", (size * (size - 1) // 2,))
                below = lower_triangle(packed[None], size)
            if found:
                earlier = side_by_side([other.deviation for other in found.values()])
                slopes = _zeros(f"{name}.regression", (earlier.type.shape[1], size))
                mean = loc + scale * (earlier @ slopes)
            params = parameters.adopt([mean, scale[:, :, None] * (np.eye(size) + below)])
            q = Q.on_unconstrained_scale(site, families.MvNormal(), params, (size,))
        else:
            params = parameters.adopt([loc, scale])
            q = Q.on_unconstrained_scale(site, families.Normal(), params, shape)
        (deviation,) = parameters.adopt([((q.base - loc) / scale).reshape((1, size))])
        own = parameters.found
        found[site] = Gaussian(q, own[mu], own[log_sigma], own.get(slopes), deviation)
    return found
