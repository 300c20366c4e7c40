"""Draws from q for one batch, and every log-density at them.

Terms of rows keep the axes (row, draw, outcome), where the last runs over the joint values of the
discrete variables that are summed out. An axis on which a term does not depend has length 1.
Objectives and diagnostics are reductions of these terms.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae import _noise
from pm_vae._graph.stable import logsumexp
from pm_vae._graph.walk import substitute
from pm_vae._model.densities import deterministic
from pm_vae._model.structure import Input, Site
from pm_vae._model.support import support_of
from pm_vae._q.program import Program
from pm_vae._q.proposal import Proposal
from pm_vae._q.scope import Scope, Value
from pm_vae._q.shift import shifted


@dataclass(frozen=True, eq=False)
class NoiseInput:
    """Standard "normal" or "uniform" numbers: `shape` of them for each draw."""

    variable: Variable
    kind: str
    shape: tuple[int, ...]
    per_row: bool
    name: str

    def stacked(self) -> "NoiseInput":
        """The same noise with another axis in front."""
        variable = pt.tensor(dtype="float64", shape=(None, *self.variable.type.shape))
        return replace(self, variable=variable)

    def draw(self, keys: np.ndarray) -> np.ndarray:
        """One draw for each key."""
        generate = _noise.normal if self.kind == "normal" else _noise.uniform
        values = generate(_noise.key(keys, self.name), math.prod(self.shape))
        return values.reshape(*keys.shape, *self.shape)


@dataclass(frozen=True)
class Plan:
    """How to draw."""

    batch_size: int
    n_draws: int = 1
    # Inputs that may hold NaN.
    missing: frozenset[Input] = frozenset()
    # The variables whose KL is taken in closed form.
    closed_form: frozenset[Proposal] = frozenset()
    enumerate: bool = True
    # Whether log q reaches the weights only through the draws, as in sticking the landing.
    path_only: bool = False
    # Whether each row's q can be moved by offsets, which are further inputs.
    offsets: bool = False


class Terms:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.structure, self.plan = program, program.structure, plan
        self.noise: list[NoiseInput] = []
        self.offsets: dict[Proposal, list[Variable]] = {}
        self.inputs = {item: item.variable.type(item.name) for item in self.structure.inputs}
        self.enumerated = program.enumerable if plan.enumerate else []
        self.outcomes = self._outcomes()
        self.n_outcomes = len(next(iter(self.outcomes.values()), [0]))
        self.zeros = pt.zeros((plan.batch_size, plan.n_draws, 1))
        self.bases: dict[Proposal, Value] = {}
        self._drawn_densities: dict[Proposal, Variable] = {}
        self.scope = self._new_scope()
        for proposal in program.proposals:
            self._bind_parameters(proposal)
            self.bases[proposal] = self._draw(proposal)
            self._bind_value(proposal)

    def detach_draws(self) -> dict[Proposal, Variable]:
        """Make the terms functions of local draws that pass no gradient on.

        Returns the draws that do. Call it before asking for any term.
        """
        live = {
            proposal: base.tensor
            for proposal, base in self.bases.items()
            if proposal.site.per_row and not proposal.site.discrete
        }
        self.scope = self._new_scope()
        for proposal, base in self.bases.items():
            if proposal in live:
                self.bases[proposal] = Value(disconnected_grad(base.tensor), base.copies)
            self._bind_parameters(proposal)
            self._bind_value(proposal)
        return live

    def _new_scope(self) -> Scope:
        scope = Scope(self.structure.n_rows, self.plan.batch_size)
        for item, x in self.inputs.items():
            scope.missing[item.variable] = None
            if item in self.plan.missing:
                mask = scope.missing[item.variable] = pt.tensor(dtype="bool", shape=x.type.shape)
                scope.values[mask] = Value(pt.isnan(x), 1)
                x = pt.switch(pt.isnan(x), 0.0, x)
            scope.values[item.variable] = Value(x, 1)
        for site in self.structure.observed:
            scope.values[site.value] = scope.fill_one(site.observed, at_least=site.per_row)
        return scope

    def _outcomes(self) -> dict[Proposal, np.ndarray]:
        sizes = [p.n_outcomes for p in self.enumerated for _ in range(p.site.size)]
        table = np.array(list(itertools.product(*map(range, sizes))))
        columns = np.split(table, np.cumsum([p.site.size for p in self.enumerated]), axis=1)
        return {p: part.reshape(-1, *p.shape) for p, part in zip(self.enumerated, columns)}

    def _bind_parameters(self, proposal: Proposal) -> None:
        scope, per_row = self.scope, proposal.site.per_row
        for placeholder, template in proposal.hoisted.items():
            scope.values[placeholder] = scope.fill_one(template)
        params = proposal.params
        if self.plan.offsets and per_row:
            offsets = self.offsets.setdefault(proposal, [slot.type() for slot in proposal.slots])
            placeholders = [offset.type() for offset in offsets]
            scope.values.update((p, Value(offset, 1)) for p, offset in zip(placeholders, offsets))
            params = shifted(proposal.family, params, placeholders)
        scope.values.update(zip(proposal.slots, scope.fill(params, at_least=per_row)))

    def _draw(self, proposal: Proposal) -> Value:
        plan, site, scope = self.plan, proposal.site, self.scope
        if proposal in self.outcomes:
            table = self.outcomes[proposal]
            tiled = pt.broadcast_to(table, (plan.batch_size * plan.n_draws, *table.shape))
            return Value(tiled.reshape((-1, *proposal.shape)), plan.n_draws * self.n_outcomes)
        params = scope.fill(proposal.slots, at_least=plan.n_draws * site.per_row)
        copies = params[0].copies

        def noise(kind: str, *extra: int) -> Variable:
            shape = (*proposal.shape, *extra)
            variable = pt.tensor(dtype="float64", shape=(None, *shape))
            count = sum(item.name.startswith(f"{site.name}/") for item in self.noise)
            self.noise.append(
                NoiseInput(variable, kind, shape, site.per_row, f"{site.name}/{count}")
            )
            return scope.lift(Value(variable, plan.n_draws * site.per_row), copies)

        base, log_density = proposal.family.draw([param.tensor for param in params], noise)
        if log_density is not None:
            self._drawn_densities[proposal] = log_density
        return Value(base, copies)

    def _bind_value(self, proposal: Proposal) -> None:
        self.scope.values[proposal.base] = self.bases[proposal]
        self.scope.values[proposal.site.value] = self.scope.fill_one(proposal.value)

    def arrange(self, value: Value) -> Variable:
        """A value with the axes (row, draw, outcome) in front of its own."""
        plan, x = self.plan, value.tensor
        draws = plan.n_draws if value.copies > 1 else 1
        rest = [x.type.shape[axis] or x.shape[axis] for axis in range(1, x.ndim)]
        return x.reshape((plan.batch_size, draws, value.copies // draws, *rest))

    def _elements(self, value: Value) -> Variable:
        """A term with all its elements along one last axis."""
        if not value.copies:
            return value.tensor.ravel()
        flat = value.tensor.reshape((self.plan.batch_size * value.copies, -1))
        return self.arrange(Value(flat, value.copies))

    def log_q(self, proposal: Proposal) -> Value:
        base = self.bases[proposal]
        if self.plan.path_only and not proposal.site.discrete:
            density = self.scope.fill_one(proposal.log_density)
            memo = {p.variable: disconnected_grad(p.variable) for p in self.structure.parameters}
            # A local q's dependence on the local draws before it is part of the path.
            memo.update(
                (drawn.tensor, drawn.tensor)
                for other, drawn in self.bases.items()
                if other.site.per_row == proposal.site.per_row
            )
            return Value(substitute([density.tensor], memo)[0], density.copies)
        if proposal in self._drawn_densities:
            return Value(self._drawn_densities[proposal], base.copies)
        return self.scope.fill_one(proposal.log_density)

    @cached_property
    def kl(self) -> dict[Proposal, Variable]:
        """log q - log prior, or its expectation. The last axis has each dimension's share if both
        densities split by dimension, and otherwise the total."""
        result = {}
        for proposal in self.program.proposals:
            if proposal in self.plan.closed_form:
                result[proposal] = self._elements(self.scope.fill_one(proposal.closed_form_kl))
                continue
            q = self._elements(self.log_q(proposal))
            p = self._elements(self.scope.fill_one(proposal.log_prior))
            if not self.splits(proposal):
                q, p = q.sum(axis=-1, keepdims=True), p.sum(axis=-1, keepdims=True)
            result[proposal] = q - p
        return result

    @staticmethod
    def splits(proposal: Proposal) -> bool:
        site = proposal.site
        same_size = math.prod(proposal.shape) == site.size
        return same_size and proposal.log_prior.ndim == site.value.ndim

    @cached_property
    def likelihood(self) -> dict[str, Variable]:
        """The log-likelihood of each observed variable, and each potential, for the rows."""
        return self._likelihood(per_row=True)

    @cached_property
    def global_likelihood(self) -> dict[str, Variable]:
        return self._likelihood(per_row=False)

    def _likelihood(self, per_row: bool) -> dict[str, Variable]:
        templates = {
            s.name: self._observed(s) for s in self.structure.observed if s.per_row == per_row
        }
        templates.update(
            (p.name, p.value) for p in self.structure.potentials if p.per_row == per_row
        )
        return {
            name: self._elements(self.scope.fill_one(template, at_least=per_row)).sum(axis=-1)
            for name, template in templates.items()
        }

    def _observed(self, site: Site) -> Variable:
        if not any(site.observed is item.variable for item in self.plan.missing):
            return site.log_density
        missing = pt.isnan(site.observed)
        density = site.log_density
        if support_of(site.rv).kind not in ("binary", "categories"):
            # A stand-in inside the support keeps the gradient finite where it is then dropped.
            filler = disconnected_grad(deterministic(support_point(site.rv)).astype("float64"))
            (density,) = substitute([density], {site.value: pt.switch(missing, filler, site.value)})
        return pt.switch(missing, 0.0, density)

    def log_q_of(self, proposals: Collection[Proposal]) -> Variable:
        """The joint log q of some discrete variables."""
        return total({p: self._elements(self.log_q(p)).sum(axis=-1) for p in proposals})

    @cached_property
    def log_outcome_weights(self) -> Variable:
        return self.log_q_of(self.enumerated)

    def expectation(self, term: Variable) -> Variable:
        """A term summed over the outcomes with their probabilities, which drops that axis."""
        if not self.enumerated:
            return term[:, :, 0]
        weights = pt.exp(self.log_outcome_weights)
        return (pt.shape_padright(weights, term.ndim - 3) * term).sum(axis=2)

    @cached_property
    def local_kl(self) -> dict[str, Variable]:
        return {p.site.name: kl.sum(axis=-1) for p, kl in self.kl.items() if p.site.per_row}

    @cached_property
    def global_kl(self) -> dict[str, Variable]:
        return {p.site.name: kl.sum() for p, kl in self.kl.items() if not p.site.per_row}

    @cached_property
    def log_weights(self) -> Variable:
        """log p(x, z) - log q(z) for the local variables, given the global ones."""
        return self.zeros + total(self.likelihood) - total(self.local_kl)

    @cached_property
    def marginal_log_weights(self) -> Variable:
        """Importance weights by (row, draw), with the enumerated variables summed out."""
        if not self.enumerated:
            return self.log_weights[:, :, 0]
        return logsumexp(self.log_weights + self.log_outcome_weights, axis=2)


def total(terms: Mapping[Any, Variable]) -> Variable:
    return pt.add(pt.constant(0.0), *terms.values()) if terms else pt.constant(0.0)
