"""A model, its rows and a start: all that either method is given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm

from pm_vae._data.batch import Batch
from pm_vae._data.rows import Rows, Split
from pm_vae._model.structure import Input, Structure
from pm_vae._problem.scaling import Scaling


@dataclass(frozen=True, eq=False)
class Problem:
    model: pm.Model
    structure: Structure
    # A fit that was loaded without its rows has none, but knows how many there were.
    split: Split | None
    n_train: int
    # The inputs that may have missing cells.
    masked: frozenset[Input]
    # Enough of the training rows to take any scale from. It is empty once a fit has begun.
    examples: Batch
    # The start: that of the variables is in the scaling, and the model's parameters have these.
    scaling: Scaling
    weights: Mapping[str, np.ndarray]
    # The parameters that must stay at their start.
    frozen: Collection[str] = ()

    @property
    def row_width(self) -> int:
        return self.scaling.row_width(self.structure)

    def train_rows(self, purpose: str) -> Rows:
        return train_rows(self.split, purpose)

    def moved_to(
        self, centres: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
    ) -> "Problem":
        """The same problem, with other starts for some variables and parameters."""
        variables = dict(self.scaling.variables)
        for name, centre in centres.items():
            variables[name] = variables[name]._replace(centre=centre)
        scaling = replace(self.scaling, variables=variables)
        return replace(self, scaling=scaling, weights={**self.weights, **weights})


def train_rows(split: Split | None, purpose: str) -> Rows:
    """The rows that a fit is trained on. `purpose` says what could not be done without them."""
    if split is None:
        raise ValueError(
            f"This fit was loaded without its training data, so it cannot {purpose}. Pass that "
            "data to pv.load as data=."
        )
    split.require_unchanged()
    return split.train
