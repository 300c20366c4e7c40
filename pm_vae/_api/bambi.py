"""Bambi's models. It centres their predictors, and moves the intercept back after sampling."""

import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pymc as pm

from pm_vae._base import compat, private
from pm_vae._base.containers import InferenceData
from pm_vae._base.validate import warn


class BambiModel(Protocol):
    """A ``bambi.Model``."""

    def build(self) -> None: ...


@dataclass(frozen=True)
class Backend:
    """Bambi's own object behind a PyMC model, and whether the user has passed the Bambi model."""

    own: private.BambiBackend
    is_given: bool

    @property
    def default_names(self) -> list[str]:
        """As Bambi's own fit does, it leaves out what has a value for each observation."""
        model, params = self.own.model, self.own.spec.family.likelihood.params
        derived = [x for x in model.deterministics if not (self.is_given and x.name in params)]
        return [x.name for x in (*model.free_RVs, *derived)]

    def needed_for(self, names: Sequence[str] | None) -> list[str]:
        """The intercept is moved by all the coefficients."""
        if names is None:
            return self.default_names
        model = self.own.model
        small = [
            x.name
            for x in model.deterministics
            if "__obs__" not in model.named_vars_to_dims.get(x.name, ())
        ]
        return list(dict.fromkeys([*names, *(rv.name for rv in model.free_RVs), *small]))

    def finished(self, idata: InferenceData, names: Sequence[str] | None) -> InferenceData:
        """The result as Bambi's own fit would give it."""
        omits_offsets = self.is_given and names is None
        groups = compat.groups_of(private.bambi_results(self.own, idata, omits_offsets))
        if names is not None:
            groups["posterior"] = groups["posterior"][
                [x for x in names if x in groups["posterior"]]
            ]
        return compat.inference_data(groups)


def backend_of(model: pm.Model | BambiModel | None) -> Backend | None:
    bambi = sys.modules.get("bambi")
    if bambi is None:
        return None
    if isinstance(model, bambi.Model):
        if not model.built:
            model.build()
        return Backend(model.backend, is_given=True)
    if not isinstance(model, pm.Model) or "__obs__" not in model.coords:
        return None
    # A PyMC model has no link to the Bambi model that has built it.
    for candidate in gc.get_objects():
        if type(candidate) is bambi.PyMCModel and candidate.model is model:
            return Backend(candidate, is_given=False)
    if "Intercept" in model.named_vars:
        warn(
            "The Bambi model that built this one is gone, so 'Intercept' may be that of centred "
            "predictors. Pass the Bambi model itself to pv.sample."
        )
    return None
