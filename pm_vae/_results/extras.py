"""What ``idata_kwargs`` of ``pm.sample`` adds to a container."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import xarray as xr

from pm_vae._base import compat
from pm_vae._base.types import Labels
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import substitute
from pm_vae._model.views import without_initial_values
from pm_vae._whole.groups import dataset


def unconstrained_draws(model: pm.Model, posterior: xr.Dataset) -> dict[str, np.ndarray]:
    """The draws of PyMC's transformed value variables, each by (chain, draw, ...)."""
    stand_ins = {rv: rv.type() for rv in model.free_RVs}
    graphs = {
        model.rvs_to_values[rv].name: transform.forward(stand_ins[rv], *rv.owner.inputs)
        for rv in model.free_RVs
        if (transform := model.rvs_to_transforms[rv]) is not None
    }
    outputs = substitute(list(graphs.values()), dict(stand_ins))
    draws = {x: posterior[rv.name].to_numpy() for rv, x in stand_ins.items()}
    leading = (posterior.sizes["chain"], posterior.sizes["draw"])
    found = [
        Interpreter({x: values[i] for x, values in draws.items()})(outputs)
        for i in np.ndindex(leading)
    ]
    return {
        name: np.reshape(x, (*leading, *np.shape(x[0]))) for name, x in zip(graphs, zip(*found))
    }


@dataclass(frozen=True)
class Extras:
    """The keys of ``idata_kwargs``. Warm-up is saved only with ``discard_tuned_samples=False``."""

    log_likelihood: bool | Sequence[str] = False
    log_prior: bool | Sequence[str] = False
    include_transformed: bool = False
    coords: Mapping[str, Labels] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    save_warmup: bool | None = None

    def needed_for(self, model: pm.Model, names: Sequence[str] | None) -> Sequence[str] | None:
        if names is None or not (self.log_prior or self.include_transformed):
            return names
        return list(dict.fromkeys([*names, *(rv.name for rv in model.free_RVs)]))

    def _relabelled(self, group: xr.Dataset) -> xr.Dataset:
        if not (self.dims or self.coords):
            return group
        variables = {}
        for name, array in group.items():
            own = [dim for dim in array.dims if dim not in ("chain", "draw")]
            variables[name] = array.rename(dict(zip(own, self.dims.get(str(name), ()))))
        found = xr.Dataset(variables, attrs=group.attrs)
        return found.assign_coords({k: list(x) for k, x in self.coords.items() if k in found.dims})

    def applied(
        self, model: pm.Model, groups: Mapping[str, xr.Dataset], names: Sequence[str] | None
    ) -> dict[str, xr.Dataset]:
        """The groups with these extras, and with only the variables in `names`."""
        groups, posterior = dict(groups), groups["posterior"]
        if not isinstance(self.log_likelihood, bool):
            groups["log_likelihood"] = groups["log_likelihood"][list(self.log_likelihood)]
        if self.log_prior:
            chosen = None if self.log_prior is True else self.log_prior
            idata = compat.inference_data({"posterior": posterior})
            idata = pm.stats.compute_log_prior(
                idata, var_names=chosen, model=without_initial_values(model), progressbar=False
            )
            groups["log_prior"] = compat.groups_of(idata)["log_prior"]
        if names:
            groups["posterior"] = posterior[list(names)]
        if self.include_transformed:
            groups["posterior"] = groups["posterior"].assign(
                dataset(model, unconstrained_draws(model, posterior))
            )
        return {name: self._relabelled(group) for name, group in groups.items()}
