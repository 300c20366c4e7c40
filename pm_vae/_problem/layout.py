"""The vector of a fit's global values: its variables, unconstrained, then its point estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pm_vae._base.validate import quoted
from pm_vae._integrate.integrand import obstacle
from pm_vae._model.parameters import Parameter
from pm_vae._variational.fit import Fit

# The curvature takes a gradient for each value, and memory for each pair.
MOST_VALUES = 2000


@dataclass(frozen=True)
class Layout:
    # The weights that hold the vector, and for each of its entries the user's name for it.
    weights: Sequence[Parameter]
    names: Sequence[str]
    # Whether each entry is on a transformed scale.
    is_bounded: np.ndarray
    free: Sequence[Parameter]

    @classmethod
    def of(cls, fit: Fit, with_points: bool = True) -> "Layout":
        plain = fit.structure.plain_parameters if with_points else []
        free = [p for p in plain if p.name not in fit.program.form.frozen]
        parts = [(x.mean, site.name, site.transform) for site, x in fit.program.gaussians.items()]
        parts += [(p, p.name, p.declaration.transform) for p in free]
        sizes = [math.prod(p.shape) for p, _, _ in parts]
        names = [name for (_, name, _), size in zip(parts, sizes) for _ in range(size)]
        is_bounded = np.repeat([x is not None for _, _, x in parts], sizes).astype(bool)
        return cls([p for p, _, _ in parts], names, is_bounded, free)

    @property
    def n_variables(self) -> int:
        return len(self.names) - sum(math.prod(p.shape) for p in self.free)

    def flatten(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.ravel(weights[p.name]) for p in self.weights)])

    def split(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([math.prod(p.shape) for p in self.weights], dtype=int)
        return {p.name: x.reshape(p.shape) for p, x in zip(self.weights, np.split(vector, ends))}

    def named(self, chosen: np.ndarray) -> str:
        """The variables of some entries."""
        return quoted(dict.fromkeys(self.names[i] for i in np.flatnonzero(chosen).tolist()))

    def obstacle(self, fit: Fit) -> str | None:
        """Why a fit cannot be calibrated."""
        if len(self.names) <= MOST_VALUES:
            return obstacle(fit.program)
        largest = max(dict.fromkeys(self.names), key=self.names.count)
        return (
            f"the model has {len(self.names):,} global values, {self.names.count(largest):,} of "
            f"them in {largest!r}, above the limit of {MOST_VALUES:,}"
        )
