"""What a fit was made from, as far as its file must tell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pm_vae._base.digests import digest
from pm_vae._data.batch import count, with_sizes
from pm_vae._data.extent import Extent
from pm_vae._data.series import as_steps
from pm_vae._model.parameters import Fixed
from pm_vae._model.recipe import recipe_of
from pm_vae._model.structure import Structure
from pm_vae._problem.problem import Problem

Digests = Mapping[str, np.ndarray]


class TrainProbe(NamedTuple):
    """A digest of each term's values on some of the training rows."""

    n_rows: int
    digests: Digests


@dataclass(frozen=True)
class Origin:
    n_train: int
    # How a builder made the model.
    recipe: dict[str, Any] | None
    # Digests of `start=`, and of the model's own initial values, unless a file did not record them.
    start: Digests | None
    initial: Digests | None
    # What the training rows looked like, by input.
    extents: Mapping[str, Extent]
    # What a file said of the rows. These stand in for the rows that were not passed again.
    train_fingerprint: int | None = None
    # None where there are no validation rows.
    validation_fingerprint: int | Literal["unknown"] | None = None
    train_probe: TrainProbe | None = None

    @classmethod
    def of(cls, problem: Problem, start: Mapping[str, ArrayLike]) -> "Origin":
        structure, rows = problem.structure, with_sizes(problem.examples, count(problem.examples))
        return cls(
            problem.n_train,
            recipe_of(problem.model),
            digests_of(start),
            initial_digests(structure),
            {
                item.name: Extent.of(as_steps(item, rows[item]) if item.time_axis else rows[item])
                for item in structure.fit_inputs
            },
        )


def digests_of(values: Mapping[str, ArrayLike | str | Variable | None]) -> Digests:
    """A digest of each starting value that is given in numbers."""
    return {n: digest(x) for n, x in values.items() if not isinstance(x, None | str | Variable)}


def initial_digests(structure: Structure) -> Digests:
    initial = {site.name: site.initval for site in structure.globals}
    for p in structure.parameters:
        # A listed shared variable starts at its present value, which a finished fit has changed.
        if p.is_declared and isinstance(p.declaration.initializer, Fixed):
            initial[p.name] = p.declaration.initializer.value
    return digests_of(initial)
