"""A row's joint density as a function of some of its continuous variables, unconstrained."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph import random
from pm_vae._graph.walk import op_of
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.scope import Scope, Value
from pm_vae._problem.unconstrained import (
    log_prior_at,
    size_of,
    typical,
    unconstrained,
    unconstrained_shape,
    value_at,
)

# Each step of Newton's method costs two gradients for each of a row's values.
MOST_VALUES_IN_A_ROW = 64
# The first Gaussian's sd, as a share of the prior's or of 1. Its points must not reach where a link
# overflows.
_FIRST_SCALE = 0.25


class RowDensity:
    """The variables in `sites`, parents first, lie side by side in one vector for each point."""

    def __init__(self, structure: Structure, sites: Sequence[Site], scaling: Scaling) -> None:
        self.structure, self.sites, self.scaling = structure, sites, scaling
        ends = np.cumsum([size_of([site]) for site in sites]).tolist()
        self.size = ends[-1]
        self.columns = dict(zip(sites, map(slice, [0, *ends], ends)))
        self._free = {site: pt.tensor(shape=(None, *unconstrained_shape(site))) for site in sites}
        self._values = {x: value_at(x, free, x.transform) for x, free in self._free.items()}

    def _templates(self, missing: Collection[Input] = ()) -> list[Variable]:
        """The terms of a row that read these variables."""
        structure = self.structure
        terms = list(likelihood(structure, missing, per_row=True).values())
        terms += [site.log_density for site in structure.locals if site not in self.sites]
        terms = [term for term in terms if set(structure.sites_of([term])) & set(self.sites)]
        return terms + self.log_priors

    @property
    def log_priors(self) -> list[Variable]:
        """The templates of these variables' densities, on the unconstrained scale."""
        return [log_prior_at(x, free, x.transform) for x, free in self._free.items()]

    @cached_property
    def given(self) -> list[Site]:
        """The other free variables that the density depends on."""
        read = self.structure.sites_of([*self._templates(), *(site.rv for site in self.sites)])
        return [site for site in read if site.observed is None and site not in self.sites]

    def _bind_one(self, scope: Scope, site: Site, free: Value) -> None:
        shape = unconstrained_shape(site)
        shaped = pt.specify_shape(free.tensor.reshape((-1, *shape)), (None, *shape))
        scope.values[self._free[site]] = Value(shaped, free.copies)
        scope.values[site.value] = scope.fill_one(self._values[site])

    def bind(self, scope: Scope, points: Value) -> None:
        """Give each variable its value at `points`, which has a vector for each copy of a row."""
        for site, columns in self.columns.items():
            self._bind_one(scope, site, Value(points.tensor[:, columns], points.copies))

    def _prior_of(self, site: Site) -> list[Variable]:
        """The templates of a variable's centre and scale, before anything is observed."""
        n_rows = self.structure.n_rows
        centre, scale = self.scaling.variables[site.name].centre, pt.constant(1.0)
        if site.initval is None or isinstance(site.initval, str):
            own = unconstrained(site, pt.broadcast_to(typical(site), (n_rows, *site.shape)))
            centre = pt.switch(abs(own) < np.inf, own, centre)
        if site.transform is None and isinstance(op_of(site.rv), pm.Normal):
            scale = pt.minimum(random.params(site.rv)[1], 1.0)
        shape = (n_rows, *unconstrained_shape(site))
        return [pt.broadcast_to(x, shape).astype("float64") for x in (centre, scale)]

    def start(self, scope: Scope, copies: int) -> tuple[Variable, Variable]:
        """A narrow Gaussian at the centre of the prior: its mean, and its Cholesky factor."""
        scope, means, scales = scope.branch(), [], []
        for site in self.sites:
            size = math.prod(unconstrained_shape(site))
            centre, scale = scope.fill(self._prior_of(site), copies)
            self._bind_one(scope, site, centre)
            means.append(centre.tensor.reshape((-1, size)))
            scales.append(_FIRST_SCALE * scale.tensor.reshape((-1, size)))
        mean = pt.specify_shape(pt.concatenate(means, axis=1), (None, self.size))
        return mean, pt.concatenate(scales, axis=1)[:, :, None] * np.eye(self.size)

    def __call__(self, scope: Scope, missing: Collection[Input], points: Value) -> Variable:
        """The joint log density of each point with its row's data."""
        scope = scope.branch()
        templates = scope.hoist(self._templates(missing))
        self.bind(scope, points)
        terms = scope.fill(templates, points.copies)
        return sum(term.tensor.sum(axis=list(range(1, term.tensor.ndim))) for term in terms)
