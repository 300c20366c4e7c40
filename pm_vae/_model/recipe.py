"""How a builder made a model, so that a saved fit can make it again without the data."""

import weakref
from typing import Any, NamedTuple

import pymc as pm

from pm_vae._base.types import DataLike


class Built(NamedTuple):
    recipe: dict[str, Any]
    # What the builder was given, as `data=` would take it. None for a model on stand-in rows.
    data: DataLike | None
    names: list[str]


_BUILT: weakref.WeakKeyDictionary[pm.Model, Built] = weakref.WeakKeyDictionary()


def remember(model: pm.Model, recipe: dict[str, Any], data: DataLike | None) -> None:
    _BUILT[model] = Built(recipe, data, list(model.named_vars))


def built(model: pm.Model) -> Built | None:
    """How a builder made a model. It is None if the user wrote the model, or has added to it."""
    found = _BUILT.get(model) if isinstance(model, pm.Model) else None
    return found if found and found.names == list(model.named_vars) else None


def recipe_of(model: pm.Model) -> dict[str, Any] | None:
    found = built(model)
    return found.recipe if found else None
