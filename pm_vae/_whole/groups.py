"""The groups of ArviZ's container for draws of a whole model, labelled as by ``pm.sample``."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_memory
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.densities import deterministic
from pm_vae._model.refusals import blaming
from pm_vae._whole.holes import observations
from pm_vae._whole.joint import Joint


class Sampled(NamedTuple):
    """A whole model's draws. Their chains may be more, and longer, than the call has asked for."""

    groups: dict[str, xr.Dataset]
    calibration: Calibration


def constrainer(
    joint: Joint, variables: Sequence[Variable], names: Sequence[str], n_draws: int
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """A function from draws of `variables`, by (draw, value), to those of the named quantities."""
    from pm_vae._whole.compiled import outputs_of

    model, places = joint.model, joint.places(variables)
    plain = {str(x.name): x for x in variables if x.name in names}
    others = [name for name in names if name not in plain]
    with blaming("the model"):
        by_name = {x.name: x for x in model.unobserved_value_vars}
        graphs = [deterministic(by_name[name]) for name in others]
        shapes = {name: (n_draws, *np.shape(x)) for name, x in zip(others, joint.at_start(graphs))}
    require_memory(shapes, "Ask for fewer draws, or name the variables that you need in var_names.")
    compute = outputs_of(joint, variables, graphs)

    def constrain(draws: np.ndarray) -> dict[str, np.ndarray]:
        found = dict(zip(others, compute(draws))) if others else {}
        for name, x in plain.items():
            found[name] = draws[:, places[x]].reshape(-1, *joint.start[x].shape)
        return {name: found[name] for name in names}

    return constrain


def dataset(
    model: pm.Model, arrays: Mapping[str, np.ndarray], leading: Sequence[str] = ("chain", "draw")
) -> xr.Dataset:
    coords, dims = coords_and_dims_for_inferencedata(model)
    variables = {}
    for name, values in arrays.items():
        given = [*dims.get(name, ()), *[None] * np.ndim(values)]
        own = [given[i] or f"{name}_dim_{i}" for i in range(np.ndim(values) - len(leading))]
        variables[name] = ([*leading, *own], values)
    found = xr.Dataset(variables)
    labels = {dim: coords.get(dim, np.arange(length)) for dim, length in found.sizes.items()}
    return found.assign_coords(labels)


def labelled(
    model: pm.Model, draws: Mapping[str, np.ndarray], statistics: Mapping[str, np.ndarray]
) -> dict[str, xr.Dataset]:
    groups = {
        "posterior": dataset(model, draws),
        "sample_stats": dataset(model, statistics),
        "observed_data": dataset(model, observations(model), ()),
        "constant_data": dataset(model, find_constants(model), ()),
    }
    return {name: group for name, group in groups.items() if group.data_vars}
