"""Every log-density of one batch, at the values in a `Draws`.

Terms of rows keep the axes (row, draw, outcome), where the last runs over the joint values of the
discrete variables that are summed out. An axis on which a term does not depend has length 1.
Objectives and diagnostics are reductions of these terms.
"""

import math
from collections.abc import Collection, Iterable
from functools import cached_property

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pm_vae._graph.stable import logsumexp
from pm_vae._graph.walk import substitute
from pm_vae._model.structure import Observations
from pm_vae._problem.likelihood import likelihood
from pm_vae._problem.scope import Value
from pm_vae._q.draws import Draws
from pm_vae._q.q import Q


class Terms:
    """The log-densities of one batch, as PyTensor tensors, which an `Objective` reduces.

    Attributes
    ----------
    log_weights : TensorVariable of shape (rows, draws)
        log p(x, z) − log q(z) for the local variables z, given one draw of the global ones.
        Discrete variables with few outcomes are summed out.
    log_likelihood : TensorVariable of shape (rows, draws)
        Its part log p(x | z), with the potentials, averaged over those outcomes.
    beta : scalar TensorVariable
        The objective's `schedule` at this step.
    """

    def __init__(
        self, draws: Draws, closed_form: Collection[Q] = (), path_only: bool = False
    ) -> None:
        self.draws, self.program, self.plan = draws, draws.program, draws.plan
        self.structure, self.scope = draws.program.structure, draws.scope
        # The variables whose KL is taken in closed form.
        self.closed_form = closed_form
        # Whether log q reaches the weights only through the draws, as in sticking the landing.
        self.path_only = path_only
        self.zeros = pt.zeros((self.plan.batch_size, self.plan.n_draws, 1))
        self.beta = pt.dscalar("beta")
        # They sum to 1 over a batch, and are 0 for the rows that only fill it up.
        self.row_weights = pt.dvector("row_weights")

    def _elements(self, value: Value) -> Variable:
        """A term with all its elements along one last axis."""
        if not value.copies:
            return value.tensor.ravel()
        flat = value.tensor.reshape((self.plan.batch_size * value.copies, -1))
        return self.draws.arrange(Value(flat, value.copies))

    def sum_of(self, template: Variable, per_row: bool) -> Variable:
        # The total of a term of the model, by (row, draw, outcome).
        return self._elements(self.scope.fill_one(template, at_least=per_row)).sum(axis=-1)

    def _hoisted(self, templates: list[Variable]) -> list[Variable]:
        """What is costly, and the same for all of a row's draws, is computed once."""
        if self.plan.n_draws == 1 or self.structure.observations:
            return templates
        return self.scope.hoist(templates, only_costly=True)

    def _log_q(self, q: Q) -> Value:
        if self.path_only and not q.site.discrete:
            density = self.scope.fill_one(self._hoisted([q.log_density])[0])
            memo = {p.variable: disconnected_grad(p.variable) for p in self.program.parameters}
            # A local q's dependence on the local draws before it is part of the path.
            peers = [other for other in self.program.qs if other.site.per_row == q.site.per_row]
            memo.update((x, x) for x, _ in map(self.draws.base, peers))
            memo.update((x, x) for x, _ in self.draws.solution.values())
            return Value(substitute([density.tensor], memo)[0], density.copies)
        if q in self.draws.log_q:
            return Value(self.draws.log_q[q], self.draws.base(q).copies)
        return self.scope.fill_one(q.log_density)

    @cached_property
    def kl(self) -> dict[Q, Variable]:
        """log q - log prior, or its expectation.

        The last axis runs over the dimensions if both densities split so, and else has length 1.
        """
        result = {}
        for q in self.program.qs:
            if q in self.closed_form:
                result[q] = self._elements(self.scope.fill_one(q.closed_form_kl))
                continue
            own, prior = self._log_q(q), self.scope.fill_one(q.log_prior)
            parts = [self._elements(own), self._elements(prior)]
            if not _splits(q, own.tensor):
                parts = [x.sum(axis=-1, keepdims=True) for x in parts]
            result[q] = parts[0] - parts[1]
        return result

    @cached_property
    def prior(self) -> dict[str, Variable]:
        """The log-density of each free variable on its own scale, given its parents."""
        return {s.name: self.sum_of(s.log_density, s.per_row) for s in self.structure.latents}

    @cached_property
    def likelihood(self) -> dict[str, Variable]:
        """The log-likelihood of each observed variable, and each potential, for the rows."""
        return self._likelihood(per_row=True)

    @cached_property
    def global_likelihood(self) -> dict[str, Variable]:
        return self._likelihood(per_row=False)

    def _likelihood(self, per_row: bool) -> dict[str, Variable]:
        templates = likelihood(self.structure, self.plan.missing, per_row)
        templates = dict(zip(templates, self._hoisted(list(templates.values()))))
        return {name: self.sum_of(template, per_row) for name, template in templates.items()}

    def log_q_of(self, qs: Collection[Q]) -> Variable:
        # Of discrete variables, whose densities are needed apart from their KL.
        return total(self._elements(self._log_q(q)).sum(axis=-1) for q in qs)

    @cached_property
    def log_q_of_outcomes(self) -> Variable:
        return self.log_q_of(self.draws.enumerated)

    def expectation(
        self, term: Variable, within: Observations | None = None, reweighted: bool = False
    ) -> Variable:
        # Summing over the outcomes, with their probabilities, drops that axis.
        if not self.draws.enumerated:
            return term[:, :, 0]
        weights = pt.exp(self.log_q_of_outcomes)
        if reweighted:
            joint = self.log_weights_by_outcome + self.log_q_of_outcomes
            weights = pt.special.softmax(joint, axis=2)
        if within is not None:
            weights = weights[self.scope.fill_one(within.owners).tensor]
        return (pt.shape_padright(weights, term.ndim - 3) * term).sum(axis=2)

    @cached_property
    def local_kl(self) -> dict[str, Variable]:
        return {q.site.name: kl.sum(axis=-1) for q, kl in self.kl.items() if q.site.per_row}

    @cached_property
    def global_kl(self) -> dict[str, Variable]:
        return {q.site.name: kl.sum() for q, kl in self.kl.items() if not q.site.per_row}

    @cached_property
    def log_likelihood(self) -> Variable:
        return self.expectation(self.zeros + total(self.likelihood.values()))

    @cached_property
    def log_weights_by_outcome(self) -> Variable:
        return self.zeros + total(self.likelihood.values()) - total(self.local_kl.values())

    @cached_property
    def log_weights(self) -> Variable:
        if not self.draws.enumerated:
            return self.log_weights_by_outcome[:, :, 0]
        return logsumexp(self.log_weights_by_outcome + self.log_q_of_outcomes, axis=2)


def _splits(q: Q, log_q: Variable) -> bool:
    """Whether q's density and the prior's both have an entry for each dimension."""
    is_total = log_q.ndim != q.base.ndim or (log_q.type.shape[-1] == 1 and q.shape[-1:] != (1,))
    same_size = math.prod(q.shape) == q.site.size
    return same_size and q.log_prior.ndim == q.site.value.ndim and not is_total


def total(terms: Iterable[Variable]) -> Variable:
    return sum(terms, pt.constant(0.0))
