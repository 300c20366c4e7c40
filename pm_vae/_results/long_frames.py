"""Results in the terms of the long frame that the series came in."""

import pandas as pd
import xarray as xr

from pm_vae._data.dataset import Dataset
from pm_vae._data.panel import Long, with_plain_columns


def long_frame(dataset: Dataset) -> tuple[Long, pd.DataFrame] | None:
    """The reader of the observations, and the frame, if all its series are in `dataset`."""
    readers = [item.convert for item in dataset.tables if isinstance(item.convert, Long)]
    if dataset.long is None or dataset.subset is not None:
        return None
    return next(((x, dataset.long) for x in readers if x.dim == "feature"), None)


def with_times(found: xr.Dataset, reader: Long, frame: pd.DataFrame) -> xr.Dataset:
    """A forecast with the time of each of its steps."""
    steps = found["length"] + found["step"] - 1
    times = reader.times_at(reader.places(with_plain_columns(frame)).starts, steps.to_numpy())
    return found.assign_coords(time=(steps.dims, times))


def filled(found: xr.Dataset, reader: Long, frame: pd.DataFrame) -> pd.DataFrame:
    """The frame's own rows, with their missing observations filled in."""
    places, whole = reader.places(with_plain_columns(frame)), frame.copy()
    cells = found["obs"].to_numpy()[places.units, places.steps]
    labels = {str(label): label for label in frame.columns}
    for name, values in zip(reader.levels, cells.T):
        column = frame[labels[name]]
        if column.isna().any():
            whole[labels[name]] = column.astype("float64").where(column.notna(), values)
    return whole
