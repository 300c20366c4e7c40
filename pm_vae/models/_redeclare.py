"""A builder's model as an earlier fit had it, where this fit goes on from that one.

A builder takes units, categories and the order of columns from its data.
Weights mean the same only where those are the same.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pm_vae._base.types import DataLike
from pm_vae._data.categories import levels_of, merged
from pm_vae._data.naming import by_input
from pm_vae._model.recipe import built
from pm_vae._variational.fit import Fit
from pm_vae.models._rebuild import as_json, rebuild

_FROM_DATA = ("centre", "unit", "covariate_scales", "x_levels")
_GROWING = ("batch", "covariates", "labels")


def _column(old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> Mapping[str, Any]:
    """A table's column stays as it was, unless its user or a new category rules that out."""
    if old is None or (new["is_chosen"] and new["kind"] != old["kind"]):
        return new
    return new if old["levels"] and not set(new["levels"] or ()) <= set(old["levels"]) else old


def _inherited(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(new) | {key: old[key] for key in _FROM_DATA if old.get(key) and new.get(key)}
    if "columns" in new:
        before = {column["label"]: column for column in old["columns"]}
        # In the old order, which is that of the decoder's outputs.
        columns = sorted(new["columns"], key=lambda x: [*before, x["label"]].index(x["label"]))
        found["columns"] = [_column(before.get(x["label"]), x) for x in columns]
        found["frame_levels"] = {str(x["label"]): x["levels"] for x in found["columns"]}
    was, now = old.get("likelihood"), new.get("likelihood")
    if isinstance(was, dict) and isinstance(now, dict) and "unit" in was and "unit" in now:
        found["likelihood"] = _inherited(was, now)
    return found


def as_in_earlier_fit(
    model: pm.Model, data: DataLike | None, old: Fit
) -> tuple[pm.Model, DataLike | None]:
    """The model to fit, and its data."""
    made, was = built(model), old.origin.recipe
    recipe = made.recipe if made else was if model is old.model else None
    if made and made.data is None and data is None:
        raise ValueError("The model of the fit in start does not hold its rows. Pass data=.")
    if not (recipe and was and recipe["builder"] == was["builder"]):
        return model, data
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
    if changed == recipe and all(
        np.array_equal(coords.get(dim, ()), old.structure.coords.get(dim, ())) for dim in dims
    ):
        return model, data
    return rebuild(changed, old.structure.coords), made.data if made and data is None else data
