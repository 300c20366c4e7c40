"""`pv.Data`: a ``pm.Data`` that stands for rows which PyMC could not hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._base.types import Categories, TableLike
from pm_vae._data import annotated
from pm_vae._data.arrow import examples, opened
from pm_vae._data.by_rows import by_rows
from pm_vae._data.labels import coded, has_labels, plain_labels
from pm_vae._data.misread import examine_numbers
from pm_vae._data.table import Table

# PyMC gets a dense copy of a sparse matrix of up to this many cells, which takes about 32 MB.
_MOST_CELLS_TO_EXPAND = 2**22


def Data(
    name: str,
    values: TableLike,
    dims: str | Sequence[str] | None = None,
    *,
    categories: Categories | None = None,
    source: str | None = None,
) -> Variable:
    """A ``pm.Data`` for per-row data in any form that ``fit(data=...)`` takes.

    A fit reads `values` itself, missing cells and all. PyMC's own functions see a dense copy; for
    data on disk, or a sparse matrix of over 4 million cells, they see two rows of NaN.

    Parameters
    ----------
    name : str
    values : array_like
        With the rows first.
    dims : str or sequence of str, optional
        A name for each axis. Labels of `values` become the coords of those that are new.
    categories : sequence or dict, optional
        The labels that `values`, and new data for it, may hold. The model sees their positions,
        and NaN for a missing one. For a table, a dict has them by column, or None for numbers.
    source : str, optional
        Where new data holds it: a column of a frame or of an AnnData's ``obs``, by default the name
        of a Series; or for a matrix, the layer of an AnnData.

    Examples
    --------
    >>> site = pv.Data("site", frame["site"], "row", categories=["north", "south"])
    >>> x = pv.Data("x", frame[["height", "weight"]], ("row", "measure"))
    """
    values = opened(values)
    examine_numbers(name, examples(values), categories)
    return hold(name, values, dims, categories, source)


def hold(
    name: str,
    values: object,
    dims: str | Sequence[str] | None,
    categories: Categories | None = None,
    source: str | None = None,
    convert: Callable[[TableLike], TableLike] | None = None,
) -> Variable:
    """Declare a `Data` for a builder, which has examined its tables already.

    `convert` makes numbers of these values, and of new ones.
    """
    model = pm.modelcontext(None)
    dims = (dims,) if isinstance(dims, str) else tuple(dims or ())
    if annotated.is_anndata(values):
        values = annotated.matrix(name, values, source)
    elif source is None and isinstance(values, pd.Series) and values.name is not None:
        source = str(values.name)
    values = by_rows(name, values)
    numbers = convert(cast(TableLike, values)) if convert else values
    table = Table(name, numbers if categories is None else coded(name, numbers, categories))
    if isinstance(categories, Mapping):
        categories = {str(label): categories.get(str(label)) for label in table.labels[1]}
    if dims and len(dims) != len(table.shape):
        raise ValueError(f"{name!r} has shape {table.shape}. Give one name in dims for each axis.")
    is_dense = isinstance(table.values, np.ndarray) and not table.on_disk
    is_whole = is_dense or (not table.on_disk and math.prod(table.shape) <= _MOST_CELLS_TO_EXPAND)
    if dims and dims[0] in model.dim_lengths and model.dim_lengths[dims[0]].eval() != len(table):
        is_whole = False  # another container of these rows is a stand-in already
    if is_whole:
        shown = table.observe(table.raw(slice(None)), hashed.key("fixed", np.arange(len(table))))
    else:
        shown = np.full((2, *table.shape[1:]), np.nan if categories is None else 0)
    for axis, dim in enumerate(dims):
        labels = table.labels.get(axis)
        if axis == 0:
            # The two rows of a stand-in are not those that the index labels.
            labels = table.index if is_whole else None
        if dim not in model.dim_lengths:
            coords = plain_labels(labels) if has_labels(labels) else None
            model.add_coord(dim, coords, length=shown.shape[axis])
    # pm.Data refuses NaN, but a shared variable takes it, and then PyMC's samplers fail loudly.
    container = pm.Data(name, np.nan_to_num(shown), dims=dims or None)
    if shown.dtype.kind == "f":
        container.set_value(shown.astype(container.dtype), borrow=True)
    container.tag.pm_vae_data = (container.get_value(borrow=True), values)
    container.tag.pm_vae_categories = categories
    container.tag.pm_vae_source = source
    container.tag.pm_vae_convert = convert
    return container
