"""The built-in objectives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import final

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad as stop
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.validate import non_negative, one_of, quoted, whole_number
from pm_vae._q.terms import Terms, total
from pm_vae._variational.objective import Bound, Objective, Sampling, log_mean_exp


@final
@dataclass(frozen=True)
class Warmup:
    """A schedule for `ELBO`'s beta that moves linearly from `start` to `end`, and stays there.

    Parameters
    ----------
    steps : int
        The number of steps that the move takes.
    start, end : float

    Examples
    --------
    >>> pv.fit(objective=pv.ELBO(beta=pv.Warmup(2_000)))
    """

    steps: int
    start: float = 0.0
    end: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("steps", self.steps))
        for name in ("start", "end"):
            object.__setattr__(self, name, non_negative(name, getattr(self, name)))

    def __call__(self, step: int) -> float:
        return float(np.interp(step, [0, self.steps], [self.start, self.end]))


@final
@dataclass(frozen=True)
class ELBO(Objective):
    """The evidence lower bound, E_q[log p(x | z)] − beta KL(q(z) ‖ p(z)).

    Traces and ``approx.elbo`` show the true bound whatever `beta` and `free_bits` are.

    Parameters
    ----------
    n_samples : int
        Draws from q for each row and step. Score-function gradients use at least two.
    kl : {"auto", "analytic", "monte_carlo"}
        "auto" takes a KL in closed form where one exists and is valid; ``approx.kl_forms`` says
        where. "analytic" raises for a local variable that has none.
    beta : float or callable
        The weight of the local variables' KL, or a function from the step to it, like `Warmup`.
    free_bits : float
        Nats of KL that each latent dimension may use, on average over a batch, at no cost.
    stl : bool
        Stick the landing (Roeder, Wu and Duvenaud 2017): drop the score term from the gradient,
        whose variance then vanishes as q nears the posterior. It uses the Monte Carlo form.

    Examples
    --------
    >>> pv.fit(objective=pv.ELBO(n_samples=4, kl="monte_carlo"))
    """

    n_samples: int = 1
    kl: str = "auto"
    beta: float | Callable[[int], float] = 1.0
    free_bits: float = 0.0
    stl: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_samples", limits.draws("n_samples", self.n_samples))
        object.__setattr__(self, "free_bits", non_negative("free_bits", self.free_bits))
        if not callable(self.beta):
            object.__setattr__(self, "beta", non_negative("beta", self.beta))
        one_of("kl", self.kl, ("auto", "analytic", "monte_carlo"))
        if self.stl and self.kl == "analytic":
            raise ValueError('stl=True needs the Monte Carlo KL. Leave out kl="analytic".')

    def sampling(self) -> Sampling:
        if self.stl or self.kl == "monte_carlo":
            gradient = "stl" if self.stl else "total"
            return Sampling(global_kl="monte_carlo", gradient=gradient, linear=True)
        return Sampling(kl=self.kl, linear=True)

    def schedule(self, step: int) -> float:
        return self.beta(step) if callable(self.beta) else self.beta

    def bound(self, terms: Terms) -> Bound:
        return elbo_of_rows(terms, terms.beta * self._penalty(terms))

    def _penalty(self, terms: Terms) -> Variable:
        if not self.free_bits:
            return total(terms.local_kl.values())
        penalties = []
        for q, kl in terms.kl.items():
            if q.site.per_row:
                # A KL that does not split by dimension gets all its dimensions' allowance.
                floor = self.free_bits * math.prod(q.shape) / kl.shape[-1]
                usage = (terms.row_weights[:, None] * terms.expectation(kl).mean(axis=1)).sum(
                    axis=0
                )
                penalties.append(pt.switch(usage > floor, kl, floor).sum(axis=-1))
        return total(penalties)

    def caveat(self) -> str | None:
        if self.free_bits or getattr(self.beta, "end", self.beta) != 1:
            return "With beta or free_bits, q need not be close to the posterior."
        return None

    def describe(self) -> Mapping[str, object]:
        beta = vars(self.beta) if isinstance(self.beta, Warmup) else self.beta
        return {**super().describe(), "beta": beta}


def elbo_of_rows(terms: Terms, penalty: Variable) -> Bound:
    f = terms.zeros + total(terms.likelihood.values()) - penalty
    value = surrogate = terms.expectation(f)
    if scored := terms.program.scored:
        # The score function (REINFORCE), with the mean of the other draws as its baseline.
        others = (value.sum(axis=1, keepdims=True) - value) / (terms.plan.n_draws - 1)
        signal = stop(pt.exp(terms.log_q_of_outcomes) * (f - others[..., None]))
        surrogate = value + (signal * terms.log_q_of(scored)).sum(axis=2)
    return Bound(value.mean(axis=1), surrogate.mean(axis=1))


@final
@dataclass(frozen=True)
class IWAE(Objective):
    """The importance-weighted bound, E log (1/K) Σ_k p(x, z_k) / q(z_k), for each row.

    It rises from the ELBO at K = 1 towards the evidence (Burda, Grosse and Salakhutdinov 2016).
    Global variables keep the ELBO's form, with one draw shared by the K.

    q becomes a proposal for importance sampling, and is usually wider than the posterior.

    Parameters
    ----------
    n_samples : int
        K.
    dreg : bool, optional
        Doubly reparameterized gradients (Tucker and others 2019), which keep the encoder's signal
        from fading as K grows. By default they are used unless a q is discrete or a flow.

    Examples
    --------
    >>> pv.fit(objective=pv.IWAE(50))
    """

    n_samples: int = 5
    dreg: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_samples", limits.draws("n_samples", self.n_samples))

    def sampling(self) -> Sampling:
        if self.dreg is None:
            return Sampling(gradient="dreg_if_possible")
        return Sampling(gradient="dreg" if self.dreg else "total")

    def bound(self, terms: Terms) -> Bound:
        count, log_weights = terms.plan.n_draws, terms.log_weights
        value = surrogate = log_mean_exp(log_weights)
        if scored := terms.program.scored:
            if count < 2 or any(terms.draws.base(q).copies > count for q in scored):
                names = quoted([q.site.name for q in scored])
                raise ValueError(
                    f"IWAE needs at least 2 draws for the discrete {names}, and a q that is not "
                    "given an enumerated variable. Raise n_samples, or use pv.ELBO."
                )
            shapes = {"rows by draws by draws": (terms.plan.batch_size, count, count)}
            limits.require_memory(shapes, "Lower n_samples.", "A step")
            # VIMCO (Mnih and Rezende 2016): each baseline swaps one weight for the others'
            # geometric mean.
            others = (log_weights.sum(axis=1, keepdims=True) - log_weights) / (count - 1)
            swapped = pt.switch(pt.eye(count), others[:, :, None], log_weights[:, None, :])
            signal = stop(value[:, None] - log_mean_exp(swapped))
            surrogate = surrogate + (signal * terms.log_q_of(scored)[:, :, 0]).sum(axis=1)
        return Bound(value, surrogate, pt.special.softmax(log_weights, axis=1))

    def caveat(self) -> str:
        return "IWAE trains q as a proposal, so its sd is not the posterior's."
