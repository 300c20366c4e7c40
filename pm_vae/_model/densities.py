"""Log-densities. They are PyMC's, except where PyMC's form fails in float32.

PyMC writes count densities as differences of large log-gamma terms, and takes logarithms of
probabilities that have already rounded to 0 or 1. Here counts use Loader's saddle-point form
("Fast and accurate computation of binomial probabilities", 2000), on the scale of the logits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import CheckAndRaise

from pm_vae._graph import random, stable
from pm_vae._graph.guarded import guard
from pm_vae._graph.precision import is_product, is_special, last_ops
from pm_vae._graph.walk import duplicate, leaves, op_of, postorder, reapply, substitute

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# Above this count Stirling's series is accurate. Below it the direct form does not yet cancel.
_STIRLING_ABOVE = 12


def _stirling(n: Variable) -> Variable:
    """log n! - (n log n - n), for n > 0."""
    large = pt.maximum(n, float(_STIRLING_ABOVE))
    small = pt.minimum(n, float(_STIRLING_ABOVE))
    r = 1 / (large * large)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / large
    direct = pt.gammaln(small + 1) - small * pt.log(small) + small
    return pt.switch(n > _STIRLING_ABOVE, HALF_LOG_2PI + 0.5 * pt.log(large) + series, direct)


def _deviance(count: Variable, log_ratio: Variable) -> Variable:
    """count log(count / mean) + mean - count, from log(mean / count)."""
    return count * (pt.expm1(log_ratio) - log_ratio)


def _poisson_term(y: Variable, mean: Variable, log_mean: Variable | None) -> Variable:
    seen = y > 0
    count = pt.switch(seen, y, 1.0)
    # The inner switches keep a zero mean out of the gradient of the branch not taken.
    if log_mean is None:
        log_ratio = pt.log(pt.switch(seen, mean, 1.0) / count)
    else:
        log_ratio = pt.switch(seen, log_mean, 0.0) - pt.log(count)
    return pt.switch(seen, -_stirling(count) - _deviance(count, log_ratio), -mean)


def _given_total(y: Variable, n: Variable, p: Variable, log_p: Variable | None) -> Variable:
    """One category of a multinomial, as a Poisson count with mean n p."""
    log_mean = None if log_p is None else pt.log(pt.maximum(n, 1.0)) + log_p
    return _poisson_term(y, n * p, log_mean)


def _total(n: Variable) -> Variable:
    return pt.switch(n > 0, _stirling(pt.maximum(n, 1.0)), 0.0)


def _poisson(y: Variable, mu: Variable) -> Variable:
    return _poisson_term(y, mu, stable.known_log(mu))


def _multinomial(y: Variable, n: Variable, p: Variable) -> Variable:
    terms = _given_total(y, n[..., None], p, stable.known_log(p))
    return terms.sum(axis=-1) + _total(n)


def _binomial(y: Variable, n: Variable, p: Variable) -> Variable | None:
    logit = stable.known_logit(p)
    if logit is None:
        return None
    return _total(n) + sum(
        _given_total(count, n, pt.sigmoid(side), -pt.softplus(-side))
        for count, side in ((y, logit), (n - y, -logit))
    )


def _negative_binomial(y: Variable, n: Variable, p: Variable) -> Variable | None:
    logit = stable.known_logit(p, positive=True)
    if logit is None:
        return None
    seen = y > 0
    count = pt.switch(seen, y, 1.0)
    log_p = -pt.softplus(-logit)
    log_q = -pt.softplus(pt.switch(seen, logit, 0.0))
    log_growth = pt.log1p(count / n)
    positive = (
        _stirling(n + count)
        - _stirling(n)
        - _stirling(count)
        - log_growth
        - _deviance(n, log_p + log_growth)
        - _deviance(count, log_q + pt.log1p(n / count))
    )
    return pt.switch(seen, positive, n * log_p)


def _bernoulli(y: Variable, p: Variable) -> Variable | None:
    logit = stable.known_logit(p)
    return None if logit is None else -pt.softplus((1 - 2 * y) * logit)


def _categorical(y: Variable, p: Variable) -> Variable:
    chosen = pt.eq(y[..., None], pt.arange(p.type.shape[-1] or p.shape[-1]))
    log_p = stable.known_log(p)
    if log_p is None:
        return pt.log((chosen * p).sum(axis=-1))
    return pt.switch(chosen, log_p, 0.0).sum(axis=-1)


def normal(x: Variable, mu: Variable, sigma: Variable) -> Variable:
    return -0.5 * pt.sqr((x - mu) / sigma) - stable.log(sigma) - HALF_LOG_2PI


def _student_t(x: Variable, nu: Variable, mu: Variable, sigma: Variable) -> Variable:
    half = nu / 2
    gammas = _stirling(half + 0.5) - _stirling(half) + (half - 0.5) * pt.log1p(1 / nu) - 0.5
    constant = gammas - HALF_LOG_2PI - stable.log(sigma)
    return constant - (half + 0.5) * pt.log1p(pt.sqr((x - mu) / sigma) / nu)


def _log_power(log_x: Variable, a: Variable) -> Variable:
    """log(x^(a - 1)), where 0^0 is 1."""
    return (a - 1) * pt.switch(pt.isinf(log_x) & pt.eq(a, 1), 0, log_x)


# These three spell out their logarithms, so that a value that underflows can supply its own.
def _gamma(x: Variable, shape: Variable, scale: Variable) -> Variable:
    return _log_power(pt.log(x), shape) - x / scale - shape * stable.log(scale) - pt.gammaln(shape)


def _beta(x: Variable, a: Variable, b: Variable) -> Variable:
    return _log_power(pt.log(x), a) + _log_power(pt.log1p(-x), b) - pt.special.betaln(a, b)


def _dirichlet(x: Variable, a: Variable) -> Variable:
    return (_log_power(pt.log(x), a) - pt.gammaln(a)).sum(axis=-1) + pt.gammaln(a.sum(axis=-1))


def _negative(x: Variable, *params: Variable) -> Variable:
    return x < 0


def _not_unit(x: Variable, *params: Variable) -> Variable:
    return (x < 0) | (x > 1)


@dataclass(frozen=True)
class _Density:
    # It returns None if the parameters do not come from a link function that it knows.
    formula: Callable[..., Variable | None]
    # This tells where PyMC's density is zero.
    outside: Callable[..., Variable] | None = None
    # Whether float32 is enough at any parameters.
    single: bool = True
    # Whether the support depends on the first parameter.
    has_total: bool = False


_DENSITIES = {
    pm.Normal: _Density(normal),
    pm.StudentT: _Density(_student_t),
    pm.Bernoulli: _Density(_bernoulli, _not_unit),
    pm.Binomial: _Density(_binomial, lambda y, n, p: (y < 0) | (y > n), has_total=True),
    pm.Categorical: _Density(_categorical, lambda y, p: (y < 0) | (y >= p.shape[-1])),
    pm.Multinomial: _Density(
        _multinomial,
        lambda y, n, p: (y < 0).any(axis=-1) | pt.neq(y.sum(axis=-1), n),
        has_total=True,
    ),
    pm.Poisson: _Density(_poisson, _negative),
    pm.NegativeBinomial: _Density(_negative_binomial, _negative),
    pm.Gamma: _Density(_gamma, _negative, single=False),
    pm.Beta: _Density(_beta, _not_unit, single=False),
    pm.Dirichlet: _Density(_dirichlet, lambda x, a: _not_unit(x).any(axis=-1), single=False),
}


def _own_density(rv: Variable) -> _Density | None:
    return next((own for d, own in _DENSITIES.items() if type(op_of(rv)) is d.rv_type), None)


def _params(rv: Variable) -> list[Variable]:
    params = (stable.stabilize(param.astype("float64")) for param in random.params(rv))
    return [guard(x, only_at_logs=not any(map(is_special, last_ops([x])))) for x in params]


def _is_fitted(total: Variable) -> bool:
    """Whether a total reads weights or discrete latents, so that no check of the data saw it."""
    free = (leaf for leaf in leaves([total]) if not isinstance(leaf, Constant))
    return any(isinstance(leaf, SharedVariable) or "int" in leaf.dtype for leaf in free)


def log_density(rv: Variable, value: Variable, in_support: bool = False) -> Variable:
    """The log-density of `rv` at `value`, for each independent element.

    A value that has been checked to be `in_support` is not checked again.
    """
    own = _own_density(rv)
    if own is not None:
        x = value.astype("float64")
        params = _params(rv)
        result = own.formula(x, *params)
        if result is not None:
            is_checked = in_support and not (own.has_total and _is_fitted(params[0]))
            if own.outside is None or is_checked:
                return result
            return pt.switch(own.outside(x, *params), -math.inf, result)
    density = deterministic(pm.logp(rv, value if "float" in rv.dtype else value.astype("int64")))
    return _rewritten(density) if _is_ours(rv) else robust(density)


def _is_ours(rv: Variable) -> bool:
    """Whether this is one of our own distributions, which are written for float32."""
    return type(op_of(rv)).__module__.startswith("pm_vae.") and hasattr(op_of(rv), "rng_fn")


def is_single(rv: Variable, value: Variable) -> bool:
    """Whether the density has a form that holds in float32 at moderate values."""
    own = _own_density(rv)
    if own is None:
        return _is_ours(rv)
    params = _params(rv)
    if isinstance(op_of(rv), pm.Poisson | pm.Categorical | pm.Multinomial):
        # A rate or a probability that is a difference may have lost its digits.
        known = stable.known_log(params[-1])
        if known is not None:
            return not any(map(is_special, last_ops([known])))
        return not any(isinstance(op, ps.Sub) for op in last_ops(params[-1:]))
    return own.single and own.formula(value.astype("float64"), *params) is not None


def robust(term: Variable) -> Variable:
    """A log-density from PyMC or a user, with stable logarithms and a finite gradient."""
    return guard(_rewritten(term))


def _rewritten(density: Variable) -> Variable:
    density = stable.stabilize(density)
    # Rewrites work in place. They get a copy that ends at the matrix products, so the networks
    # behind those stay shared with the model's other variables.
    products = {var: var.type() for var in postorder([density]) if is_product(var)}
    (copy,) = substitute([density], dict(products), duplicate)
    stabilized = rewrite_graph(copy, include=("stabilize",))
    return substitute([stabilized], {new: old for old, new in products.items()})[0]


def deterministic(graph: Variable) -> Variable:
    """A graph from PyMC without its parameter checks and the draws that only lend their shape."""

    def build(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        return inputs[:1] if isinstance(node.op, CheckAndRaise) else reapply(node, inputs)

    return random.undrawn(substitute([graph], {}, build)[0])
