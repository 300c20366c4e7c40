"""A model as it is written, and the order in which its rungs are tried."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.tensor.random.type import RandomType

from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import leaves
from pm_vae._marginal.method import obstacle
from pm_vae._marginal.progress import Progress
from pm_vae._marginal.run import Run
from pm_vae._model.parameters import Parameter, Parameters
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._whole import samplers
from pm_vae._whole.groups import Sampled
from pm_vae._whole.joint import Joint


@dataclass(frozen=True)
class Limits:
    """When reweighting the global values is not worth a try, or not the first one.

    Attributes
    ----------
    many_values
        More global values than this are mostly effects, which the sparse rung takes faster.
    few_values, observations_per_value
        Beyond the first, the posterior is near a Gaussian only with so many observations for each.
    """

    many_values: int = 30
    few_values: int = 8
    observations_per_value: int = 20


LIMITS = Limits()


def holds_its_data(model: pm.Model) -> bool:
    """Whether the model has all its observations, and no minibatch of them."""
    observed = leaves(model.rvs_to_values[rv] for rv in model.observed_RVs)
    has_minibatch = any(isinstance(x.type, RandomType) for x in observed)
    return not has_minibatch and not any(x is not None for x in model.rvs_to_total_sizes.values())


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

    @cached_property
    def estimates(self) -> list[Parameter]:
        """The point estimates and weights, which these rungs hold where they are."""
        found = Parameters()
        found.find(leaves([*self.model.basic_RVs, *self.model.potentials]))
        return list(found)

    @property
    def is_continuous(self) -> bool:
        return not self.model.discrete_value_vars

    @cached_property
    def _sparse(self) -> Sampled | None:
        if not (self.is_continuous and self.may_use_jax):
            return None
        # Numba and JAX take a while to import.
        from pm_vae._whole import sparse

        try:
            with self.progress() as progress:
                return sparse.sample(
                    Joint.of(self.model, self.run.seed), self.names, self.run, progress
                )
        except Refusal:
            return None

    def answers_unread(self) -> bool:
        """Whether the sparse rung has taken a model that no rows would leave few global values."""
        try:
            with blaming("the model"):
                count = _n_beside_the_largest_factor(self.model.free_RVs)
        except Refusal:
            return False
        return count > LIMITS.many_values and self._sparse is not None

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
        return layout.size > LIMITS.many_values and self._sparse is not None

    def sample(self) -> Sampled:
        if self._sparse is not None:
            return self._sparse
        with self.progress() as progress:
            sampler = "NUTS" if self.is_continuous else "PyMC's samplers"
            progress.stage(f"{sampler}, on the model as it is written")
        return samplers.sample(self.model, self.names, self.run, self.others)
