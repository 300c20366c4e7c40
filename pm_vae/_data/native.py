"""Frames and columns of polars and Arrow as those of pandas, with their categories in order."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from pm_vae._base.types import TableLike


def _from_series(series: nw.Series) -> pd.Series:
    if isinstance(series.dtype, nw.Enum):
        return pd.Series(pd.Categorical(series.to_list(), series.dtype.categories, ordered=True))
    if series.dtype.is_integer() and series.null_count():
        # NumPy would hold them as floats, which changes the largest.
        return pd.Series(series.to_list(), dtype=str(series.dtype))
    if series.dtype != nw.Categorical:
        return pd.Series(series.to_numpy())
    if series.implementation.is_pyarrow() and series.to_native().type.ordered:
        return series.to_native().to_pandas().rename(None)
    return pd.Series(series.to_list(), dtype="category")


def without_arrow(column: pd.Series) -> pd.Series:
    """A column of pandas that Arrow backs, in one of pandas' own dtypes. Any other stays."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    series = nw.from_native(column.array.__arrow_array__(), series_only=True)
    return _from_series(series).set_axis(column.index).rename(column.name)


def _is_dictionary(dtype: object) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "ordered")


def _with_categoricals(frame: pd.DataFrame) -> pd.DataFrame:
    positions = [i for i, dtype in enumerate(frame.dtypes) if _is_dictionary(dtype)]
    if positions:
        frame = frame.copy(deep=False)
    for i in positions:
        frame.isetitem(i, without_arrow(frame.iloc[:, i]).array)
    return frame


def as_pandas(data: Any) -> Any:
    """A polars or Arrow frame or column as pandas, with its column labels.

    In a frame or column of pandas, Arrow's dictionaries become Categoricals. All else stays.
    """
    if isinstance(data, pd.DataFrame):
        return _with_categoricals(data)
    if isinstance(data, pd.Series):
        return without_arrow(data) if _is_dictionary(data.dtype) else data
    if hasattr(data, "dictionary_decode"):  # narwhals takes an Arrow array only in chunks
        return without_arrow(pd.Series(pd.arrays.ArrowExtensionArray(data)))
    found = nw.from_native(data, pass_through=True, allow_series=True)
    if found is data and hasattr(data, "schema") and hasattr(data, "__arrow_c_stream__"):
        found = nw.from_arrow(data, backend="pyarrow")  # such as a RecordBatch
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({name: _from_series(found[name]) for name in found.columns})
    return _from_series(found) if isinstance(found, nw.Series) else data


def shape_of(values: TableLike) -> tuple[int, ...]:
    """The shape of a table in any form, which is not read if it has a `shape`."""
    return values.shape if hasattr(values, "shape") else np.shape(values)


def as_frame(name: str, values: object) -> pd.DataFrame | None:
    """A frame as it is, or a Series as one, under `name` if it has none. None for all else."""
    if isinstance(values, pd.Series):
        return values.to_frame(name if values.name in (None, "") else values.name)
    return values if isinstance(values, pd.DataFrame) else None
