"""The vector of a problem's global values: its variables, unconstrained, then point estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pm_vae._base.validate import quoted
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Site
from pm_vae._problem.problem import Problem
from pm_vae._problem.unconstrained import size_of, unconstrained_shape


def _split(vector: np.ndarray, shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    parts = np.split(vector, np.cumsum([math.prod(x) for x in shapes.values()], dtype=int))
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts)}


@dataclass(frozen=True)
class Layout:
    variables: Sequence[Site]
    # The point estimates that move. Any others stay at their start, as a network's weights do.
    estimates: Sequence[Parameter]

    @classmethod
    def of(cls, problem: Problem, with_estimates: bool = True) -> "Layout":
        plain = problem.structure.plain_parameters if with_estimates else []
        return cls(problem.structure.globals, [p for p in plain if p.name not in problem.frozen])

    @cached_property
    def _sizes(self) -> list[int]:
        return [size_of([x]) for x in self.variables] + [math.prod(p.shape) for p in self.estimates]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @property
    def n_variables(self) -> int:
        """How many of the entries belong to variables."""
        return sum(self._sizes[: len(self.variables)])

    @cached_property
    def names(self) -> list[str]:
        """For each entry, the user's name for its variable or point estimate."""
        owners = [x.name for x in self.variables] + [p.name for p in self.estimates]
        return [name for name, size in zip(owners, self._sizes) for _ in range(size)]

    @cached_property
    def is_bounded(self) -> np.ndarray:
        """For each entry, whether it is on a transformed scale."""
        transforms = [site.transform for site in self.variables]
        transforms += [p.declaration.transform for p in self.estimates]
        return np.repeat([x is not None for x in transforms], self._sizes).astype(bool)

    def start_of(self, problem: Problem) -> np.ndarray:
        parts = [problem.scaling.variables[site.name].centre for site in self.variables]
        parts += [problem.weights[p.name] for p in self.estimates]
        return np.concatenate([np.zeros(0), *map(np.ravel, parts)])

    def by_variable(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """The variables' part of the vector, by their names."""
        return _split(vector, {site.name: unconstrained_shape(site) for site in self.variables})

    def by_estimate(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """The point estimates' part of the vector, by their names."""
        return _split(vector, {p.name: p.shape for p in self.estimates})

    def named(self, chosen: np.ndarray) -> str:
        """The names behind the entries that a mask picks, for a message."""
        return quoted(dict.fromkeys(self.names[i] for i in np.flatnonzero(chosen).tolist()))
