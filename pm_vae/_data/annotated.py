"""The matrix of an AnnData, with its labels. anndata itself is never imported."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pm_vae._data.by_rows import by_rows
from pm_vae._validate import quoted


@dataclass(frozen=True, eq=False)
class Labelled:
    # Dense, sparse or backed by a file.
    values: Any
    index: pd.Index
    columns: pd.Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), len(self.columns)


def _is_raw(data: object) -> bool:
    return type(data).__name__ == "Raw" and type(data).__module__.startswith("anndata")


def is_anndata(data: object) -> bool:
    """Whether it is an AnnData, or the `raw` of one."""
    return _is_raw(data) or any(base.__name__ == "AnnData" for base in type(data).__mro__)


def obs(cells: Any) -> pd.DataFrame:
    if not _is_raw(cells):
        return cells.obs
    # The public way to it, `to_adata`, would copy the whole matrix.
    found = cells._adata.obs
    if len(found) != cells.shape[0]:
        raise ValueError(
            f"This slice of raw has {cells.shape[0]:,} rows, but the names of {len(found):,} "
            "cells. Choose the cells first, as in adata[chosen].raw."
        )
    return found


def matrix(name: str, cells: Any, layer: str | None) -> Labelled:
    if _is_raw(cells) and layer is not None:
        raise ValueError(
            f"{name!r} is read from the layer {layer!r}, and an AnnData's raw has no layers. Pass "
            "the AnnData itself, or build the model without layer=."
        )
    values = cells.X if layer is None else cells.layers.get(layer)
    if values is None:
        what = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(
            f"The AnnData for {name!r} has no {what}. Its layers are "
            f"{quoted([x for x in cells.layers if x]) or 'none'}; add that one, or name another."
        )
    found = Labelled(by_rows(name, values), obs(cells).index, cells.var_names)
    if values.shape != found.shape:
        raise ValueError(
            f"The matrix for {name!r} has shape {values.shape}, but its labels have {found.shape}, "
            "as a slice of a backed raw does. Load it first, with adata.to_memory()."
        )
    return found


def column(name: str, cells: Any, key: str) -> pd.Series:
    frame = obs(cells)
    if key not in frame:
        raise ValueError(
            f"{name} is {key!r}, which the AnnData's obs lacks. Use {quoted(frame.columns)}."
        )
    return frame[key]
