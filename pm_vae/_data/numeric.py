"""A frame or a nested list as an array of numbers, with NaN for its missing cells."""

import numbers
from decimal import Decimal

import numpy as np
import pandas as pd

from pm_vae._base.validate import quoted
from pm_vae._data.layout import require_layout
from pm_vae._data.misread import explained
from pm_vae._data.native import without_arrow


def _is_numeric(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.api.types.is_numeric_dtype(column.dtype.categories)
    if isinstance(column.dtype, pd.ArrowDtype):
        return _is_numeric(without_arrow(column))
    if column.dtype == object:
        return all(
            isinstance(value, numbers.Real | np.bool_ | Decimal) for value in column.dropna()
        )
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column)


def from_frame(name: str, frame: pd.DataFrame) -> np.ndarray:
    if all(isinstance(dtype, np.dtype) and dtype.kind in "buif" for dtype in frame.dtypes):
        values = frame.to_numpy()
        return values.astype("float64") if values.dtype == object else values
    text = [(label, column) for label, column in frame.items() if not _is_numeric(column)]
    if text:
        require_layout(frame)
        fix = explained(text) or (
            "Drop them, convert them with pd.to_numeric, or code groups with pd.factorize."
        )
        raise ValueError(
            f"In the data for {name!r}, the column(s) {quoted([label for label, _ in text])} hold "
            f"text or dates. {fix}"
        )
    return frame.astype(object).where(frame.notna(), np.nan).to_numpy("float64")


def from_array(name: str, data: object) -> np.ndarray:
    try:
        values = np.asanyarray(data)
    except ValueError:
        raise ValueError(
            f"The rows of the data for {name!r} differ in length. Pad the short ones with NaN."
        ) from None
    if values.dtype == object and values.ndim:
        flat = pd.DataFrame(np.ma.filled(values, None).reshape(len(values), -1))
        return from_frame(name, flat).reshape(values.shape)
    return np.asarray(values) if isinstance(values, np.matrix) else values
