"""A model's joint log density, as a graph of all its free variables on the unconstrained scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.random.type import RandomType

from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.linear import descendants
from pm_vae._graph.walk import inline, inputs_of, op_of, postorder, reapply, substitute
from pm_vae._model.densities import deterministic, robust
from pm_vae._model.parameters import Parameter, first_weights
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._whole.holes import observed_part


def _inlined(outputs: Sequence[Variable]) -> list[Variable]:
    def build(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, OpFromGraph) and not random.is_random(node.op):
            return _inlined(inline(node, inputs))
        return reapply(node, inputs)

    return substitute(outputs, {}, build)


def _chosen_first(choice: Variable, one: Variable, other: Variable) -> Variable:
    """A switch between two values of one function, as that function of a switch."""
    op = op_of(one)
    if isinstance(op, ps.Neg | ps.Softplus) and op == op_of(other):
        return one.owner.op(_chosen_first(choice, one.owner.inputs[0], other.owner.inputs[0]))
    return pt.switch(choice, one, other)


def _is_in_range(node: Apply, inputs: list[Variable]) -> bool:
    """Whether a node only asks if a sigmoid is at least 0, or at most 1."""
    op = op_of(node.outputs[0])
    if not isinstance(op, ps.GE | ps.LE):
        return False
    low, high = inputs if isinstance(op, ps.LE) else inputs[::-1]
    if isinstance(op_of(high), ps.Sigmoid):
        return stable.equals(low, 0)
    return isinstance(op_of(low), ps.Sigmoid) and stable.equals(high, 1)


def _cheaper(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """PyMC's density of a binary outcome takes three exponentials, where one is enough."""
    if isinstance(op_of(node.outputs[0]), ps.Switch):
        return [_chosen_first(*inputs)]
    if _is_in_range(node, inputs):
        return [pt.ones_like(inputs[0], "bool")]
    return reapply(node, inputs)


def _start(model: pm.Model, seed: int) -> dict[Variable, np.ndarray]:
    graphs = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        jitter_rvs=set(),
        return_transformed=True,
    )
    rng = np.random.default_rng(seed)
    generators = {
        x: rng for x in postorder(graphs) if isinstance(x.type, RandomType) and not x.owner
    }
    values = Interpreter(generators)(graphs)
    return {model.rvs_to_values[rv]: np.asarray(x) for rv, x in zip(model.free_RVs, values)}


@dataclass(frozen=True, eq=False)
class Joint:
    model: pm.Model
    # Where each of PyMC's value variables starts.
    start: dict[Variable, np.ndarray]
    log_density: Variable
    # Whether every distribution has valid parameters. Elsewhere the density is zero.
    is_valid: Variable
    # Any point estimates that count among the variables of `start`.
    estimates: Mapping[Variable, Parameter]

    @classmethod
    def of(
        cls,
        model: pm.Model,
        seed: int,
        estimates: Sequence[Parameter] = (),
        may_be_discrete: bool = False,
    ) -> "Joint":
        """A model that has no such graph, or none that is finite at its start, is refused."""
        for value in model.value_vars:
            is_taken = value.dtype == "float64" or (may_be_discrete and "int" in value.dtype)
            if not (isinstance(value.type, pt.TensorType) and is_taken):
                raise Refusal(f"{value.name!r} is not an array of float64.")
        with blaming("the model"):
            (declared,) = _inlined([observed_part(model).logp()])
            checks = [x for x in postorder([declared]) if isinstance(op_of(x), CheckParameterValue)]
            conditions = [condition for x in checks for condition in x.owner.inputs[1:]]
            is_valid = deterministic(pt.all([np.array(True), *conditions]))
            (log_density,) = _inlined([robust(deterministic(declared))])
            log_density, is_valid = substitute([log_density, is_valid], {}, _cheaper)
            weights, by_variable = first_weights(estimates, seed), {p.origin: p for p in estimates}
            start = _start(model, seed) | {p.origin: weights[p.name] for p in estimates}
            joint = cls(model, start, log_density, is_valid, by_variable)
            if not np.isfinite(joint.at_start.value(log_density)):
                raise Refusal("The model's log density is not finite at its start.")
        return joint

    @cached_property
    def at_start(self) -> Interpreter:
        """The values of the graph's variables there, which tell their shapes."""
        return Interpreter(self.start)

    def fixed_parts(self, outputs: Sequence[Variable]) -> dict[Variable, np.ndarray]:
        """The values of all that the outputs compute from data alone."""
        varying = descendants(outputs, self.start)
        read = {x for var in varying for x in inputs_of(var) if x.owner and x not in varying}
        return {x: self.at_start.value(x) for x in read}

    def size_of(self, variables: Sequence[Variable]) -> int:
        return sum(self.start[x].size for x in variables)

    def flat_start(self, variables: Sequence[Variable]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(self.start[x].ravel() for x in variables)])

    def places(self, variables: Sequence[Variable]) -> dict[Variable, slice]:
        """Where each of some variables lies in a vector of them all."""
        ends = np.cumsum([math.prod(self.start[x].shape) for x in variables], dtype=int).tolist()
        return dict(zip(variables, map(slice, [0, *ends], ends)))

    def transform_of(self, variable: Variable) -> str:
        """The name of a value variable's transform, which is empty if it has none."""
        if variable in self.estimates:
            return getattr(self.estimates[variable].declaration.transform, "name", "")
        return getattr(self.model.rvs_to_transforms[self.model.values_to_rvs[variable]], "name", "")

    def is_bounded(self, variable: Variable) -> bool:
        """Whether it is a logarithm or the like. Two transforms only rearrange a set of effects."""
        return self.transform_of(variable) not in ("", "zerosum", "ordered")
