"""A local variable that is a Markov chain, taken apart into its first steps and its transition.

A state is one step of the variable, with the rows first. A trace has the steps in front of that.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape

from pm_vae._base import compat
from pm_vae._graph import random, scan
from pm_vae._graph.recurrence import entry_of, recur
from pm_vae._graph.walk import inline, op_of, postorder, substitute
from pm_vae._model.densities import deterministic, log_density, robust

_WITH_A_SCALE = (pm.Normal, pm.Laplace, pm.StudentT, pm.Cauchy, pm.Logistic)


class Random(NamedTuple):
    """A random value: the axes of `graph` in this `order`, added to any `origin`.

    An axis that the order leaves out has length 1.
    """

    graph: Variable
    order: Sequence[int]
    origin: Variable | None = None

    @property
    def draw(self) -> Variable:
        found = self.graph.dimshuffle(*self.order)
        return found if self.origin is None else self.origin + found

    def log_density(self, value: Variable) -> Variable:
        """By element, or for a multivariate distribution with its last axis of length 1."""
        order = list(self.order)
        own = value if self.origin is None else value - self.origin
        own = own.dimshuffle(
            [order.index(i) if i in order else "x" for i in range(self.graph.ndim)]
        )
        if random.is_random(op_of(self.graph)):
            found = log_density(self.graph, own)
        else:
            with warnings.catch_warnings(action="ignore"):
                found = robust(deterministic(pm.logp(self.graph, own)))
        found = pt.shape_padright(found, own.ndim - found.ndim)
        dropped = [i for i in range(own.ndim) if i not in order]
        return pt.specify_broadcastable(found, *dropped).dimshuffle(order)

    @property
    def sources(self) -> list[Variable]:
        """The outermost random variables of the graph."""
        reached = postorder([self.graph], _unless_random)
        return [var for var in reached if random.is_random(op_of(var))]

    def _at(self, values: Sequence[Variable]) -> Variable:
        memo = {rv: pt.broadcast_to(x, _shape_of(rv)) for rv, x in zip(self.sources, values)}
        return deterministic(substitute([self.draw], memo)[0]).astype("float64")

    @property
    def centre(self) -> Variable:
        return self._at([_centre(rv) for rv in self.sources])

    @property
    def beside_centre(self) -> Variable | None:
        """The value at one scale from the centre, if the distribution has a scale."""
        sources = self.sources
        if len(sources) != 1 or not isinstance(op_of(sources[0]), _WITH_A_SCALE):
            return None
        return self._at([_centre(sources[0]) + random.params(sources[0])[-1]])


def _unless_random(var: Variable) -> Sequence[Variable]:
    return var.owner.inputs if var.owner and not random.is_random(op_of(var)) else ()


def _shape_of(rv: Variable) -> Variable:
    return random.undrawn(rv).shape


def _centre(rv: Variable) -> Variable:
    return random.params(rv)[0] if isinstance(op_of(rv), pm.Normal) else support_point(rv)


def by_row(term: Variable, kept: int = 1) -> Variable:
    """The sum over all but the first axes."""
    return term.sum(axis=list(range(kept, term.ndim))) if term.ndim > kept else term


@dataclass(frozen=True, eq=False)
class Chain:
    # Where the steps are in the variable's value, whose rows come first.
    axis: int
    n_steps: int
    # A placeholder for each earlier state that the transition may read, from the oldest on.
    past: list[Variable]
    transition: Random
    # What else changes from step to step: by placeholder, a sequence for the transitions.
    entries: dict[Variable, Variable]
    # The trace before the first transition. It is the variable's own first steps, or else given.
    first: Random | None
    given: Variable | None

    @property
    def has_normal_steps(self) -> bool:
        ops = filter(random.is_random, map(op_of, postorder([self.transition.graph])))
        return all(isinstance(op, pm.Normal | pm.MvNormal) for op in ops)

    @property
    def order(self) -> int:
        return len(self.past)

    @property
    def n_first(self) -> int:
        return 0 if self.first is None else self.order

    @cached_property
    def now(self) -> Variable:
        return self.past[0].type()

    @cached_property
    def step_drawn(self) -> Variable:
        return self.transition.draw

    @cached_property
    def log_transition(self) -> Variable:
        """The density of `now` given the placeholders, for each row."""
        return by_row(self.transition.log_density(self.now))

    def log_first(self, trace: Variable) -> Variable:
        """The density of the variable's own first steps, by (step, row)."""
        assert self.first is not None
        return by_row(self.first.log_density(trace[: self.order]), 2)

    def log_density(self, value: Variable) -> Variable:
        """Each step's density given those before it, by (row, step)."""
        trace = pt.moveaxis(value, self.axis, 0)
        whole = trace if self.given is None else pt.concatenate([self.given, trace])
        count = self.n_steps - self.n_first
        read = {x: whole[i : i + count] for i, x in enumerate([*self.past, self.now])}
        (found,) = recur(read | self.entries, {}, [self.log_transition])
        if self.first is not None:
            found = pt.concatenate([self.log_first(trace), found])
        return found.T


