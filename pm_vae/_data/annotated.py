"""The matrix of an AnnData, with its labels. anndata itself is never imported."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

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


def is_anndata(data: object) -> bool:
    return any(base.__name__ == "AnnData" for base in type(data).__mro__)


def matrix(name: str, cells: Any, layer: str | None) -> Labelled:
    values = cells.X if layer is None else cells.layers.get(layer)
    if values is None:
        what = "X" if layer is None else f"layer {layer!r}"
        raise ValueError(
            f"The AnnData for {name!r} has no {what}. Its layers are "
            f"{quoted([x for x in cells.layers if x]) or 'none'}; add that one, or name another."
        )
    return Labelled(values, cells.obs_names, cells.var_names)


def column(name: str, cells: Any, key: str) -> pd.Series:
    if key not in cells.obs:
        raise ValueError(
            f"{name} is {key!r}, which the AnnData's obs lacks. Use {quoted(cells.obs.columns)}."
        )
    return cells.obs[key]
