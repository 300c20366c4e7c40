"""Values of the free variables for one batch: drawn from q, or given."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._base.validate import one_of
from pm_vae._model.structure import Input, Observations, Site
from pm_vae._problem.outcomes import every_outcome
from pm_vae._problem.scope import Scope, Value, batch_inputs, with_data
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.shaped import ShapedNoise
from pm_vae._q.shift import shifted

# Open-ended noise is made in runs of this length.
_RUN = 16

# For some local q, an amount for each row by which to move each of its parameters.
Offsets = Mapping[Q, Sequence[Variable]]


@dataclass(frozen=True, eq=False)
class NoiseInput:
    """Standard "normal" or "uniform" numbers: `shape` of them for each draw."""

    variable: Variable
    kind: str
    shape: tuple[int, ...]
    per_row: bool
    name: str
    # Whether training takes it in antithetic pairs.
    paired: bool
    # For a calibrated global variable: the draws, of which a key picks one for all variables.
    table: np.ndarray | None
    # Whether its first numbers are the same however many follow, as a series' padding asks.
    is_open_ended: bool = False

    def stacked(self) -> "NoiseInput":
        """The same noise with another axis in front."""
        variable = pt.tensor(dtype="float64", shape=(None, *self.variable.type.shape))
        return replace(self, variable=variable)

    def draw(self, keys: np.ndarray) -> np.ndarray:
        """One draw for each key."""
        if self.table is not None:
            return self.table[keys % np.uint64(len(self.table))].reshape(*keys.shape, *self.shape)
        generate = hashed.normal if self.kind == "normal" else hashed.uniform
        own, count = hashed.key(keys, self.name), math.prod(self.shape)
        if self.is_open_ended:
            runs = hashed.key(own[..., None], np.arange(math.ceil(count / _RUN)))
            values = generate(runs, _RUN).reshape(*keys.shape, -1)[..., :count]
        else:
            values = generate(own, count)
        return values.reshape(*keys.shape, *self.shape)


@dataclass(frozen=True)
class Plan:
    batch_size: int
    n_draws: int = 1
    # Inputs that may hold NaN.
    missing: frozenset[Input] = frozenset()
    # Whether discrete variables with few outcomes take each of them, rather than a draw.
    enumerate: bool = True
    # Whether a joint q is solved for, rather than left at its start.
    solve: bool = True
    dropout: bool = False


@dataclass(frozen=True, eq=False)
class Draws:
    """A value for every placeholder in the program's templates, which `Terms` then scores."""

    program: Program
    plan: Plan
    inputs: dict[Input, Variable]
    scope: Scope
    offsets: Offsets
    noise: list[NoiseInput] = field(default_factory=list)
    # Each q's log-density at its own draw, where drawing gave that at no cost.
    log_q: dict[Q, Variable] = field(default_factory=dict)
    # Of a joint q, by placeholder.
    solution: dict[Variable, Value] = field(default_factory=dict)

    @property
    def enumerated(self) -> list[Q]:
        return self.program.enumerable if self.plan.enumerate else []

    def base(self, q: Q) -> Value:
        return self.scope.values[q.base]

    def value(self, site: Site) -> Value:
        return self.scope.values[site.value]

    def arrange(self, value: Value, within: Observations | None = None) -> Variable:
        """A value with the axes (row or observation, draw, outcome) in front of its own."""
        plan, x = self.plan, value.tensor
        draws = plan.n_draws if value.copies > 1 else 1
        rest = [x.type.shape[axis] or x.shape[axis] for axis in range(1, x.ndim)]
        length = x.shape[0] // value.copies if within else plan.batch_size
        return x.reshape((length, draws, value.copies // draws, *rest))

    def fixed_noise(self, label: str) -> dict[Variable, np.ndarray]:
        """Numbers for the noise that depend on nothing but `label`."""
        counts = {True: self.plan.batch_size * self.plan.n_draws, False: 1}
        return {
            x.variable: x.draw(hashed.key(label, np.arange(counts[x.per_row]))) for x in self.noise
        }

    def detached(self) -> "Draws":
        """The same values, of which the continuous local ones pass no gradient on."""
        copy = unbound(self.program, self.plan, self.inputs, self.offsets)
        copy = replace(copy, noise=self.noise, solution=self.solution)
        copy.scope.dropout = self.scope.dropout

        def base_of(q: Q) -> Value:
            base, copies = self.base(q)
            return Value(disconnected_grad(base) if q.has_path else base, copies)

        copy.bind_all(self.program.qs, base_of)
        return copy

    def bind_all(self, qs: Sequence[Q], base_of: Callable[[Q], Value]) -> None:
        """Give each variable its value. One that is shaped may read the noise of later ones."""
        shaped = [q for q in qs if isinstance(q, ShapedNoise)]
        for noise in shaped:
            self._bind_parameters(noise)
            self.scope.values[noise.base] = base_of(noise)
        for q in qs:
            if isinstance(q, ShapedNoise):
                shaping = q.shaping
                once = shaping.once if self.plan.solve else shaping.unsolved or shaping.once
                self.scope.values.update(zip(once, self.scope.fill(list(once.values()), 1)))
            else:
                self._bind_parameters(q)
                self.scope.values[q.base] = base_of(q)
            self.scope.values[q.site.value] = self.scope.fill_one(q.value)

    def _dropout_mask(self, marker: Variable) -> Variable:
        """One for each row, which all of its draws share."""
        rate, shape = marker.tag.pm_vae_dropout
        variable, name = pt.tensor(shape=(None, *shape)), f"dropout/{len(self.noise)}"
        self.noise.append(NoiseInput(variable, "uniform", shape, True, name, False, None))
        return (variable[:: self.plan.n_draws] >= rate) / (1 - rate)

    def _bind_parameters(self, q: Q) -> None:
        scope, params, joint = self.scope, q.params, self.program.joint
        if joint and q in self.program.solved:
            if not self.solution:
                missing = self.plan.missing if self.plan.solve else None
                self.solution.update(joint.solved(scope, missing))
            scope.values.update(self.solution)
        for placeholder, template in q.hoisted.items():
            scope.values[placeholder] = scope.fill_one(template)
        if q in self.offsets:
            placeholders = [slot.type() for slot in q.slots]
            scope.values.update((p, Value(x, 1)) for p, x in zip(placeholders, self.offsets[q]))
            params = shifted(q.family, params, placeholders)
        scope.values.update(zip(q.slots, scope.fill(params, at_least=q.site.per_row)))

    def _draw(self, q: Q) -> Value:
        site, scope, numbers = q.site, self.scope, itertools.count()
        own_copies = self.plan.n_draws * site.per_row
        params = scope.fill(q.slots, at_least=own_copies)
        copies, paired = params[0].copies, q in self.program.solved

        table = self.program.table(site)

        def noise(kind: str, *extra: int) -> Variable:
            shape, name = (*q.shape, *extra), f"{site.name}/{next(numbers)}"
            variable = pt.tensor(dtype="float64", shape=(None, *shape))
            kind = one_of("The kind of noise", kind, ("normal", "uniform"))
            made = NoiseInput(variable, kind, shape, site.per_row, name, paired, table)
            self.noise.append(replace(made, is_open_ended=isinstance(q, ShapedNoise)))
            return scope.lift(Value(variable, own_copies), copies)

        base, log_density = q.family.draw([param.tensor for param in params], noise)
        if log_density is not None:
            self.log_q[q] = q.trainable(log_density)
        return Value(q.trainable(base), copies)


def unbound(
    program: Program,
    plan: Plan,
    inputs: dict[Input, Variable] | None = None,
    offsets: Offsets | None = None,
) -> Draws:
    """Draws in which only the data has its values so far."""
    inputs = inputs or batch_inputs(program.structure)
    scope = with_data(program.structure, inputs, plan.batch_size, plan.missing)
    return Draws(program, plan, inputs, scope, offsets or {})


def draw(program: Program, plan: Plan, offsets: Offsets | None = None) -> Draws:
    """Draws from q, as functions of the weights, the data and the noise."""
    draws = unbound(program, plan, None, offsets)
    draws.scope.dropout = cache(draws._dropout_mask) if plan.dropout else None
    listed = every_outcome([q.site for q in draws.enumerated], plan.batch_size, plan.n_draws)
    draws.bind_all(program.qs, lambda q: listed[q.site] if q.site in listed else draws._draw(q))
    return draws


def draw_globals(program: Program, plan: Plan) -> Draws:
    """Draws in which the local variables have no values yet."""
    draws = unbound(program, plan)
    draws.bind_all([q for q in program.qs if not q.site.per_row], draws._draw)
    return draws


def given(program: Program, plan: Plan, values: Mapping[Site, Variable]) -> Draws:
    """Any values of the free variables, each on its own scale, in place of draws from q.

    A local variable has `plan.n_draws` consecutive entries for each row along its first axis.
    """
    draws = unbound(program, replace(plan, enumerate=False))
    for site, value in values.items():
        draws.scope.values[site.value] = Value(value, plan.n_draws * site.per_row)
    for q in program.qs:
        draws._bind_parameters(q)
        draws.scope.values[q.base] = draws.scope.fill_one(q.base_of_value)
    return draws
