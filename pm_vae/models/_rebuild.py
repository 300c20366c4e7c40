"""Building a model from its recipe: a declaring function, plain options, and the shapes of rows.

A recipe is saved with a fit. So a declaring function, its name and its options belong to the file
format, and whatever it needs to know of the data comes to it as an option.
"""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from pm_vae._base import limits
from pm_vae._base.types import DataLike, TableLike
from pm_vae._data.arrow import examples
from pm_vae._data.misread import examine_numbers
from pm_vae._data.native import shape_of
from pm_vae._model.recipe import remember

Declare = Callable[..., None]

_DECLARERS: dict[str, Declare] = {}
# The options that decide how much memory a model takes, which a damaged file may overstate.
_SIZES = ("latent", "hidden", "channels", "n_clusters", "n_factors", "n_topics")


def declarer(function: Declare) -> Declare:
    _DECLARERS[function.__name__.strip("_")] = function
    return function


def _declare(
    recipe: dict[str, Any], inputs: Mapping[str, object], data: DataLike | None
) -> pm.Model:
    for name in _SIZES:
        sizes = np.ravel(recipe["options"].get(name, 1)).tolist()
        limits.depth(f"The length of {name}", len(sizes) or 1)
        for size in sizes:
            limits.size(name, size)
    with pm.Model(model=None) as model:
        _DECLARERS[recipe["builder"]](**inputs, **recipe["options"])
    remember(model, recipe, data)
    return model


def build(function: Declare, inputs: Mapping[str, TableLike | None], **options: object) -> pm.Model:
    given = {name: values for name, values in inputs.items() if values is not None}
    shapes = {name: shape_of(values) for name, values in given.items()}
    lengths = {name: shape[0] for name, shape in shapes.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The inputs differ in their number of rows: {lengths}. Make them equal.")
    examine_numbers("x", examples(given.get("x")))
    recipe = {
        "builder": function.__name__.strip("_"),
        "shapes": {name: shape[1:] for name, shape in shapes.items()},
        "options": options,
    }
    return _declare(as_json(recipe), given, given.get("frame", given))


def as_json(recipe: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(recipe, default=lambda x: x.tolist()))


def rebuild(
    recipe: dict[str, Any], coords: Mapping[str, np.ndarray], n_weights: float = math.inf
) -> pm.Model:
    """The model on two rows of NaN, so that nothing can mistake them for its data."""
    options = recipe["options"]
    inputs: dict[str, ArrayLike] = {}
    for name in ("hidden", "channels"):
        sizes = options.get(name, [])
        if sum(a * b for a, b in itertools.pairwise(sizes)) > n_weights:
            raise ValueError(f"its {name} would need more weights than the {n_weights:,} it holds")
    for name, shape in recipe["shapes"].items():
        limits.require_room_for(name, (2, *shape))
        levels = options.get(f"{name}_levels")
        if isinstance(levels, dict):
            inputs[name] = pd.DataFrame({key: (x or [np.nan])[:1] * 2 for key, x in levels.items()})
        elif levels and not shape:
            inputs[name] = pd.Series(levels[:1] * 2)
        else:
            inputs[name] = np.full((2, *shape), np.nan)
    if "x" in inputs:
        labels = {dim: coords[dim] for dim in options["dims"][1:] if dim in coords}
        if options.get("x_levels"):
            inputs["x"] = pd.DataFrame(inputs["x"], columns=labels.get(options["dims"][1]))
        else:
            inputs["x"] = xr.DataArray(inputs["x"], labels, options["dims"])
    if np.ndim(inputs.get("covariates", ())) == 2 and "covariate" in coords:
        inputs["covariates"] = pd.DataFrame(
            np.asarray(inputs["covariates"]), columns=coords["covariate"]
        )
    return _declare(recipe, inputs, None)
