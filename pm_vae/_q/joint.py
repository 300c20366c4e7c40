"""One Gaussian for the continuous variables of a group, solved from the model's own density.

A group's curvature and slope are sums over its observations. So this q does not depend on their
order, holds for any number of them, and follows each draw of the other variables.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._data.sample import Scale
from pm_vae._graph import random
from pm_vae._graph.walk import op_of
from pm_vae._integrate import newton
from pm_vae._integrate.newton import Solution
from pm_vae._model.parameters import Fixed, Parameters, declare
from pm_vae._model.structure import Input, Site, Structure
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.scope import Scope, Value
from pm_vae._problem.start import typical, unconstrained
from pm_vae._q import families
from pm_vae._q.q import Q, unconstrained_shape

# Each of a step's looks at a group costs two gradients for each value.
MOST_VALUES = 64
# Of the prior's scale, or of 1. The first points must not reach where a link overflows.
_FIRST_SCALE = 0.25


def size_of(sites: Collection[Site]) -> int:
    return sum(math.prod(unconstrained_shape(site)) for site in sites)


class _Part(NamedTuple):
    q: Q
    columns: slice


@dataclass(frozen=True, eq=False)
class Joint:
    structure: Structure
    # Parents come first, and each q is given those before it.
    parts: Sequence[_Part]
    # The placeholders that those read.
    solution: Solution
    scaling: Mapping[str, Scale]

    @property
    def qs(self) -> list[Q]:
        return [part.q for part in self.parts]

    @property
    def size(self) -> int:
        return self.parts[-1].columns.stop

    def templates(self, missing: Collection[Input] = ()) -> list[Variable]:
        """The terms of a row that may read these variables, on the unconstrained scale."""
        structure, own = self.structure, [q.site for q in self.qs]
        terms = list(likelihood(structure, missing, per_row=True).values())
        terms += [site.log_density for site in structure.locals if site not in own]
        terms = [term for term in terms if set(structure.sites_of([term])) & set(own)]
        # A LogNormal q has the density on the variable's own scale, and draws its logarithm.
        logs = [q.base for q in self.qs if isinstance(q.family, families.LogNormal)]
        return terms + [q.log_prior for q in self.qs] + logs

    @cached_property
    def given(self) -> list[Site]:
        """The other free variables that the solution depends on."""
        own = [q.site for q in self.qs]
        read = self.structure.sites_of([*self.templates(), *(site.rv for site in own)])
        return [site for site in read if site.observed is None and site not in own]

    def start(self, scope: Scope, copies: int) -> tuple[Variable, Variable]:
        """Each variable at the centre of its prior, and a small root of a covariance."""
        scope, means, scales = scope.branch(), [], []
        for q in self.qs:
            site, shape = q.site, (self.structure.n_rows, *unconstrained_shape(q.site))
            centre = unconstrained(site, pt.broadcast_to(typical(site), (shape[0], *site.shape)))
            fixed, scale = self.scaling[site.name].centre, pt.constant(1.0)
            if site.initval is None or isinstance(site.initval, str):
                fixed = pt.switch(abs(centre) < np.inf, centre, fixed)
            if site.transform is None and isinstance(op_of(site.rv), pm.Normal):
                scale = pt.minimum(random.params(site.rv)[1], 1.0)
            both = [pt.broadcast_to(x, shape).astype("float64") for x in (fixed, scale)]
            mean, scale = (x.tensor.reshape((-1, *q.shape)) for x in scope.fill(both, copies))
            bind(scope, q, Value(mean, copies))
            means.append(mean.reshape((-1, math.prod(q.shape))))
            scales.append(_FIRST_SCALE * scale.reshape((-1, math.prod(q.shape))))
        mean, scale = (pt.concatenate(xs, axis=1) for xs in (means, scales))
        return pt.specify_shape(mean, (None, self.size)), scale[:, :, None] * np.eye(self.size)

    def density(self, scope: Scope, missing: Collection[Input], points: Value) -> Variable:
        """The joint log-density of each point with its row's data."""
        scope = scope.branch()
        templates = scope.hoist(self.templates(missing))
        for q, columns in self.parts:
            bind(scope, q, Value(points.tensor[:, columns].reshape((-1, *q.shape)), points.copies))
        terms = scope.fill(templates, points.copies)
        return sum(term.tensor.sum(axis=list(range(1, term.tensor.ndim))) for term in terms)

    def solved(self, scope: Scope, missing: Collection[Input] | None) -> dict[Variable, Value]:
        """A value for each placeholder. Without `missing`, that of the start, at no cost."""
        copies = max([1, *(scope.values[site.value].copies for site in self.given)])
        mean, chol = self.start(scope, copies)
        if missing is None:
            scale = families.diagonal(chol)
            found = Solution(mean, chol, scale, scale, 0 * mean[:, 0])
        else:
            many = copies * newton.n_points(self.size)
            found = newton.solve(lambda x: self.density(scope, missing, Value(x, many)), mean, chol)
        return {old: Value(new, copies) for old, new in zip(self.solution, found)}


def bind(scope: Scope, q: Q, base: Value) -> None:
    scope.values[q.base] = Value(pt.specify_shape(base.tensor, (None, *q.shape)), base.copies)
    scope.values[q.site.value] = scope.fill_one(q.value)


def _corrected(solution: Solution, name: str, parameters: Parameters) -> list[Variable]:
    """The objective may move and widen a Gaussian, as far as the density is not one."""
    mean, chol, skew, misfit, _ = solution
    shift, widen = (
        declare(f"{name}.{part}", Fixed(np.zeros(mean.type.shape[1])), "spread")
        for part in ("shift", "widen")
    )
    mean = mean + (chol * (shift * pt.tanh(skew))[:, None]).sum(axis=2)
    return parameters.adopt([mean, chol * pt.exp(widen * pt.tanh(4 * misfit) / 4)[:, None]])


def joint(
    structure: Structure,
    parameters: Parameters,
    sites: Sequence[Site],
    scaling: Mapping[str, Scale],
) -> Joint:
    size = size_of(sites)
    solution = Solution(*(pt.tensor(shape=(None, *[size] * n)) for n in (1, 2, 1, 1, 0)))
    mean, chol = _corrected(solution, f"{sites[0].name}_solver", parameters)
    parts: list[_Part] = []
    deviations: list[Variable] = []
    for site in sites:
        shape, first = unconstrained_shape(site), parts[-1].columns.stop if parts else 0
        count = math.prod(shape)
        own = slice(first, first + count)
        loc, root = mean[:, own], pt.specify_shape(chol[:, own, own], (None, count, count))
        if deviations:
            loc = loc + (chol[:, own, :first] * pt.concatenate(deviations, 1)[:, None]).sum(axis=2)
        loc = pt.specify_shape(loc, (None, count))
        if count == 1:
            params = [x.reshape((-1, *shape)) for x in (loc, root)]
            q = Q.on_unconstrained_scale(site, families.Normal(), params, shape)
        else:
            q = Q.on_unconstrained_scale(site, families.MvNormal(), [loc, root], (count,))
        distance = q.base.reshape((-1, count)) - loc
        deviations.append(
            distance / root[:, 0]
            if count == 1
            else pt.linalg.solve_triangular(root, distance, lower=True, b_ndim=1)
        )
        parts.append(_Part(q, own))
    return Joint(structure, parts, solution, scaling)