def _states(shape: tuple[int, ...], axis: int, count: int) -> list[Variable]:
    own = [length for i, length in enumerate(shape, start=1) if i != axis]
    return [pt.tensor(dtype="float64", shape=(None, *own)) for _ in range(count)]


def _of_walk(rv: Variable, shape: tuple[int, ...]) -> Chain | None:
    """PyMC has given both of a walk's distributions an axis of steps in front."""
    first, innovation, _ = rv.owner.inputs
    axis = rv.ndim - rv.owner.op.ndim_supp
    if first.ndim != rv.ndim or not axis:
        return None
    past = _states(shape, axis, 1)
    batch = tuple(past[0].shape)[:axis]
    step = change_dist_size(innovation, (1, *batch))
    transition = Random(step, range(1, rv.ndim), past[0])
    return Chain(axis, shape[axis - 1], past, transition, {}, Random(first, range(rv.ndim)), None)


def _of_scan(rv: Variable, shape: tuple[int, ...]) -> Chain | None:
    var = inline(rv.owner, rv.owner.inputs)[rv.index]
    # For each axis of the value, that of `var`.
    order, joined = list(range(rv.ndim)), None
    while not isinstance(op := op_of(var), Scan):
        if isinstance(op, DimShuffle) and op.is_transpose:
            order, var = [op.new_order[axis] for axis in order], var.owner.inputs[0]
        elif isinstance(op, Join) and joined is None:
            parts = compat.axis_and_operands(var.owner)[1]
            if len(parts) != 2:
                return None
            joined, var = Random(parts[0], order), parts[1]
        elif (
            isinstance(op, (SpecifyShape, *compat.GET_ITEM)) and var.owner.inputs[0].ndim == rv.ndim
        ):
            var = var.owner.inputs[0]
        else:
            return None
    given, axis = scan.parts(op, var.owner.inputs), order.index(0)
    has_others = given.lengths or not all(isinstance(x.type, RandomType) for x in given.states)
    if not axis or len(given.buffers) != 1 or has_others or op.info.as_while:
        return None

    (taps,) = scan.taps(op)
    past = _states(shape, axis, -min(taps))
    of_state = [own - 1 for own in order if own]
    read = [past[tap].transpose(*np.argsort(of_state)) for tap in taps]
    count = shape[axis - 1] - (len(past) if joined else 0)
    entries = {entry_of(x): random.undrawn(x[:count]) for x in given.sequences}
    # PyMC takes shapes from the distribution of the first steps.
    fixed = list(map(random.undrawn, given.fixed))
    step = inline(var.owner, [*entries, *read, *given.states, *fixed])[0]
    of_trace = [axis, *(i for i in range(rv.ndim) if i != axis)]
    first = start = None
    if joined:
        first = Random(joined.graph, [joined.order[i] for i in of_trace])
    else:
        start = given.buffers[0][: len(past)].transpose([order[i] for i in of_trace])
        start = start.astype("float64")
    transition = Random(step, of_state)
    if not transition.sources or (start is not None and Random(start, ()).sources):
        return None
    return Chain(axis, shape[axis - 1], past, transition, entries, first, start)


def chain_of(rv: Variable, shape: tuple[int, ...]) -> Chain | None:
    """None unless this is a continuous Markov chain. `shape` leaves out the rows."""
    op = op_of(rv)
    if "float" not in rv.dtype or not shape:
        return None
    if isinstance(op, RandomWalkRV):
        return _of_walk(rv, shape)
    if isinstance(op, AutoRegressiveRV | EulerMaruyamaRV) or random.is_derived(op):
        return _of_scan(rv, shape)
    return None
