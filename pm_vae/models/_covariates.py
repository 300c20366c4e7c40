"""What a decoder is conditioned on. A category is a set of indicators, and never a number."""

from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pm_vae._data.categories import Levels, as_predictors, labels_in, levels_of
from pm_vae._data.container import hold
from pm_vae._data.labels import coded
from pm_vae._data.misread import examine, examine_labels
from pm_vae._data.native import as_pandas
from pm_vae.models._columns import Columns


def describe_covariates(covariates: Any) -> dict[str, Any]:
    """The options of `predictors`, under a declarer's names for them."""
    if covariates is None:
        return {}
    levels = levels_of(covariates)
    numbers = covariates if levels is None else coded("covariates", covariates, levels)
    (given := Columns("covariates", numbers)).dims(("row",), ("row", "covariate"))
    table = as_pandas(covariates)
    examine("covariates", pd.Series(table) if isinstance(levels, list) else table)
    return {"covariate_scales": given.scales()} | ({"covariates_levels": levels} if levels else {})


def predictors(
    covariates: Any, row: str, scales: dict[str, Any], levels: Levels | None
) -> tuple[Variable, int]:
    """A matrix, and its number of columns."""
    centre, unit = np.asarray(scales["centre"]), np.asarray(scales["unit"])
    given = hold("covariates", covariates, (row, "covariate")[: 1 + centre.ndim], categories=levels)
    return as_predictors(given, centre, unit, levels)


def classes_of(name: str, labels: Any) -> list[Any]:
    if np.ndim(labels) != 1:
        raise ValueError(f"{name} has shape {np.shape(labels)}. Pass one label for each row.")
    examine_labels(name, pd.Series(as_pandas(labels)), "classes")
    return labels_in(labels)
