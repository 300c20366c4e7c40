"""What a fit maximizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import numpy as np

from pm_vae._validate import non_negative, one_of, whole_number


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
class ELBO:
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
        object.__setattr__(self, "n_samples", whole_number("n_samples", self.n_samples))
        object.__setattr__(self, "free_bits", non_negative("free_bits", self.free_bits))
        if not callable(self.beta):
            object.__setattr__(self, "beta", non_negative("beta", self.beta))
        one_of("kl", self.kl, ("auto", "analytic", "monte_carlo"))
        if self.stl and self.kl == "analytic":
            raise ValueError('stl=True needs the Monte Carlo KL. Leave out kl="analytic".')


@final
@dataclass(frozen=True)
class IWAE:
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
        object.__setattr__(self, "n_samples", whole_number("n_samples", self.n_samples))


Objective = ELBO | IWAE
