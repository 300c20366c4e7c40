"""Options as JSON. An option that holds a Python function is marked, and must be given again."""

import functools
from dataclasses import asdict, fields, replace
from typing import Any

import pymc as pm

from pm_vae import guides
from pm_vae._training.objectives import ELBO, IWAE, Objective, Warmup
from pm_vae._training.settings import Settings

FUNCTION = "a Python function"

_OPTIMIZERS = {
    name: getattr(pm, name)
    for name in (
        *("adadelta", "adagrad", "adagrad_window", "adam", "adamax"),
        *("momentum", "nesterov_momentum", "rmsprop", "sgd"),
    )
}


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _describe_optimizer(optimizer: Any) -> Any:
    if optimizer is None:
        return None
    function, keywords = getattr(optimizer, "func", optimizer), getattr(optimizer, "keywords", {})
    name = getattr(function, "__name__", "")
    is_plain = all(isinstance(value, int | float) for value in keywords.values())
    return (
        {"name": name, **keywords} if _OPTIMIZERS.get(name) is function and is_plain else FUNCTION
    )


def _describe_objective(objective: Objective) -> dict[str, Any]:
    described = {"name": type(objective).__name__, **_fields(objective)}
    if callable(beta := described.get("beta")):
        described["beta"] = asdict(beta) if isinstance(beta, Warmup) else FUNCTION
    return described


def describe_settings(settings: Settings) -> dict[str, Any]:
    return _fields(settings) | {
        "objective": _describe_objective(settings.objective),
        "optimizer": _describe_optimizer(settings.optimizer),
    }


def restore_settings(
    described: dict[str, Any], objective: Objective | None, optimizer: Any
) -> tuple[Settings, tuple[str, ...]]:
    """The settings, and the names of the options that are still lacking."""
    settings, lacking = Settings(**described), []
    if objective is None:
        options = dict(described["objective"])
        if options.get("beta") == FUNCTION:
            options["beta"] = _unknown_schedule
            lacking.append("objective")
        elif isinstance(options.get("beta"), dict):
            options["beta"] = Warmup(**options["beta"])
        objective = {"ELBO": ELBO, "IWAE": IWAE}[options.pop("name")](**options)
    if optimizer is None and described["optimizer"] == FUNCTION:
        optimizer = _unknown_schedule
        lacking.append("obj_optimizer")
    elif optimizer is None and described["optimizer"] is not None:
        options = dict(described["optimizer"])
        optimizer = functools.partial(_OPTIMIZERS[options.pop("name")], **options)
    return replace(settings, objective=objective, optimizer=optimizer), tuple(lacking)


def _unknown_schedule(*args: Any) -> Any:
    """Stands for a function that a file could not hold, so that saving again marks it too."""
    raise AssertionError("A run that lacks options does not train.")


def describe_guide(guide: guides.Guide) -> Any:
    if guide.network is not None:
        return FUNCTION
    return {"name": type(guide).__name__, **_fields(guide)}


def restore_guide(described: dict[str, Any]) -> guides.Guide:
    options = dict(described)
    families = {name: getattr(guides, name) for name in guides.__all__}
    return families[options.pop("name")](**options)
