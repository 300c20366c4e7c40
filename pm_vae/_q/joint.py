"""One Gaussian for the continuous variables of a group, solved from the model's own density.

A group's curvature and slope are sums over its observations. So this q does not depend on their
order, holds for any number of them, and follows each draw of the other variables.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._integrate import newton
from pm_vae._integrate.density import RowDensity
from pm_vae._integrate.newton import Solution
from pm_vae._model.parameters import Fixed, Parameters, declare
from pm_vae._model.structure import Input
from pm_vae._problem.scope import Scope, Value
from pm_vae._problem.unconstrained import unconstrained_shape
from pm_vae._q import families
from pm_vae._q.q import Q


@dataclass(frozen=True, eq=False)
class Joint:
    density: RowDensity
    # Parents come first, and each q is given those before it.
    qs: Sequence[Q]
    # The placeholders that those read.
    solution: Solution

    def solved(self, scope: Scope, missing: Collection[Input] | None) -> dict[Variable, Value]:
        """A value for each placeholder. Without `missing` it is the start's, at no cost."""
        density = self.density
        copies = max([1, *(scope.values[site.value].copies for site in density.given)])
        mean, chol = density.start(scope, copies)
        if missing is None:
            scale = newton.diagonal(chol)
            found = Solution(mean, chol, scale, scale, 0 * mean[:, 0])
        else:
            many = copies * newton.n_points(density.size)
            found = newton.solve(lambda x: density(scope, missing, Value(x, many)), mean, chol)
        return {old: Value(new, copies) for old, new in zip(self.solution, found)}


def _corrected(solution: Solution, name: str, parameters: Parameters) -> list[Variable]:
    """The objective may move and widen a Gaussian, as far as the density is not one."""
    mean, chol, skew, misfit, _ = solution
    shift, widen = (
        declare(f"{name}.{part}", Fixed(np.zeros(mean.type.shape[1])), "spread")
        for part in ("shift", "widen")
    )
    mean = mean + (chol * (shift * pt.tanh(skew))[:, None]).sum(axis=2)
    return parameters.adopt([mean, chol * pt.exp(widen * pt.tanh(4 * misfit) / 4)[:, None]])


def joint(density: RowDensity, parameters: Parameters) -> Joint:
    vector, matrix = (None, density.size), (None, density.size, density.size)
    solution = Solution(*(pt.tensor(shape=x) for x in (vector, matrix, vector, vector, (None,))))
    mean, chol = _corrected(solution, f"{density.sites[0].name}_solver", parameters)
    qs: list[Q] = []
    # Each earlier variable's distance from its mean, in the units of its own q.
    deviations: list[Variable] = []
    for site, own in density.columns.items():
        shape = unconstrained_shape(site)
        count = math.prod(shape)
        loc, own_chol = mean[:, own], pt.specify_shape(chol[:, own, own], (None, count, count))
        if deviations:
            earlier = pt.concatenate(deviations, axis=1)
            loc = loc + (chol[:, own, : own.start] * earlier[:, None]).sum(axis=2)
        loc = pt.specify_shape(loc, (None, count))
        if count == 1:
            params = [x.reshape((-1, *shape)) for x in (loc, own_chol)]
            q = Q.on_unconstrained_scale(site, families.Normal(), params, shape)
            deviations.append((q.base.reshape((-1, 1)) - loc) / own_chol[:, 0])
        else:
            q = Q.on_unconstrained_scale(site, families.MvNormal(), [loc, own_chol], (count,))
            distance = q.base.reshape((-1, count)) - loc
            deviations.append(pt.linalg.solve_triangular(own_chol, distance, lower=True, b_ndim=1))
        qs.append(q)
    return Joint(density, qs, solution)
