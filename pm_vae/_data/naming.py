"""Which part of a user's `data=` belongs to which input."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pm_vae._base.types import Named, TableLike
from pm_vae._base.validate import quoted
from pm_vae._data import annotated
from pm_vae._data.arrow import ArrowFrame, examples, in_memory, opened
from pm_vae._data.layout import require_layout
from pm_vae._data.misread import examine_numbers
from pm_vae._data.native import as_pandas, shape_of
from pm_vae._data.panel import Long, is_listed, padded
from pm_vae._model.structure import Input, Structure


def columns_of(
    item: Input, frame: pd.DataFrame | ArrowFrame, structure: Structure
) -> Hashable | list[Hashable] | None:
    """The label of an input's column, or the list of those that its coords name. None if absent."""
    labels = {str(label): label for label in frame.columns}
    if not item.shape:
        return next((labels[key] for key in (item.source, *item.keys) if key in labels), None)
    wanted = structure.coords.get(item.dims[0]) if len(item.dims) == 1 else None
    if wanted is None or not labels.keys() >= set(map(str, wanted)):
        return None
    return [labels[str(label)] for label in wanted]


def _from_frame(
    frame: pd.DataFrame | ArrowFrame,
    structure: Structure,
    needed: Sequence[Input],
    cells: object = None,
) -> dict[Input, TableLike]:
    """The columns of each input.

    With `cells`, the frame is their obs, and their matrix is for the input that it lacks.
    """
    found = {}
    for item in structure.inputs:
        if not item.keys:
            continue
        labels = columns_of(item, frame, structure)
        if labels is not None:
            found[item] = frame[labels]
        elif cells is not None and item.shape and structure.observers(item):
            found[item] = annotated.matrix(item.name, cells, item.source)
        elif item in needed:
            wanted = structure.coords.get(item.dims[0], ()) if len(item.dims) == 1 else ()
            names = [str(x) for x in wanted if str(x) not in map(str, frame.columns)]
            if names:
                fix = f"Add {quoted(names)}"
            else:
                fix = f"Name one {quoted([item.source or item.name])}"
            raise ValueError(
                f"The {'frame' if cells is None else 'obs'} has no column for {item.name!r}. "
                f"{fix}, or pass a dict. A matrix takes the columns that the coords of its second "
                "dim name."
            )
    return found


def _from_mapping(data: Mapping[Named, TableLike], structure: Structure) -> dict[Input, TableLike]:
    keys = {key: item for item in structure.inputs for key in item.keys}
    found: dict[Input, TableLike] = {}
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


def _is_read_by_column(
    frame: pd.DataFrame | ArrowFrame,
    structure: Structure,
    named: Sequence[Input],
    needed: Sequence[Input],
) -> bool:
    """Whether the inputs are columns of a frame, which is otherwise one input as a whole."""
    if structure.observations or len(named) != 1:
        return True
    (item,) = named
    is_only_matrix = len(needed) <= 1 and bool(item.shape)
    return not is_only_matrix and columns_of(item, frame, structure) is not None


def by_input(data: Any, structure: Structure, needed: Sequence[Input]) -> dict[Input, TableLike]:
    """The part of `data` for each input. Labels that may be missing may also be left out."""
    required = [x for x in needed if x not in structure.twins] or list(needed)
    named = [item for item in required if item.keys]
    data = opened(data)
    frame = as_pandas(data)
    readers = {item: item.convert for item in required if isinstance(item.convert, Long)}
    if readers and isinstance(frame, pd.DataFrame | ArrowFrame):
        return {item: read(in_memory(frame)) for item, read in readers.items()}
    if isinstance(frame, pd.DataFrame):
        require_layout(frame)
    if annotated.is_anndata(data):
        found = _from_frame(annotated.obs(data), structure, required, data)
    elif isinstance(data, Mapping):
        found = _from_mapping(data, structure)
    elif isinstance(frame, pd.DataFrame | ArrowFrame) and _is_read_by_column(
        frame, structure, named, needed
    ):
        found = _from_frame(frame, structure, required)
    elif len(named) == 1:
        found = {named[0]: data}
    else:
        raise ValueError(
            f"The model has the per-row inputs {quoted([item.name for item in named])}, so "
            "one array is ambiguous. Pass a dict with an array for each."
        )
    for item, values in found.items():
        if item.time_axis and is_listed(values):
            found[item] = padded(item.name, values, item.time_axis)
        elif not item.is_index:
            examine_numbers(item.name, examples(values), item.categories, examples(item.values))
    given = next((item for item in found if not item.within), None)
    left_out = [item for item in needed if item in structure.twins and item not in found]
    if given is None or not left_out:
        return found
    shape = shape_of(found[given])
    if shape:
        for item in left_out:
            absent = np.full((shape[given.axis], *item.shape), np.nan)
            found[item] = np.moveaxis(absent, 0, item.axis)
    return found
