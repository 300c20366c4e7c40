"""What a decoder is conditioned on. A category is a set of indicators, and never a number."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.types import TableLike
from pm_vae._data.categories import Levels, as_predictors, labels_in, levels_of
from pm_vae._data.container import hold
from pm_vae._data.labels import coded
from pm_vae._data.misread import examine, examine_labels
from pm_vae._data.native import as_pandas
from pm_vae.models._columns import Columns


def describe_covariates(covariates: TableLike | None) -> dict[str, object]:
    """The options of `predictors`, under a declarer's names for them."""
    if covariates is None:
        return {}
    levels = levels_of(covariates)
    numbers = covariates if levels is None else coded("covariates", covariates, levels)
    given = Columns("covariates", numbers)
    given.dims(("row",), ("row", "covariate"))  # This refuses any other number of axes.
    table = as_pandas(covariates)
    examine("covariates", pd.Series(table) if isinstance(levels, list) else table)
    options: dict[str, object] = {"covariate_scales": given.scales()}
    if levels:
        options["covariates_levels"] = levels
    return options


def predictors(
    covariates: TableLike | None, row: str, scales: Mapping[str, ArrayLike], levels: Levels | None
) -> tuple[Variable, int]:
    """The covariates as a matrix for the decoder, and its number of columns."""
    centre, unit = np.asarray(scales["centre"]), np.asarray(scales["unit"])
    dims = (row, "covariate") if centre.ndim else (row,)
    given = hold("covariates", covariates, dims, categories=levels)
    return as_predictors(given, centre, unit, levels)


def classes_of(name: str, labels: ArrayLike) -> list[Hashable]:
    if np.ndim(labels) != 1:
        raise ValueError(f"{name} has shape {np.shape(labels)}. Pass one label for each row.")
    examine_labels(name, pd.Series(as_pandas(labels)), "classes")
    return labels_in(labels)
