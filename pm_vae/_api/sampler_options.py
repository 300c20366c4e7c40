"""The arguments of ``pm.sample``, sorted by which rungs can honour them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pymc as pm
from pymc.initial_point import convert_str_to_rv_dict
from pymc.step_methods import STEP_METHODS
from rich.theme import Theme

from pm_vae._api.fit import fit
from pm_vae._base import hashed
from pm_vae._base.types import Seed
from pm_vae._base.validate import quoted, whole_number
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.views import starting_at

# Reweighting aims at half the draws, but at no fewer effective ones than its checks need.
_FEWEST_EFFECTIVE_DRAWS = 1000
# With any other value, these ask for the workings of PyMC's own samplers.
_OF_A_TRACE = {
    "step": None,
    "trace": None,
    "callback": None,
    "return_inferencedata": True,
    "discard_tuned_samples": True,
    "keep_warning_stat": False,
}


def _names_of_nuts() -> set[str]:
    """The options of NUTS, which ``pm.sample`` also takes by themselves."""
    classes = pm.NUTS.__mro__[:2]
    return {name for x in classes for name in inspect.signature(x.__init__).parameters} - {
        *("self", "vars", "kwargs", "pytensor_kwargs", "model", "dtype", "compile_kwargs", "rng")
    }


@dataclass(frozen=True)
class Sorted:
    """All the keyword arguments of a call, but for those that `sample` names."""

    of_fit: dict[str, Any]
    of_pymc: dict[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, object]) -> "Sorted":
        ours = set(inspect.signature(fit).parameters)
        if (
            options.get("backend", "jax") not in ("jax", "numba")
            and "backend" in inspect.signature(pm.sample).parameters
        ):
            ours.remove("backend")
        theirs = {*inspect.signature(pm.sample).parameters, *_names_of_nuts()} - {"kwargs"}
        theirs |= {step.name for step in STEP_METHODS}
        if unknown := [name for name in options if name not in ours | theirs]:
            raise TypeError(
                f"pv.sample has no option {quoted(unknown)}. It takes those of pm.sample and of "
                "pv.fit."
            )
        of_pymc = {name: x for name, x in options.items() if name not in ours and x is not None}
        return cls({name: x for name, x in options.items() if name in ours}, of_pymc)

    @property
    def of_a_trace(self) -> list[str]:
        """Those that only PyMC's own samplers can honour."""
        return [name for name, x in _OF_A_TRACE.items() if self.of_pymc.get(name, x) is not x]

    @property
    def container(self) -> dict[str, Any]:
        return dict(self.of_pymc.get("idata_kwargs", {}))

    def run(
        self, draws: int, chains: int | None, tune: int | None, cores: int | None, random_seed: Seed
    ) -> Run:
        given, chains = self.of_pymc, whole_number("chains", 2 if chains is None else chains)
        nuts = {**given.get("nuts_sampler_kwargs", {}), **given.get("nuts", {})}
        nuts |= {name: x for name, x in given.items() if name in _names_of_nuts()}
        if not 0 < nuts.get("target_accept", 0.5) < 1:
            raise ValueError(
                f"target_accept must lie between 0 and 1, not {nuts['target_accept']!r}."
            )
        blas_cores = given.get("blas_cores")
        return Run(
            draws,
            chains,
            max(_FEWEST_EFFECTIVE_DRAWS, chains * draws // 2),
            hashed.seed_from(random_seed),
            None if tune is None else whole_number("tune", tune, 0),
            None if cores is None else whole_number("cores", cores),
            blas_cores if isinstance(blas_cores, int) else 1,
            nuts,
        )

    def for_the_top_rung(self, progressbar: bool | str) -> dict[str, object]:
        """What a `Run`, the model's start and the container have not taken."""
        taken = {"nuts", "nuts_sampler_kwargs", "idata_kwargs", "compute_convergence_checks"}
        taken |= _names_of_nuts() | {
            "initvals" if isinstance(self.of_pymc.get("initvals"), Mapping) else ""
        }
        found = {name: x for name, x in self.of_pymc.items() if name not in taken}
        return found | {"progressbar": progressbar}

    def is_shown(self, progressbar: bool | str) -> bool:
        return bool(progressbar) and not self.of_pymc.get("quiet", False)

    def progress(self, progressbar: bool | str) -> Progress:
        theme = self.of_pymc.get("progressbar_theme")
        return Progress(self.is_shown(progressbar), theme if isinstance(theme, Theme) else None)

    def started(self, model: pm.Model) -> pm.Model:
        """A view of the model that starts at `initvals`, or at the first chain's."""
        initvals = self.of_pymc.get("initvals")
        first = initvals if isinstance(initvals, Mapping | None) else initvals[0]
        if not first:
            return model
        return starting_at(
            model, model.rvs_to_initial_values | convert_str_to_rv_dict(model, first)
        )
