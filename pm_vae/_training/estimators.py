"""Estimates of each objective and of its gradient, from the terms of one batch."""

import math
from dataclasses import dataclass, replace

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad as stop
from pytensor.graph.basic import Variable

from pm_vae._graph.mapping import mapped
from pm_vae._graph.stable import logsumexp
from pm_vae._graph.walk import substitute
from pm_vae._model.structure import Input
from pm_vae._q.flow import Flow
from pm_vae._q.program import Program
from pm_vae._q.proposal import Proposal
from pm_vae._q.terms import NoiseInput, Plan, Terms, total
from pm_vae._training.objectives import ELBO, IWAE, Objective
from pm_vae._validate import quoted


def _names(proposals: list[Proposal]) -> str:
    return quoted([proposal.site.name for proposal in proposals])


def _scored(program: Program) -> list[Proposal]:
    return [p for p in program.proposals if p.site.discrete and p not in program.enumerable]


def closed_forms(program: Program, objective: Objective) -> frozenset[Proposal]:
    """The variables whose KL an objective takes in closed form."""
    valid = frozenset(filter(program.has_closed_form, program.proposals))
    if isinstance(objective, IWAE):
        return frozenset(proposal for proposal in valid if not proposal.site.per_row)
    lacking = [p for p in program.proposals if p.site.per_row and p not in valid]
    if objective.kl == "analytic" and lacking:
        raise ValueError(
            f'The KL of {_names(lacking)} has no valid closed form. Use kl="auto", a q from the '
            "prior's family, or a rule added with pv.register_kl."
        )
    return frozenset() if objective.kl == "monte_carlo" or objective.stl else valid


def _path_only(program: Program, objective: Objective) -> bool:
    is_iwae = isinstance(objective, IWAE)
    option, asked = ("dreg", objective.dreg) if is_iwae else ("stl", objective.stl)  # type: ignore[union-attr]
    unfit = [
        p for p in program.proposals if isinstance(p.family, Flow) or (is_iwae and p.site.discrete)
    ]
    if asked and unfit:
        raise ValueError(
            f"{option}=True cannot be used with the q of {_names(unfit)}, which is a flow or "
            f"discrete. Leave {option} out."
        )
    return not unfit if asked is None else bool(asked)


def _penalty(terms: Terms, free_bits: float, shares: Variable) -> Variable:
    if not free_bits:
        return total(terms.local_kl)
    penalties = {}
    for proposal, kl in terms.kl.items():
        if proposal.site.per_row:
            # A KL that does not split by dimension gets all its dimensions' allowance.
            floor = free_bits * math.prod(proposal.shape) / kl.shape[-1]
            usage = (shares[:, None] * terms.expectation(kl).mean(axis=1)).sum(axis=0)
            penalties[proposal] = pt.switch(usage > floor, kl, floor).sum(axis=-1)
    return total(penalties)


def elbo_of_rows(terms: Terms, penalty: Variable | None = None) -> tuple[Variable, Variable]:
    """Each row's ELBO, and a surrogate whose gradient estimates the ELBO's gradient."""
    penalty = total(terms.local_kl) if penalty is None else penalty
    f = terms.zeros + total(terms.likelihood) - penalty
    value = surrogate = terms.expectation(f)
    if scored := _scored(terms.program):
        others = (value.sum(axis=1, keepdims=True) - value) / (terms.plan.n_draws - 1)
        signal = stop(pt.exp(terms.log_outcome_weights) * (f - others[..., None]))
        surrogate = value + (signal * terms.log_q_of(scored)).sum(axis=2)
    return value.mean(axis=1), surrogate.mean(axis=1)


def _log_mean_exp(x: Variable, count: int) -> Variable:
    return logsumexp(x, axis=-1) - math.log(count)


