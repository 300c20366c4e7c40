"""Which part of a user's `data=` belongs to which input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.validate import quoted
from pm_vae._data import annotated
from pm_vae._data.layout import require_layout
from pm_vae._data.misread import examine_numbers
from pm_vae._data.native import as_pandas
from pm_vae._model.structure import Input, Structure


def columns_of(item: Input, frame: pd.DataFrame, structure: Structure) -> Any:
    """The label of an input's column, or the list of those that its coords name. None if absent."""
    labels = {str(label): label for label in frame.columns}
    if not item.shape:
        return next((labels[key] for key in (item.source, *item.keys) if key in labels), None)
    wanted = structure.coords.get(item.dims[0]) if len(item.dims) == 1 else None
    if wanted is None or not labels.keys() >= set(map(str, wanted)):
        return None
    return [labels[str(label)] for label in wanted]


def _from_frame(
    frame: pd.DataFrame, structure: Structure, needed: Sequence[Input], cells: Any = None
) -> dict[Input, Any]:
    """With `cells`, the frame is their obs, and their matrix is for the input that it lacks."""
    found = {}
    for item in (item for item in structure.inputs if item.keys):
        if (labels := columns_of(item, frame, structure)) is not None:
            found[item] = frame[labels]
        elif cells is not None and item.shape and structure.observers(item):
            found[item] = annotated.matrix(item.name, cells, item.source)
        elif item in needed:
            wanted = structure.coords.get(item.dims[0], ()) if len(item.dims) == 1 else ()
            names = [str(x) for x in wanted if str(x) not in map(str, frame.columns)]
            fix = (
                f"Add {quoted(names)}"
                if names
                else f"Name one {quoted([item.source or item.name])}"
            )
            raise ValueError(
                f"The {'frame' if cells is None else 'obs'} has no column for {item.name!r}. "
                f"{fix}, or pass a dict. A matrix takes the columns that the coords of its second "
                "dim name."
            )
    return found


def _from_mapping(data: Mapping[Any, Any], structure: Structure) -> dict[Input, Any]:
    keys = {key: item for item in structure.inputs for key in item.keys}
    found: dict[Input, Any] = {}
    for key, values in data.items():
        name = getattr(key, "name", key)
        if name not in keys:
            if isinstance(data, xr.Dataset):
                continue
            raise ValueError(
                f"{name!r} is not a per-row input of the model. Use {quoted(keys)}; data that is "
                "not per row is fixed when the fit starts."
            )
        if found.setdefault(keys[name], values) is not values:
            raise ValueError(
                f"{quoted(keys[name].keys)} name the same data. Pass only one of them."
            )
    return found


def by_input(data: Any, structure: Structure, needed: Sequence[Input]) -> dict[Input, Any]:
    """Labels that may be missing may also be left out."""
    required = [x for x in needed if x not in structure.twins] or list(needed)
    named, frame = [item for item in required if item.keys], as_pandas(data)
    if isinstance(frame, pd.DataFrame):
        require_layout(frame)
    if annotated.is_anndata(data):
        found = _from_frame(annotated.obs(data), structure, required, data)
    elif isinstance(data, Mapping):
        found = _from_mapping(data, structure)
    elif isinstance(frame, pd.DataFrame) and (
        structure.observations
        or len(named) != 1
        or (
            (len(needed) > 1 or not named[0].shape)
            and columns_of(named[0], frame, structure) is not None
        )
    ):
        found = _from_frame(frame, structure, required)
    elif len(named) == 1:
        found = {named[0]: data}
    else:
        raise ValueError(
            f"The model has the per-row inputs {quoted([item.name for item in named])}, so "
            "one array is ambiguous. Pass a dict with an array for each."
        )
    for item in (item for item in found if not item.is_index):
        examine_numbers(item.name, as_pandas(found[item]), item.categories, as_pandas(item.values))
    given = next((item for item in found if not item.within), None)
    for item in (x for x in needed if x in structure.twins and x not in found):
        if given is not None and (shape := np.shape(found[given])):
            absent = np.full((shape[given.axis], *item.shape), np.nan)
            found[item] = np.moveaxis(absent, 0, item.axis)
    return found
