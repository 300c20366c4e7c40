"""The matrix of an AnnData, with its labels. anndata itself is never imported."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pm_vae._base import private
from pm_vae._base.types import TableLike
from pm_vae._base.validate import quoted
from pm_vae._data.by_rows import by_rows


@dataclass(frozen=True, eq=False)
class Labelled:
    # The matrix is dense, sparse or backed by a file.
    values: TableLike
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
    return private.anndata_of_raw(cells).obs


def _require_usable_raw(name: str, raw: Any, layer: str | None) -> None:
    if layer is not None:
        raise ValueError(
            f"{name!r} is read from the layer {layer!r}, and an AnnData's raw has no layers. Pass "
            "the AnnData itself, or build the model without layer=."
        )
    if np.shape(raw.X)[0] != len(raw.obs_names):
        raise ValueError(
            f"The raw for {name!r} has not as many rows as cells. Load it with adata.to_memory(), "
            "and choose the cells first, as in adata[chosen].raw."
        )
    cells = private.anndata_of_raw(raw)
    if cells.isbacked and not raw.var_names.equals(cells.raw.var_names):
        raise ValueError(
            f"The data for {name!r} is a choice of genes from a backed raw, in which anndata picks "
            "their names but not their counts. Load it first, with adata.to_memory()."
        )


def matrix(name: str, cells: Any, layer: str | None) -> Labelled:
    if _is_raw(cells):
        _require_usable_raw(name, cells, layer)
    values = cells.X if layer is None else cells.layers.get(layer)
    if values is None:
        what = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(
            f"The AnnData for {name!r} has no {what}. Its layers are "
            f"{quoted([x for x in cells.layers if x]) or 'none'}; add that one, or name another."
        )
    return Labelled(by_rows(name, values), cells.obs_names, cells.var_names)


def column(name: str, cells: Any, key: str) -> pd.Series:
    frame = obs(cells)
    if key not in frame:
        raise ValueError(
            f"{name} is {key!r}, which the AnnData's obs lacks. Use {quoted(frame.columns)}."
        )
    return frame[key]
