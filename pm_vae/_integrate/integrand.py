"""A chunk's joint density at points around each row's posterior, given the global values."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph.stable import logsumexp
from pm_vae._integrate import newton
from pm_vae._integrate.density import RowDensity
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.rules import proposal_for_draws
from pm_vae._problem.chunks import Chunk, Chunker
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.outcomes import every_outcome, n_outcomes
from pm_vae._problem.scope import Value, batch_inputs, with_data
from pm_vae._problem.unconstrained import log_prior_at, size_of, unconstrained_shape, value_at


class Integrand:
    """The graphs that all kernels share. A row comes once for each case: an outcome in a mode.

    It keeps no rows and no weights, so that a kernel on it serves any integral of its problem.
    """

    def __init__(self, integral: Integral, n_rows: int) -> None:
        problem, layout = integral.problem, integral.layout
        self.structure = structure = problem.structure
        self.missing, self.n_rows = integral.rows.missing, n_rows
        self.chunker = Chunker(structure, problem.scaling, n_rows)
        self._data = batch_inputs(structure)
        self.scope = with_data(structure, self._data, n_rows, self.missing)
        self._fixed = [p for p in structure.parameters if p not in layout.estimates]

        self.theta = pt.tensor(shape=(layout.size,))
        self._global_priors: list[Variable] = []
        self._bind_globals(integral)
        self.n_cases = integral.n_cases
        self._n_modes = self.n_cases // n_outcomes(structure.discrete_locals)
        for site, value in every_outcome(structure.discrete_locals, n_rows, self._n_modes).items():
            self.scope.values[site.value] = value
        sites = structure.continuous_locals
        self.size = size_of(sites)
        self.density = RowDensity(structure, sites, problem.scaling) if sites else None

    def _bind_globals(self, integral: Integral) -> None:
        scope, layout = self.scope, integral.layout
        first = layout.n_variables
        for p in layout.estimates:
            last = first + math.prod(p.shape)
            scope.values[p.variable] = Value(self.theta[first:last].reshape(p.shape), 0)
            first = last
        first = 0
        for site in layout.variables:
            shape, last = unconstrained_shape(site), first + size_of([site])
            free = pt.tensor(shape=shape)
            part = pt.specify_shape(self.theta[first:last].reshape(shape), shape)
            scope.values[free] = Value(part, 0)
            scope.values[site.value] = scope.fill_one(value_at(site, free, site.transform))
            self._global_priors.append(log_prior_at(site, free, site.transform))
            first = last

    @property
    def weight_inputs(self) -> list[Variable]:
        """The parameters that are not among the global values."""
        return [p.variable for p in self._fixed]

    def weights_of(self, integral: Integral) -> list[np.ndarray]:
        return [integral.problem.weights[p.name] for p in self._fixed]

    @property
    def data_inputs(self) -> list[Variable]:
        return [self._data[item] for item in self.structure.model_inputs]

    def data_of(self, chunk: Chunk) -> list[np.ndarray]:
        return [chunk.values[item] for item in self.structure.model_inputs]

    def start_inputs(self) -> list[Variable]:
        """New placeholders for `Solutions.filled`."""
        if not self.size:
            return []
        return [pt.tensor(shape=(None, self.size)), pt.tensor(shape=(None, self.size, self.size))]

    def global_terms(self) -> Variable:
        """The sum of the terms that belong to no row."""
        terms = [*likelihood(self.structure, (), per_row=False).values(), *self._global_priors]
        return sum((self.scope.fill_one(x).tensor.sum() for x in terms), pt.constant(0.0))

    def solve(
        self, start: Sequence[Variable], skip: Variable | int = 0, is_linear: bool = False
    ) -> newton.Solution:
        """Each case's Gaussian. `skip` and `is_linear` are as for `newton.solve`."""
        density = self.density
        assert density is not None
        usual = density.start(self.scope, self.n_cases)
        mean, chol = (pt.switch(pt.isnan(x), default, x) for x, default in zip(start, usual))
        copies = self.n_cases * newton.n_points(self.size)

        def at(points: Variable) -> Variable:
            return density(self.scope, self.missing, Value(points, copies))

        return newton.solve(at, mean, chol, skip, is_linear)

    def points(self, solution: newton.Solution, noise: Variable) -> Variable:
        """Points by (row, case, point, value), from standardized ones by (row, point, value)."""
        cases = (self.n_rows, self.n_cases, 1, self.size)
        mean, chol = solution.mean.reshape(cases), solution.chol.reshape((*cases, self.size))
        if self.size > newton.LARGEST_WRITTEN_OUT:
            return mean + noise[:, None] @ chol[:, :, 0].mT
        return mean + (chol * noise[:, None, :, None]).sum(axis=-1)

    def log_joint(self, solution: newton.Solution | None, points: Variable | None) -> Variable:
        """The joint density by (row, case, point), as a density of the standardized points."""
        structure, cases = self.structure, (self.n_rows, self.n_cases, -1)
        terms = [*likelihood(structure, self.missing, per_row=True).values()]
        terms += [site.log_density for site in structure.discrete_locals]
        continuous = set(structure.continuous_locals)
        apart = [term for term in terms if continuous.isdisjoint(structure.sites_of([term]))]
        total = pt.zeros((self.n_rows, self.n_cases, 1))
        for term in self.scope.fill(apart, self.n_cases):
            total = total + term.tensor.reshape(cases).sum(axis=2, keepdims=True)
        if self.density is None or solution is None or points is None:
            return total
        flat = Value(points.reshape((-1, self.size)), self.n_cases * points.type.shape[2])
        volume = newton.log_volume(solution.chol).reshape((self.n_rows, self.n_cases, 1))
        total = total + volume + self.density(self.scope, self.missing, flat).reshape(cases)
        if self._n_modes > 1:
            total = total + self._log_shares(solution, points)
        return pt.switch(pt.isnan(total), -np.inf, total)

    def _log_shares(self, solution: newton.Solution, points: Variable) -> Variable:
        """The share of the density at each point that its own mode counts. The shares sum to 1."""
        n_modes, n_points = self._n_modes, points.type.shape[2]
        shape = (self.n_rows, 1, n_modes, self.n_cases // n_modes, 1, self.size)
        mean = solution.mean.reshape(shape)
        sd = pt.sqrt((solution.chol**2).sum(axis=2)).reshape(shape)
        own = points.reshape((self.n_rows, n_modes, 1, shape[3], n_points, self.size))
        # By (row, the point's mode, any mode, outcome, point).
        nearness = -(((own - mean) / sd) ** 2 / 2 + pt.log(sd)).sum(axis=-1)
        of_own = pt.stack([nearness[:, i, i] for i in range(n_modes)], axis=1)
        return (of_own - logsumexp(nearness, axis=2)).reshape((self.n_rows, self.n_cases, n_points))

    def proposed(self, solution: newton.Solution, uniform: Variable) -> tuple[Variable, Variable]:
        """Candidates for a draw, from uniform numbers by (row, point, value), and log weights."""
        noise, inverse_density = proposal_for_draws(uniform, self.size)
        points = self.points(solution, noise)
        log_proposal = -pt.log(inverse_density).sum(axis=2)[:, None]
        return points, self.log_joint(solution, points) - log_proposal
