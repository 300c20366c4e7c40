"""The families that a q can come from: how each is drawn, and its density.

A continuous family draws a `base` variable and maps it to the value with `link`. All parameters
and draws have one leading axis.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, final

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._graph import stable
from pm_vae._graph.walk import op_of
from pm_vae._integrate.newton import diagonal
from pm_vae._model import densities
from pm_vae._q.gamma import Noise, log_gamma
from pm_vae._q.kl import cholesky_of, covariance

Params = Sequence[Variable]


class Family(ABC):
    """A kind of distribution over all real vectors, for a q that PyMC lacks.

    Make any weights of its own, with `pm_vae.param` or `pm_vae.nets`, only once.

    Attributes
    ----------
    constraints : tuple of str
        For each parameter "real" or "positive", or "location" if the next one is its scale. They
        say how ``approx.gaps`` and ``encode(refine=...)`` may move it.
    """

    distribution: ClassVar[Any] = None
    support: ClassVar[str] = "real"
    constraints: ClassVar[tuple[str, ...]] = ()
    # For each parameter, how many axes it has beyond those of a draw.
    extra_axes: ClassVar[tuple[int, ...]] = (0, 0, 0)
    # Whether each entry of a draw has parameters of its own, so that any shape will do.
    elementwise: ClassVar[bool] = False

    @abstractmethod
    def draw(self, params: Params, noise: Noise) -> tuple[Variable, Variable | None]:
        """A draw of shape (rows, size), differentiable in `params`, and its log-density or None.

        ``noise("normal")`` and ``noise("uniform")`` give standard random numbers of that shape.
        """

    def log_density(self, base: Variable, params: Params) -> Variable:
        """The log-density at any value, by entry or by row. STL and DReG need it."""
        return stable.stabilize(densities.log_density(self.rv(params), self.link(base)))

    @property
    def has_density(self) -> bool:
        return self.distribution is not None or type(self).log_density is not Family.log_density

    def link(self, base: Variable) -> Variable:
        return base

    def unlink(self, value: Variable) -> Variable:
        return value

    def rv(self, params: Params) -> Variable | None:
        return self.distribution and self.distribution.rv_op(*params)

    def moments(self, params: Params) -> tuple[Variable, Variable] | None:
        # The mean and the variance, where they have a closed form.
        return None

    def from_pymc(self, params: Params) -> list[Variable]:
        return list(params)


@final
class Normal(Family):
    distribution = pm.Normal
    elementwise = True
    constraints = ("location", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, Variable]:
        mu, sigma = params
        eps = noise("normal")
        return mu + sigma * eps, -0.5 * eps**2 - stable.log(sigma) - densities.HALF_LOG_2PI

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return params[0], params[1] ** 2


@final
class LogNormal(Family):
    distribution = pm.LogNormal
    support = "positive"
    constraints = ("location", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, Variable]:
        base, log_density = Normal().draw(params, noise)
        return base, log_density - base

    def link(self, base: Variable) -> Variable:
        return pt.exp(base)

    def unlink(self, value: Variable) -> Variable:
        return pt.log(value)

    def log_density(self, base: Variable, params: Params) -> Variable:
        return densities.normal(base, *params) - base

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        mean = pt.exp(params[0] + params[1] ** 2 / 2)
        return mean, mean**2 * pt.expm1(params[1] ** 2)


# The most dimensions of a Cholesky factor that is inverted, and not solved with.
_MOST_INVERTED = 64


@final
class MvNormal(Family):
    """Its parameters are the mean and a Cholesky factor. The density comes dimension by
    dimension, each given those before it."""

    distribution = pm.MvNormal
    constraints = ("location", "cholesky")
    extra_axes = (0, 1)

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, Variable]:
        mu, chol = params
        eps = noise("normal")
        return mu + (chol * eps[..., None, :]).sum(axis=-1), self._density(eps, chol)

    @staticmethod
    def _density(eps: Variable, chol: Variable) -> Variable:
        return -0.5 * eps**2 - pt.log(pt.abs(diagonal(chol))) - densities.HALF_LOG_2PI

    def log_density(self, base: Variable, params: Params) -> Variable:
        mu, chol = params
        size = chol.type.shape[-1]
        if size is None or size > _MOST_INVERTED:
            eps = pt.linalg.solve_triangular(chol, base - mu, lower=True, b_ndim=1)
        else:
            # A row's draws can share the inverse.
            inverse = pt.linalg.solve_triangular(chol, np.eye(size)[None], lower=True, b_ndim=2)
            eps = (inverse * (base - mu)[..., None, :]).sum(axis=-1)
        return self._density(eps, chol)

    def rv(self, params: Params) -> Variable:
        return self.distribution.rv_op(params[0], covariance(params[1]))

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return params[0], (params[1] ** 2).sum(axis=-1)

    def from_pymc(self, params: Params) -> list[Variable]:
        return [params[0], cholesky_of(params[1])]


@final
class Laplace(Family):
    distribution = pm.Laplace
    elementwise = True
    constraints = ("location", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        # The difference of two exponential variables.
        return params[0] + params[1] * pt.log(noise("uniform") / noise("uniform")), None

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return params[0], 2 * params[1] ** 2


@final
class StudentT(Family):
    distribution = pm.StudentT
    elementwise = True
    constraints = ("positive", "location", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        nu, mu, sigma = params
        log_precision = log_gamma(nu / 2, noise) - pt.log(nu / 2)
        return mu + sigma * noise("normal") * pt.exp(-log_precision / 2), None

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        nu, mu, sigma = params
        return pt.switch(nu > 1, mu, math.nan), pt.switch(
            nu > 2, sigma**2 * nu / (nu - 2), math.inf
        )


@final
class Gamma(Family):
    distribution = pm.Gamma
    support = "positive"
    constraints = ("positive", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        return log_gamma(params[0], noise) + stable.log(params[1]), None

    def link(self, base: Variable) -> Variable:
        return pt.exp(base)

    def unlink(self, value: Variable) -> Variable:
        return pt.log(value)

    def rv(self, params: Params) -> Variable:
        return self.distribution.rv_op(params[0], scale=params[1])

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return params[0] * params[1], params[0] * params[1] ** 2


@final
class Beta(Family):
    distribution = pm.Beta
    support = "unit"
    constraints = ("positive", "positive")

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        return log_gamma(params[0], noise) - log_gamma(params[1], noise), None

    def link(self, base: Variable) -> Variable:
        return pt.sigmoid(base)

    def unlink(self, value: Variable) -> Variable:
        return pt.log(value) - pt.log1p(-value)

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return _proportion_moments(params[0], params[0] + params[1])


@final
class Dirichlet(Family):
    distribution = pm.Dirichlet
    support = "simplex"
    constraints = ("positive",)

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        return log_gamma(params[0], noise), None

    def link(self, base: Variable) -> Variable:
        return pt.special.softmax(base, axis=-1)

    def unlink(self, value: Variable) -> Variable:
        return pt.log(value)

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        return _proportion_moments(params[0], params[0].sum(axis=-1, keepdims=True))


def _proportion_moments(part: Variable, total: Variable) -> tuple[Variable, Variable]:
    mean = part / total
    return mean, mean * (1 - mean) / (total + 1)


class Discrete(Family):
    """The parameter is on the scale of logits, since a confident probability rounds to 0 or 1."""

    constraints = ("real",)
    elementwise = True

    @abstractmethod
    def probabilities(self, logits: Variable) -> Variable: ...

    def rv(self, params: Params) -> Variable:
        return self.distribution.rv_op(self.probabilities(params[0]))

    def moments(self, params: Params) -> tuple[Variable, Variable]:
        p = self.probabilities(params[0])
        return p, p * (1 - p)


def _log(p: Variable) -> Variable:
    """Finite even for an outcome that q rules out."""
    known = stable.known_log(p)
    return pt.log(pt.maximum(p.astype("float64"), 1e-30)) if known is None else known


@final
class Bernoulli(Discrete):
    distribution = pm.Bernoulli
    support = "binary"

    def probabilities(self, logits: Variable) -> Variable:
        return pt.sigmoid(logits)

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        return (noise("uniform") < self.probabilities(params[0])).astype("int64"), None

    def from_pymc(self, params: Params) -> list[Variable]:
        logit = stable.known_logit(params[0])
        return [_log(params[0]) - _log(1 - params[0]) if logit is None else logit]


@final
class Categorical(Discrete):
    distribution = pm.Categorical
    support = "categories"
    extra_axes = (1,)

    def probabilities(self, logits: Variable) -> Variable:
        return pt.special.softmax(logits, axis=-1)

    def draw(self, params: Params, noise: Noise) -> tuple[Variable, None]:
        edges = pt.cumsum(self.probabilities(params[0]), axis=-1)[..., :-1]
        return (edges < noise("uniform")[..., None]).sum(axis=-1).astype("int64"), None

    def from_pymc(self, params: Params) -> list[Variable]:
        return [_log(params[0])]


_FAMILIES = (
    Normal(),
    MvNormal(),
    LogNormal(),
    Laplace(),
    StudentT(),
    Gamma(),
    Beta(),
    Dirichlet(),
    Bernoulli(),
    Categorical(),
)


def family_of(name: str, rv: Variable) -> Family:
    for family in _FAMILIES:
        if type(op_of(rv)) is family.distribution.rv_type:
            return family
    known = ", ".join(type(family).__name__ for family in _FAMILIES)
    raise ValueError(
        f"The q of {name!r} is {op_of(rv)}, which pm_vae cannot differentiate. Use the .dist() of "
        f"one of {known}; a pair (mu, rho); or a guide from pv.guides."
    )
