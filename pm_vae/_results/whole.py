"""ArviZ's container for draws of a whole model."""

import numpy as np
import pymc as pm
import xarray as xr

from pm_vae._base import compat
from pm_vae._base.limits import require_memory
from pm_vae._marginal.run import Run
from pm_vae._model.views import without_initial_values
from pm_vae._results.pointwise import without_holes
from pm_vae._whole.groups import Sampled


def _cut(group: xr.Dataset, run: Run) -> xr.Dataset:
    if "draw" not in group.dims:
        return group
    length = group.sizes["draw"]
    if length > run.draws:
        group = group.isel(draw=np.arange(run.draws) * length // run.draws)
    return group.isel(chain=slice(run.chains)).assign_coords(draw=np.arange(group.sizes["draw"]))


def as_asked(sampled: Sampled, run: Run) -> Sampled:
    """With as many chains and draws as the call has asked for, evenly spaced."""
    return sampled._replace(groups={name: _cut(x, run) for name, x in sampled.groups.items()})


def log_likelihood(model: pm.Model, sampled: Sampled) -> xr.Dataset:
    """The log density of each observation, given all the free variables."""
    posterior, observed = sampled.groups["posterior"], sampled.groups["observed_data"]
    leading = (posterior.sizes["chain"], posterior.sizes["draw"])
    shapes = {str(name): (*leading, *x.shape) for name, x in observed.items()}
    require_memory(shapes, "Ask for fewer draws.", "The log-likelihood", 2)
    idata = compat.inference_data({"posterior": posterior})
    found = pm.compute_log_likelihood(idata, model=without_initial_values(model), progressbar=False)
    terms = compat.groups_of(found)["log_likelihood"]
    for name, term in terms.items():
        cells = observed[name]
        terms[name] = term.where(cells.notnull().all(cells.dims[term.ndim - 2 :]).to_numpy())
    return without_holes(terms)
