"""The protocol of an objective: how it draws, and how it reduces the terms of a batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import final

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base.described import Described
from pm_vae._base.validate import one_of, quoted
from pm_vae._graph.stable import logsumexp
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms


@final
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How an `Objective` wants its terms made. The defaults suit any bound on importance weights.

    Parameters
    ----------
    kl : {"monte_carlo", "auto", "analytic"}
        For the local variables, as in `pm_vae.ELBO`. A closed form takes the place of
        log q − log prior in `log_weights`, which is right only for a bound that is linear in them.
    global_kl : {"auto", "monte_carlo"}
        The same for the global variables.
    gradient : {"total", "stl", "dreg", "dreg_if_possible"}
        "stl" drops the score term, which is right only for a linear bound. "dreg" drops it too,
        and weights the gradient along each draw by the bound's `path_weights`.
    linear : bool
        The bound is a mean over the draws, so that each can have its own global variables.
    """

    kl: str = "monte_carlo"
    global_kl: str = "auto"
    gradient: str = "total"
    linear: bool = False

    def __post_init__(self) -> None:
        one_of("kl", self.kl, ("auto", "analytic", "monte_carlo"))
        one_of("global_kl", self.global_kl, ("auto", "monte_carlo"))
        one_of("gradient", self.gradient, ("total", "stl", "dreg", "dreg_if_possible"))


@final
@dataclass(frozen=True)
class Bound:
    """An objective's value, where its gradient is not simply that of the value.

    Parameters
    ----------
    value : TensorVariable of shape (rows,)
    surrogate : TensorVariable of shape (rows,), optional
        Differentiated in place of `value`.
    path_weights : TensorVariable of shape (rows, draws), optional
        For ``Sampling(gradient="dreg")``.
    """

    value: Variable
    surrogate: Variable | None = None
    path_weights: Variable | None = None


class Objective(Described, ABC):
    """What a fit maximizes. Subclass it, give it `n_samples`, and define `bound`.

    The fit adds the global variables' terms, and weights the batch to stand for all rows.

    Attributes
    ----------
    n_samples : int
        Draws from q for each row and step.
    """

    n_samples: int

    @abstractmethod
    def bound(self, terms: Terms) -> Variable | Bound:
        """The value for each row of a batch, of shape (rows,)."""

    def sampling(self) -> Sampling:
        """How the terms are made."""
        return Sampling()

    def schedule(self, step: int) -> float:
        """A number that changes over the fit, which `bound` reads as ``terms.beta``."""
        return 1.0

    def caveat(self) -> str | None:
        """What ``approx.diagnose`` says about a q that was trained this way."""
        return f"With {type(self).__name__} as the objective, q need not be close to the posterior."


def log_mean_exp(x: Variable) -> Variable:
    """log(mean(exp(x))) over the last axis, without overflow."""
    return logsumexp(x, axis=-1) - pt.log(x.shape[-1].astype("float64"))


def closed_forms(program: Program, sampling: Sampling) -> frozenset[Q]:
    """The variables whose KL is taken in closed form."""
    wanted = {True: sampling.kl, False: sampling.global_kl}
    tried = [q for q in program.qs if wanted[q.site.per_row] != "monte_carlo"]
    valid = frozenset(filter(program.has_closed_form, tried))
    lacking = [q.site.name for q in tried if q.site.per_row and q not in valid]
    if sampling.kl == "analytic" and lacking:
        raise ValueError(
            f'The KL of {quoted(lacking)} has no valid closed form. Use kl="auto", a q from the '
            "prior's family, or a rule added with pv.register_kl."
        )
    return valid
