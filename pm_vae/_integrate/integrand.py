"""A row's joint density at points around its posterior, given one vector of the global values.

That vector holds each global variable on the unconstrained scale, and then any point estimates.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.validate import quoted
from pm_vae._integrate import newton
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Input, Site
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.scope import Value
from pm_vae._q import families
from pm_vae._q.draws import Plan, outcomes, unbound
from pm_vae._q.joint import MOST_VALUES, bind, joint, size_of
from pm_vae._q.program import Program

MOST_OUTCOMES = 1024
T = TypeVar("T", np.ndarray, Variable)


def heavy_tailed(u: T, tail: float, width: float) -> tuple[T, T]:
    """Tukey's lambda distribution from uniform numbers, and the inverse of its density there.

    Its centre is like that of a normal distribution with the sd `width`. Its tails are like those
    of a Student-t with 1 / `tail` degrees of freedom.
    """
    library = np if isinstance(u, np.ndarray) else pt
    low, high = (library.exp(-tail * library.log(x)) for x in (u, 1 - u))  # faster than a power
    scale = 2.5 * width / 2 ** (2 + tail)
    return scale * (high - low) / tail, scale * (low / u + high / (1 - u))


def continuous(program: Program) -> list[Site]:
    return [site for site in program.structure.locals if not site.discrete]


def n_outcomes(program: Program) -> int:
    return math.prod(q.n_outcomes**q.site.size for q in program.qs if q.site.discrete)


def obstacle(program: Program) -> str | None:
    """Why the local variables cannot be integrated out."""
    if (size := size_of(continuous(program))) > MOST_VALUES:
        names = quoted([site.name for site in continuous(program)])
        return f"{names} has {size:,} values in each row, above the limit of {MOST_VALUES}"
    if n_outcomes(program) > MOST_OUTCOMES:
        names = quoted([q.site.name for q in program.qs if q.site.discrete])
        return f"{names} has more outcomes in each row than the limit of {MOST_OUTCOMES:,}"
    return None


class Integrand:
    """Each row comes once for each outcome of its discrete variables, as a case."""

    def __init__(
        self, program: Program, missing: frozenset[Input], n_rows: int, free: Sequence[Parameter]
    ) -> None:
        structure, plan = program.structure, Plan(n_rows, missing=missing)
        self.program, self.missing, self.n_rows = program, missing, n_rows
        draws, sites = unbound(program, plan), continuous(program)
        self.data, self.scope = draws.inputs, draws.scope
        self.fixed = [p for p in structure.parameters if p not in free]
        self.theta = self._bind_globals(free)
        self.n_outcomes, self.size = n_outcomes(program), size_of(sites)
        for q, value in outcomes([q for q in program.qs if q.site.discrete], plan).items():
            self.scope.values[q.site.value] = value
        parameters = structure.parameters.copy()
        self.joint = joint(structure, parameters, sites, program.scaling) if sites else None

    def _bind_globals(self, free: Sequence[Parameter]) -> Variable:
        qs = [gaussian.q for gaussian in self.program.gaussians.values()]
        sizes = [*(math.prod(q.shape) for q in qs), *(math.prod(p.shape) for p in free)]
        theta, ends = pt.tensor(shape=(sum(sizes),)), np.cumsum([0, *sizes]).tolist()
        parts = [theta[start:stop] for start, stop in itertools.pairwise(ends)]
        for p, part in zip(free, parts[len(qs) :]):
            self.scope.values[p.variable] = Value(part.reshape(p.shape), 0)
        for q, part in zip(qs, parts):
            bind(self.scope, q, Value(part.reshape((1, *q.shape)), 0))
        return theta

    def once(self) -> Variable:
        """The terms that belong to no row."""
        qs = [gaussian.q for gaussian in self.program.gaussians.values()]
        terms = [*likelihood(self.program.structure, (), False).values()]
        terms += [q.log_prior for q in qs]
        terms += [q.base for q in qs if isinstance(q.family, families.LogNormal)]
        return sum((self.scope.fill_one(x).tensor.sum() for x in terms), pt.constant(0.0))

    def anchors(self) -> list[Variable]:
        """Placeholders for where each case's search begins: a mean, and a root of its covariance.

        NaN in either stands for the usual start.
        """
        return [pt.tensor(shape=(None, *[self.size] * n)) for n in (1, 2)] if self.joint else []

    def solve(
        self, anchors: Sequence[Variable], skip: Variable | int = 0, is_linear: bool = False
    ) -> newton.Solution:
        assert self.joint is not None
        solved, many = self.joint, self.n_outcomes * newton.n_points(self.size)
        first = solved.start(self.scope, self.n_outcomes)
        mean, chol = (pt.switch(pt.isnan(x), usual, x) for x, usual in zip(anchors, first))
        return newton.solve(
            lambda x: solved.density(self.scope, self.missing, Value(x, many)),
            mean,
            chol,
            skip,
            is_linear,
        )

    def points(self, solution: newton.Solution, noise: Variable) -> Variable:
        """By (row, outcome, point, value), from standardized ones by (row, point, value)."""
        cases = (self.n_rows, self.n_outcomes, 1, self.size)
        chol = solution.chol.reshape((*cases, self.size))
        if self.size > newton.SMALL:
            return solution.mean.reshape(cases) + noise[:, None] @ chol[:, :, 0].mT
        return solution.mean.reshape(cases) + (chol * noise[:, None, :, None]).sum(axis=-1)

    def log_joint(self, solution: newton.Solution | None, points: Variable | None) -> Variable:
        """By (row, outcome, point), as a density of the standardized points."""
        structure, cases = self.program.structure, (self.n_rows, self.n_outcomes, -1)
        terms = [*likelihood(structure, self.missing, True).values()]
        terms += [site.log_density for site in structure.locals if site.discrete]
        own = set(continuous(self.program))
        apart = [term for term in terms if own.isdisjoint(structure.sites_of([term]))]
        total = pt.zeros((self.n_rows, self.n_outcomes, 1))
        for term in self.scope.fill(apart, self.n_outcomes):
            total = total + term.tensor.reshape(cases).sum(axis=2, keepdims=True)
        if self.joint is None or solution is None or points is None:
            return total
        flat = Value(points.reshape((-1, self.size)), self.n_outcomes * points.type.shape[2])
        volume = pt.log(families.diagonal(solution.chol)).sum(axis=1).reshape((*cases[:2], 1))
        total = total + volume + self.joint.density(self.scope, self.missing, flat).reshape(cases)
        return pt.switch(pt.isnan(total), -np.inf, total)
