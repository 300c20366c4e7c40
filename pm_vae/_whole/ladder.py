"""A model as it is written, and the order in which its rungs are tried."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
from pymc.data import MinibatchOp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable

from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import leaves, op_of, postorder
from pm_vae._marginal.method import obstacle
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.parameters import Parameter, Parameters
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._problem.unconstrained import size_of
from pm_vae._whole import samplers
from pm_vae._whole.costs import Overrun
from pm_vae._whole.groups import Sampled
from pm_vae._whole.joint import Joint

if TYPE_CHECKING:
    from pm_vae._whole.estimates import Estimates


@dataclass(frozen=True)
class Limits:
    """When reweighting the global values is not worth a try, or not the first one.

    Attributes
    ----------
    many_values
        More global values than this are mostly effects, which the sparse rung takes faster.
    large_rows
        With more values than this in a row, a lattice takes more than the sparse rung does.
    few_values, observations_per_value
        Beyond the first, the posterior is near a Gaussian only with so many observations for each.
    patience
        Where NUTS has failed too, the sparse rung gets so many times the budget that it overran.
    """

    many_values: int = 30
    large_rows: int = 3
    few_values: int = 8
    observations_per_value: int = 20
    patience: float = 10


LIMITS = Limits()


def holds_its_data(model: pm.Model) -> bool:
    """Whether the model has all its observations, and no minibatch of them."""
    graphs = [*model.basic_RVs, *model.potentials, *model.rvs_to_values.values()]
    ops = map(op_of, postorder(graphs))
    return not any(isinstance(op, MinibatchOp | MinibatchRandomVariable) for op in ops)


def _n_beside_the_largest_factor(variables: Sequence[Variable]) -> int:
    """The fewest values that stay global, whichever first axis the rows run along."""
    reader, sizes = ShapeReader({}), Counter[tuple[int, ...]]()
    for variable in variables:
        shape = reader.shape(variable)
        sizes[shape[:1]] += math.prod(shape)
    return sizes.total() - max((size for axis, size in sizes.items() if axis), default=0)


@dataclass(eq=False)
class Whole:
    """`names` are the variables to draw, and `others` the top rung's arguments of ``pm.sample``."""

    model: pm.Model
    names: Sequence[str]
    run: Run
    progress: Callable[[], Progress]
    others: Mapping[str, object] = field(default_factory=dict)
    may_use_jax: bool = True
    estimates: "Estimates | None" = None

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The point estimates and weights, which these rungs hold where they are."""
        found = Parameters()
        found.find(leaves([*self.model.basic_RVs, *self.model.potentials]))
        return list(found)

    @property
    def is_ready(self) -> bool:
        """Whether any point estimates are known, so that these rungs can take the model."""
        return not self.parameters or self.estimates is not None

    def finds_estimates(self, must_be_exact: bool) -> bool:
        """Try the sparse rung for the point estimates, and put those into the model."""
        if self.is_ready or not (self.is_continuous and self.may_use_jax):
            return self.is_ready
        from pm_vae._whole import sparse

        with suppress(Refusal), self.progress() as progress:
            joint = Joint.of(self.model, self.run.seed, self.parameters)
            self.estimates = sparse.estimate(joint, self.run, progress, must_be_exact)
            for p in self.parameters:
                p.origin.set_value(np.array(self.estimates.weights[p.name], p.origin.dtype))
        return self.is_ready

    @property
    def is_continuous(self) -> bool:
        return not self.model.discrete_value_vars

    def _by_sparse_gaussian(self, patience: float) -> Sampled | Refusal:
        if not (self.is_continuous and self.may_use_jax):
            return Refusal("The sparse rung needs JAX, and continuous variables.")
        # Numba and JAX take a while to import.
        from pm_vae._whole import sparse

        try:
            with self.progress() as progress:
                joint = Joint.of(self.model, self.run.seed)
                return sparse.sample(joint, self.names, self.run, progress, patience)
        except Refusal as reason:
            return reason.with_traceback(None)

    @cached_property
    def _sparse(self) -> Sampled | Refusal:
        return self._by_sparse_gaussian(patience=1)

    def answers_unread(self) -> bool:
        """Whether the sparse rung has taken a model that no rows would leave few global values."""
        try:
            with blaming("the model"):
                count = _n_beside_the_largest_factor(self.model.free_RVs)
        except Refusal:
            return False
        return count > LIMITS.many_values and isinstance(self._sparse, Sampled)

    def goes_first(self, problem: Problem) -> bool:
        """Whether integrating out the problem's rows is impossible, or not worth a try."""
        layout = Layout.of(problem)
        if obstacle(problem, layout):
            return True
        if not self.is_continuous:
            return False
        n_observations = problem.n_train * problem.row_width
        if layout.size > max(LIMITS.few_values, n_observations / LIMITS.observations_per_value):
            return True
        has_large_rows = size_of(problem.structure.continuous_locals) > LIMITS.large_rows
        return (layout.size > LIMITS.many_values or has_large_rows) and isinstance(
            self._sparse, Sampled
        )

    def _drawn(self) -> Sampled:
        if isinstance(self._sparse, Sampled):
            return self._sparse
        with self.progress() as progress:
            sampler = "NUTS" if self.is_continuous else "PyMC's samplers"
            progress.stage(f"{sampler}, on the model as it is written")
        found = samplers.sample(self.model, self.names, self.run, self.others, self.may_use_jax)
        has_failed = found.calibration.warnings and math.isfinite(found.calibration.effective_size)
        if has_failed and isinstance(self._sparse, Overrun):
            again = self._by_sparse_gaussian(LIMITS.patience)
            return again if isinstance(again, Sampled) else found
        return found

    def sample(self) -> Sampled:
        found = self._drawn()
        if self.estimates is None:
            return found
        warnings = found.calibration.warnings + self.estimates.warnings
        checks = replace(
            found.calibration, warnings=warnings, standard_errors=self.estimates.errors
        )
        return found._replace(calibration=checks)
