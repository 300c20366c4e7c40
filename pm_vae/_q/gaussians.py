"""ADVI's Gaussian q for the global variables."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_room_for
from pm_vae._data.sample import Scale
from pm_vae._model.parameters import Fixed, Parameter, Parameters, declare
from pm_vae._model.structure import Site, Structure
from pm_vae._q import families
from pm_vae._q.encoder import lower_triangle, side_by_side
from pm_vae._q.q import Q


class Gaussian(NamedTuple):
    """All but the mean is in the units of the program's basis, if that has one."""

    q: Q
    mean: Parameter
    log_scale: Parameter
    # In a full-rank q: of the mean on the deviations of the variables before it, and the packed
    # entries below the diagonal of its own Cholesky factor.
    slopes: Parameter | None
    correlation: Parameter | None
    # A draw's distance from the mean, in units of the scale, of shape (1, size).
    deviation: Variable
    # Its place among all global values.
    place: slice

    @property
    def spreads(self) -> list[Parameter]:
        return [x for x in (self.log_scale, self.slopes, self.correlation) if x is not None]


def _zeros(name: str, shape: tuple[int, ...]) -> Variable:
    require_room_for(name, shape)
    return declare(name, Fixed(np.zeros(shape)), "spread")


def _first_sd(size: int) -> float:
    """Many weights with a wide q would drown the signal at the start."""
    return 0.1 if size <= 1000 else 0.01


def gaussians(
    structure: Structure,
    parameters: Parameters,
    starts: Mapping[str, Scale],
    full_rank: bool,
    basis: np.ndarray | None,
) -> dict[Site, Gaussian]:
    """Each global variable gets one. With correlations, each is given those before it."""
    found: dict[Site, Gaussian] = {}
    standardized: list[Variable] = []
    first = 0
    for site in structure.globals:
        name, start = f"{site.name}_q", starts[site.name].centre
        shape, size = start.shape, start.size
        own, mu = slice(first, first + size), declare(f"{name}.mu", Fixed(start))
        spread = math.log(_first_sd(size)) if basis is None else 0.0
        log_sigma = declare(f"{name}.log_sigma", Fixed(np.full(shape, spread)), "spread")
        loc, scale = mu[None], pt.exp(log_sigma)[None]
        slopes = packed = None
        family: families.Family
        if full_rank or basis is not None:
            loc, scale = loc.reshape((1, size)), scale.reshape((1, size))
            below, shift = np.zeros((1, 1, 1)), np.zeros((1, size))
            if full_rank and size > 1:
                packed = _zeros(f"{name}.correlation", (size * (size - 1) // 2,))
                below = lower_triangle(packed[None], size)
            if full_rank and found:
                earlier = side_by_side([other.deviation for other in found.values()])
                slopes = _zeros(f"{name}.regression", (earlier.type.shape[1], size))
                shift = scale * (earlier @ slopes)
            chol = scale[:, :, None] * (np.eye(size) + below)
            if basis is not None:
                if found:
                    loc += side_by_side(standardized) @ basis[own, :first].T
                chol = basis[own, own] @ chol if full_rank else basis[own, own] * scale[:, None]
                shift = shift @ basis[own, own].T
            family, params, drawn = families.MvNormal(), [loc + shift, chol], (size,)
            # The same q, in a form that has more closed-form KL terms.
            if size == 1:
                params = [x.reshape((1, *shape)) for x in params]
                family, drawn = families.Normal(), shape
        else:
            family, params, drawn = families.Normal(), [loc, scale], shape
        q = Q.on_unconstrained_scale(site, family, parameters.adopt(params), drawn)
        distance = (q.base.reshape(loc.shape) - loc).reshape((1, size))
        standardized.append(
            distance if basis is None else distance @ np.linalg.inv(basis[own, own]).T
        )
        (deviation,) = parameters.adopt([(standardized[-1] / scale.ravel()).reshape((1, size))])
        ours, first = parameters.found, own.stop
        spreads = (ours[log_sigma], ours.get(slopes), ours.get(packed))
        found[site] = Gaussian(q, ours[mu], *spreads, deviation, own)
    return found