def _iwae(terms: Terms) -> tuple[Variable, Variable]:
    count, log_weights = terms.plan.n_draws, terms.marginal_log_weights
    value = surrogate = _log_mean_exp(log_weights, count)
    if scored := _scored(terms.program):
        if count < 2 or any(terms.bases[proposal].copies > count for proposal in scored):
            raise ValueError(
                f"IWAE needs at least 2 draws for the discrete {_names(scored)}, and a q that is "
                "not given an enumerated variable. Raise n_samples, or use pv.ELBO."
            )
        # VIMCO (Mnih and Rezende 2016): the baseline swaps a weight for the others' geometric mean.
        others = (log_weights.sum(axis=1, keepdims=True) - log_weights) / (count - 1)
        swapped = pt.switch(pt.eye(count), others[:, :, None], log_weights[:, None, :])
        signal = stop(value[:, None] - _log_mean_exp(swapped, count))
        surrogate = surrogate + (signal * terms.log_q_of(scored)[:, :, 0]).sum(axis=1)
    if terms.enumerated:
        # Summing a variable out removes its q from the bound, so fit that q to the weights.
        joint = terms.log_weights + terms.log_outcome_weights
        posterior = stop(pt.exp(joint - logsumexp(joint, axis=(1, 2))[:, None, None]))
        draws = {b.tensor: stop(b.tensor) for p, b in terms.bases.items() if not p.site.discrete}
        (log_q,) = substitute([terms.log_outcome_weights], draws)
        surrogate = surrogate + (posterior * log_q).sum(axis=(1, 2))
    return value, surrogate


def _gradients(terms: Terms, loss: Variable, live: dict[Proposal, Variable]) -> list[Variable]:
    """With `live` draws, the encoder's share runs along those, with the weights squared."""
    variables = [parameter.variable for parameter in terms.structure.parameters]
    detached = [terms.bases[proposal].tensor for proposal in live]
    # One call, so that both shares use one backward pass through the decoder.
    found = pytensor.grad(loss, variables + detached, disconnected_inputs="ignore")
    if not live:
        return found
    weights = pt.special.softmax(terms.marginal_log_weights, axis=1).ravel()
    known = {
        base: pt.shape_padright(weights, base.ndim - 1) * slope
        for base, slope in zip(live.values(), found[len(variables) :])
    }
    along = pytensor.grad(None, variables, known_grads=known, disconnected_inputs="ignore")
    return [direct + through for direct, through in zip(found, along)]


@dataclass
class Estimate:
    """One batch's estimate. Statistics are per row; gradients are of the loss per row."""

    data: dict[Input, Variable]
    # Each row's share of the batch: they sum to 1, and rows that only fill it up have none.
    shares: Variable
    beta: Variable
    noise: list[NoiseInput]
    n_draws: int
    # With global variables, each draw is a separate pass, and noise has an axis for those.
    n_passes: int | None
    statistics: dict[str, Variable]
    gradients: list[Variable]


def estimate(
    program: Program, objective: Objective, batch_size: int, n_rows: int, missing: frozenset[Input]
) -> Estimate:
    n_draws, n_passes = objective.n_samples, 1
    if isinstance(objective, ELBO):
        if program.structure.globals:
            n_draws, n_passes = 1, n_draws
        n_draws = max(n_draws, 2 if _scored(program) else 1)
    path_only = _path_only(program, objective)
    plan = Plan(batch_size, n_draws, missing, closed_forms(program, objective), path_only=path_only)
    terms = Terms(program, plan)
    shares, beta = pt.dvector("shares"), pt.dscalar("beta")

    live = terms.detach_draws() if isinstance(objective, IWAE) and path_only else {}
    if isinstance(objective, IWAE):
        value, surrogate = _iwae(terms)
    else:
        value, surrogate = elbo_of_rows(terms, beta * _penalty(terms, objective.free_bits, shares))
    once = (total(terms.global_likelihood) - total(terms.global_kl)) / n_rows
    gradients = _gradients(terms, -(shares * surrogate).sum() - once, live)

    def average(term: Variable) -> Variable:
        return (shares * terms.expectation(term).mean(axis=1)).sum()

    statistics = {"loss": -(shares * value).sum() - once}
    statistics.update((f"logp_{name}", average(x)) for name, x in terms.likelihood.items())
    statistics.update((f"global_logp_{n}", x / n_rows) for n, x in terms.global_likelihood.items())
    statistics.update((f"kl_{name}", average(x)) for name, x in terms.local_kl.items())
    statistics.update((f"kl_{name}", x / n_rows) for name, x in terms.global_kl.items())

    result = Estimate(terms.inputs, shares, beta, terms.noise, n_draws, None, statistics, gradients)
    if n_passes == 1:
        return result
    noise = [item.stacked() for item in terms.noise]
    stacks = {old.variable: new.variable for old, new in zip(terms.noise, noise)}
    means = [x.mean(axis=0) for x in mapped([*statistics.values(), *gradients], stacks)]
    statistics, gradients = dict(zip(statistics, means)), means[len(statistics) :]
    return replace(
        result, noise=noise, n_passes=n_passes, statistics=statistics, gradients=gradients
    )
