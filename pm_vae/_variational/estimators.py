"""One batch's estimate of an objective and of its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad as stop
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.validate import quoted
from pm_vae._graph.mapping import mapped
from pm_vae._graph.stable import logsumexp
from pm_vae._graph.walk import substitute
from pm_vae._model.structure import Input
from pm_vae._q.draws import Draws, NoiseInput, Plan, draw
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms, total
from pm_vae._variational.classifier import classifier_term
from pm_vae._variational.hints import hint_term, selector
from pm_vae._variational.history import LOSS, Statistic
from pm_vae._variational.objective import Bound, Objective, closed_forms


@dataclass
class Estimate:
    """Statistics are per row, and gradients are of the loss per row, by parameter."""

    data: dict[Input, Variable]
    row_weights: Variable
    beta: Variable
    # By (row, cluster), for a mixture's starts.
    hints: Variable
    noise: list[NoiseInput]
    n_draws: int
    # Where each draw has its own global variables it is a separate pass, with an axis in the noise.
    n_passes: int | None
    statistics: dict[Statistic, Variable]
    gradients: dict[str, Variable]
    # Where a batch has strata: the estimate of each, by the placeholder for its share of the rows.
    strata: Mapping[Variable, "Estimate"] = field(default_factory=dict)

    @property
    def parts(self) -> list["Estimate"]:
        """Those whose placeholders a step reads."""
        return list(self.strata.values()) or [self]


def _method(program: Program, asked: str) -> str:
    """The gradient estimator: "total", "stl" or "dreg"."""
    unfit = [
        q.site.name
        for q in program.qs
        if not q.family.has_density or (asked != "stl" and q in program.inexact_discrete)
    ]
    if asked == "dreg_if_possible":
        return "total" if unfit else "dreg"
    if asked != "total" and unfit:
        raise ValueError(
            f"{asked}=True cannot be used with the q of {quoted(unfit)}, which is a flow or "
            f"discrete. Leave {asked} out."
        )
    return asked


def _bound(objective: Objective, terms: Terms, method: str) -> Bound:
    bound, name = objective.bound(terms), type(objective).__name__
    bound = bound if isinstance(bound, Bound) else Bound(bound)
    if getattr(bound.value, "ndim", None) != 1 or (method == "dreg" and bound.path_weights is None):
        raise ValueError(
            f"{name}.bound must return a tensor with one value for each row, or a Bound, which "
            "has path_weights where the gradient is doubly reparameterized."
        )
    scored = [q.site.name for q in terms.program.scored]
    if scored and bound.surrogate is None:
        raise ValueError(
            f"{name} gives no gradient for the discrete {quoted(scored)}, which has too many "
            "outcomes to be summed out. Use pv.ELBO or pv.IWAE."
        )
    surrogate = bound.value if bound.surrogate is None else bound.surrogate
    if terms.draws.enumerated and not (objective.sampling().linear and bound.surrogate is not None):
        surrogate = surrogate + _match_posterior(terms)
    return replace(bound, surrogate=surrogate)


def _match_posterior(terms: Terms) -> Variable:
    """Summing a variable out of the weights removes its q from the bound. This term fits that q
    to the posterior that the weights imply, as in reweighted wake-sleep."""
    joint = terms.log_weights_by_outcome + terms.log_q_of_outcomes
    posterior = stop(pt.exp(joint - logsumexp(joint, axis=(1, 2))[:, None, None]))
    bases = [terms.draws.base(q).tensor for q in terms.program.qs if not q.site.discrete]
    (log_q,) = substitute([terms.log_q_of_outcomes], {base: stop(base) for base in bases})
    return (posterior * log_q).sum(axis=(1, 2))


def _gradients(loss: Variable, terms: Terms, live: Draws, bound: Bound) -> list[Variable]:
    """Where the terms are of detached draws, this is DReG: the gradient with the draws held fixed,
    plus the gradient along each of the `live` draws, weighted once more."""
    variables = [parameter.variable for parameter in terms.program.parameters]
    qs = [] if terms.draws is live else [q for q in terms.program.qs if q.has_path]
    detached = [terms.draws.base(q).tensor for q in qs]
    # One call, so that both parts use one backward pass through the decoder.
    found = pytensor.grad(loss, variables + detached, disconnected_inputs="ignore")
    if not qs or bound.path_weights is None:
        return found
    weights = bound.path_weights.ravel()
    # A sum rather than known_grads, which would drop the path from one draw into the next one's q.
    along = total(
        (stop(pt.shape_padright(weights, slope.ndim - 1) * slope) * live.base(q).tensor).sum()
        for q, slope in zip(qs, found[len(variables) :])
    )
    through = pytensor.grad(along, variables, disconnected_inputs="ignore")
    return [a + b for a, b in zip(found, through)]


def estimate(
    program: Program,
    objective: Objective,
    batch_size: int,
    n_rows: int,
    missing: frozenset[Input],
    supervised: Mapping[Q, float] | None = None,
) -> Estimate:
    """With `supervised`, the weight of each classifier term, it is for training and has dropout."""
    sampling, n_passes = objective.sampling(), 1
    n_draws = limits.draws("n_samples", getattr(objective, "n_samples", None))
    shapes = {"rows by draws by values": (batch_size, n_draws, program.width)}
    limits.require_memory(shapes, "Lower n_samples, batch_size or the latent size.", "A step", 2)
    if sampling.linear:
        if program.structure.globals:
            n_draws, n_passes = 1, n_draws
        # The baseline of a score-function gradient comes from the other draws.
        n_draws = max(n_draws, 2 if program.scored else 1)
        # A solved q passes no gradient on, so a pair of opposite draws has to cancel its noise.
        n_draws += n_draws % 2 if program.solved else 0
    method = _method(program, sampling.gradient)
    live = draw(program, Plan(batch_size, n_draws, missing, dropout=supervised is not None))
    draws = live.detached() if method == "dreg" else live
    terms = Terms(draws, closed_forms(program, sampling), path_only=method != "total")

    bound, weights = _bound(objective, terms, method), terms.row_weights
    once = (total(terms.global_likelihood.values()) - total(terms.global_kl.values())) / n_rows
    surrogate = (
        bound.surrogate + classifier_term(terms, supervised) if supervised else bound.surrogate
    )
    hints = pt.dmatrix("hints")
    if supervised is not None and (q := selector(program)):
        surrogate = surrogate + hint_term(terms, q, hints)
    gradients = _gradients(-(weights * surrogate).sum() - once, terms, live, bound)

    def average(term: Variable) -> Variable:
        return (weights * terms.expectation(term).mean(axis=1)).sum()

    statistics = {
        LOSS: -(weights * bound.value).sum() - once,
        **{Statistic("likelihood", name): average(x) for name, x in terms.likelihood.items()},
        **{
            Statistic("global_likelihood", n): x / n_rows
            for n, x in terms.global_likelihood.items()
        },
        **{Statistic("kl", name): average(x) for name, x in terms.local_kl.items()},
        **{Statistic("kl", name): x / n_rows for name, x in terms.global_kl.items()},
    }
    noise = live.noise
    if n_passes > 1:
        noise = [item.stacked() for item in live.noise]
        stacks = {old.variable: new.variable for old, new in zip(live.noise, noise)}
        means = [x.mean(axis=0) for x in mapped([*statistics.values(), *gradients], stacks)]
        statistics, gradients = dict(zip(statistics, means)), means[len(statistics) :]
    by_name = {p.name: gradient for p, gradient in zip(program.parameters, gradients)}
    passes = n_passes if n_passes > 1 else None
    return Estimate(
        live.inputs, weights, terms.beta, hints, noise, n_draws, passes, statistics, by_name
    )


def stratified(program: Program, parts: Sequence[tuple[Program, Estimate]]) -> Estimate:
    """The weighted mean of some estimates, whose programs have the same weights by name."""
    ours = {p.name: p.variable for p in program.parameters}
    memo = {p.variable: ours[p.name] for other, _ in parts for p in other.parameters}
    strata = {pt.dscalar("share"): found for _, found in parts}
    first = parts[0][1]
    means = [total(w * x.statistics[key] for w, x in strata.items()) for key in first.statistics]
    means += [total(w * x.gradients[name] for w, x in strata.items()) for name in first.gradients]
    means = substitute(means, memo)
    statistics = dict(zip(first.statistics, means))
    gradients = dict(zip(first.gradients, means[len(statistics) :]))
    return replace(first, statistics=statistics, gradients=gradients, strata=strata)
