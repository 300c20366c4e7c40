"""Settings and guides to and from the file. Whatever held code must be passed again."""

import functools
import inspect
from collections.abc import Mapping
from typing import NoReturn

import pymc as pm

from pm_vae import guides
from pm_vae._base.described import CODE, Described, absent, plain
from pm_vae._q.terms import Terms
from pm_vae._saving.archive import Document
from pm_vae._variational.objective import Objective, Sampling
from pm_vae._variational.objectives import ELBO, IWAE, Warmup
from pm_vae._variational.optimizer import SOAP, Adam, Own
from pm_vae._variational.settings import Optimizer, Settings

_OBJECTIVES = {"ELBO": ELBO, "IWAE": IWAE}
_GUIDES = {
    name: getattr(guides, name)
    for name in ("Diagonal", "FullRank", "LowRank", "IAF", "Discrete", "Recurrent")
}
_OWN = {"Adam": Adam, "SOAP": SOAP}
_OPTIMIZERS = {
    name: getattr(pm, name)
    for name in (
        *("adadelta", "adagrad", "adagrad_window", "adam", "adamax"),
        *("momentum", "nesterov_momentum", "rmsprop", "sgd"),
    )
}
_PLAIN_SETTINGS = (
    *("batch_size", "seed", "backend", "dtype", "global_guide"),
    *("total_grad_norm_constraint", "patience", "validation_fraction"),
    *("freeze", "classifier_weight"),
)


class _Absent(Objective):
    """A user's objective that was not passed again. It still says how the fit took its KL."""

    def __init__(self, described: Document) -> None:
        self.described, self.code = described, absent
        self._sampling = Sampling(**described["options"]["sampling"])

    def bound(self, terms: Terms) -> NoReturn:
        absent()

    def sampling(self) -> Sampling:
        return self._sampling


def _describe(option: Described, built_in: Mapping[str, type]) -> Document:
    name = type(option).__name__
    is_ours = built_in.get(name) is type(option)
    return {"name": name, "built_in": is_ours, "options": plain(option.describe())}


def _describe_objective(objective: Objective) -> Document:
    if isinstance(objective, _Absent):
        return objective.described
    described = _describe(objective, _OBJECTIVES)
    if not described["built_in"]:
        sampling = objective.sampling()
        described["options"]["sampling"] = {"kl": sampling.kl, "global_kl": sampling.global_kl}
    return described


def describe_optimizer(optimizer: Optimizer | Own) -> Document:
    if isinstance(optimizer, Own):
        return _describe(optimizer, _OWN)
    function, keywords = getattr(optimizer, "func", optimizer), getattr(optimizer, "keywords", {})
    name = getattr(function, "__name__", "")
    if _OPTIMIZERS.get(name) is function and all(
        isinstance(value, int | float) for value in keywords.values()
    ):
        return {"name": name, "built_in": True, "options": plain(keywords)}
    return {"name": "", "built_in": False, "options": {}}


def describe_settings(settings: Settings) -> Document:
    return {name: getattr(settings, name) for name in _PLAIN_SETTINGS} | {
        "objective": _describe_objective(settings.objective),
        "optimizer": describe_optimizer(settings.optimizer),
    }


def describe_guide(guide: guides.Guide | None) -> Document | None:
    return None if guide is None else _describe(guide, _GUIDES)


def _with_absent(described: Document) -> Document:
    return {key: absent if x == CODE else x for key, x in described["options"].items()}


def _restore_objective(described: Document) -> Objective:
    if not described["built_in"]:
        return type(described["name"], (_Absent,), {})(described)
    options = _with_absent(described)
    if isinstance(options.get("beta"), dict):
        options["beta"] = Warmup(**options["beta"])
    return _OBJECTIVES[described["name"]](**options)


def _restore_optimizer(described: Document) -> Optimizer | Own:
    if not described["built_in"]:
        return absent
    if described["name"] in _OWN:
        return _OWN[described["name"]](**_with_absent(described))
    function, options = _OPTIMIZERS[described["name"]], described["options"]
    inspect.signature(function).bind(**options)
    if not all(isinstance(value, int | float) for value in options.values()):
        raise ValueError(f"its optimizer has the options {options}")
    return functools.partial(function, **options)


def restore_settings(described: Document) -> Settings:
    return Settings(
        objective=_restore_objective(described["objective"]),
        optimizer=_restore_optimizer(described["optimizer"]),
        **{name: described[name] for name in _PLAIN_SETTINGS},
    )


def restore_guide(described: Document | None) -> guides.Guide | None:
    """None for a q that held code."""
    if described is None or not described["built_in"] or described["options"]["network"] == CODE:
        return None
    return _GUIDES[described["name"]](**described["options"])
