"""How a builder made a model, so that a saved fit can make it again without the data."""

import weakref
from typing import Any

import pymc as pm

_RECIPES: weakref.WeakKeyDictionary[pm.Model, tuple[dict[str, Any], list[str]]]
_RECIPES = weakref.WeakKeyDictionary()


def remember(model: pm.Model, recipe: dict[str, Any]) -> None:
    _RECIPES[model] = (recipe, list(model.named_vars))


def recipe_of(model: pm.Model) -> dict[str, Any] | None:
    """None for a hand-written model, and for a builder's to which the user has added."""
    recipe, names = _RECIPES.get(model, (None, None))
    return recipe if names == list(model.named_vars) else None
