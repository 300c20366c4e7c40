"""A builder's model as an earlier fit had it, where this fit goes on from that one.

A builder takes units, categories and the order of columns from its data.
Weights mean the same only where those are the same.
"""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pymc as pm

from pm_vae._base.types import DataLike
from pm_vae._data.binding import n_steps_in
from pm_vae._data.categories import levels_of, merged
from pm_vae._data.naming import by_input
from pm_vae._model.recipe import built
from pm_vae._model.timing import FEWEST_STEPS
from pm_vae._problem.lengths import time_dims
from pm_vae._variational.fit import Fit
from pm_vae.models._rebuild import as_json, rebuild
from pm_vae.models._table import inherit

_FROM_DATA = ("centre", "unit", "covariate_scales", "x_levels")
_GROWING = ("batch", "covariates", "labels")


def _inherited(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    if "columns" in new:
        return inherit.inherited(old, new)
    found = dict(new) | {key: old[key] for key in _FROM_DATA if old.get(key) and new.get(key)}
    was, now = old.get("likelihood"), new.get("likelihood")
    if isinstance(was, dict) and isinstance(now, dict) and "unit" in was and "unit" in now:
        found["likelihood"] = _inherited(was, now)
    return found


def _of_series(recipe: Mapping[str, Any], data: DataLike | None, old: Fit) -> pm.Model | None:
    """The model in the earlier fit's units, for series of the length that the new ones have."""
    was, structure = cast(dict[str, Any], old.origin.recipe), old.structure
    shapes = recipe["shapes"]
    if {key: x[1:] for key, x in shapes.items()} != {
        key: x[1:] for key, x in was["shapes"].items()
    }:
        return None
    n_steps = shapes["x"][0] if data is None else n_steps_in(structure, data, structure.fit_inputs)
    shapes = {key: [max(n_steps, FEWEST_STEPS), *shape[1:]] for key, shape in shapes.items()}
    options = _inherited(was["options"], recipe["options"])
    coords = {dim: x for dim, x in structure.coords.items() if dim not in time_dims(structure)}
    return rebuild(as_json({**recipe, "shapes": shapes, "options": options}), coords)


def as_in_earlier_fit(
    model: pm.Model, data: DataLike | None, old: Fit
) -> tuple[pm.Model, DataLike | None]:
    """The model to fit, and its data."""
    made, was = built(model), old.origin.recipe
    recipe = declared = made.recipe if made else was if model is old.model else None
    if made and made.data is None and data is None:
        raise ValueError("The model of the fit in start does not hold its rows. Pass data=.")
    if not (recipe and was):
        return model, data
    rows = made.data if made and data is None else data
    if was["builder"] == "tabular_vae":
        # The weights of a table from a file of format 2 suit only its own model.
        is_table = recipe["builder"] == "table_vae"
        return (rebuild(was, old.structure.coords), rows) if is_table else (model, data)
    if recipe["builder"] != was["builder"]:
        return model, data
    if recipe["builder"] == "table_vae" and data is not None:
        recipe = {**recipe, "options": inherit.with_rows(recipe["options"], data)}
    if recipe["builder"] == "sequence_vae":
        return _of_series(recipe, data, old) or model, rows
    if any(recipe["shapes"].get(key) != was["shapes"].get(key) for key in ("x", "covariates")):
        return model, data
    options, given = _inherited(was["options"], recipe["options"]), {}
    if data is not None and model is old.model:
        found = by_input(data, old.structure, old.structure.fit_inputs)
        given = {item.name: values for item, values in found.items()}
    for name in _GROWING:
        key = f"{name}_levels"
        if options.get(key) and was["options"].get(key):
            options[key] = merged(was["options"][key], options[key])
            if name in given:
                options[key] = merged(options[key], levels_of(given[name], options[key]))
    changed = as_json({**recipe, "options": options})
    coords = {dim: x for dim, x in model.coords.items() if x is not None}
    dims = [dim for item in old.structure.inputs for dim in item.dims]
    if changed == declared and all(
        np.array_equal(coords.get(dim, ()), old.structure.coords.get(dim, ())) for dim in dims
    ):
        return model, data
    return rebuild(changed, old.structure.coords), rows


def _is_former_default(was: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the call that makes one recipe made the other when its file had format 2."""
    old, new = was["options"], now["options"]
    if (was["builder"], now["builder"]) == ("tabular_vae", "table_vae"):
        has_other_latent = new["is_latent_chosen"] and new["latent"] != old["latent"]
        return old["hidden"] == new["hidden"] and not has_other_latent
    is_direct = new.get("is_direct") and "is_direct" not in old
    is_solved = new.get("q", "encoder") != "encoder" and "q" not in old
    has_axes = new.get("has_axes") and "has_axes" not in old and old.get("hidden") == new["hidden"]
    shared = old.keys() & new.keys() - {"hidden"}
    is_alike = was["builder"] == now["builder"] and all(old[key] == new[key] for key in shared)
    return is_alike and bool(is_direct or is_solved or has_axes)


def as_saved(
    model: pm.Model,
    data: DataLike | None,
    recipe: dict[str, Any] | None,
    coords: Mapping[str, np.ndarray],
) -> tuple[pm.Model, DataLike | None]:
    """A file's own model, and the data, where the same call to its builder now makes another."""
    made = built(model)
    if not (made and recipe and _is_former_default(recipe, made.recipe)):
        return model, data
    return rebuild(recipe, coords), made.data if data is None else data
