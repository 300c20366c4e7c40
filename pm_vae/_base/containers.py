"""The type of ArviZ's container, which differs between its generations."""

from typing import Protocol

import xarray as xr


class InferenceData(Protocol):
    """An ``arviz.InferenceData`` under ArviZ 0, and an ``xarray.DataTree`` under ArviZ 1."""

    def __getitem__(self, group: str) -> xr.Dataset: ...

    def __setitem__(self, group: str, values: xr.Dataset) -> None: ...

    def __getattr__(self, group: str) -> xr.Dataset: ...
