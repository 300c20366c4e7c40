"""Log-densities. They are PyMC's, except where PyMC's form fails in float32.

PyMC writes count densities as differences of large log-gamma terms, and takes logarithms of
probabilities that have already rounded to 0 or 1. Here counts use Loader's saddle-point form
("Fast and accurate computation of binomial probabilities", 2000), on the scale of the logits.
"""

import math
from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.math import Dot

from pm_vae._compat import PortableOp
from pm_vae._graph import random, stable
from pm_vae._graph.walk import duplicate, op_of, postorder, reapply, substitute

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def _stirling(n: Variable) -> Variable:
    """log n! - (n log n - n), for n > 0."""
    large, small = pt.maximum(n, 12.0), pt.minimum(n, 12.0)
    r = 1 / (large * large)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / large
    direct = pt.gammaln(small + 1) - small * pt.log(small) + small
    return pt.switch(n > 12, HALF_LOG_2PI + 0.5 * pt.log(large) + series, direct)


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
    if (logit := stable.known_logit(p)) is None:
        return None
    return _total(n) + sum(
        _given_total(count, n, pt.sigmoid(side), -pt.softplus(-side))
        for count, side in ((y, logit), (n - y, -logit))
    )


def _negative_binomial(y: Variable, n: Variable, p: Variable) -> Variable:
    logit = stable.known_logit(p)
    logit = pt.log(p) - pt.log1p(-p) if logit is None else logit
    seen = y > 0
    count = pt.switch(seen, y, 1.0)
    log_p, log_q = -pt.softplus(-logit), -pt.softplus(pt.switch(seen, logit, 0.0))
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


# These three spell out their logarithms, so that a value that underflows can supply its own.
def _gamma(x: Variable, shape: Variable, scale: Variable) -> Variable:
    return (shape - 1) * pt.log(x) - x / scale - shape * stable.log(scale) - pt.gammaln(shape)


def _beta(x: Variable, a: Variable, b: Variable) -> Variable:
    return (a - 1) * pt.log(x) + (b - 1) * pt.log1p(-x) - pt.special.betaln(a, b)


def _dirichlet(x: Variable, a: Variable) -> Variable:
    return ((a - 1) * pt.log(x) - pt.gammaln(a)).sum(axis=-1) + pt.gammaln(a.sum(axis=-1))


_DENSITIES: dict[Any, Callable[..., Variable | None]] = {
    pm.Normal: normal,
    pm.Bernoulli: _bernoulli,
    pm.Binomial: _binomial,
    pm.Categorical: _categorical,
    pm.Multinomial: _multinomial,
    pm.Poisson: _poisson,
    pm.NegativeBinomial: _negative_binomial,
    pm.Gamma: _gamma,
    pm.Beta: _beta,
    pm.Dirichlet: _dirichlet,
}


def log_density(rv: Variable, value: Variable) -> Variable:
    """The log-density of `rv` at `value`, for each independent element."""
    density = _DENSITIES.get(next((d for d in _DENSITIES if type(op_of(rv)) is d.rv_type), None))
    if density is not None:
        params = [stable.stabilize(param.astype("float64")) for param in random.params(rv)]
        if (result := density(value.astype("float64"), *params)) is not None:
            return result
    return _pymc_density(rv, value if "float" in rv.dtype else value.astype("int64"))


def _pymc_density(rv: Variable, value: Variable) -> Variable:
    density = stable.stabilize(deterministic(pm.logp(rv, value)))
    # Rewrites work in place. They get a copy that ends at the matrix products, so the networks
    # behind those stay shared with the model's other variables.
    products = {var: var.type() for var in postorder([density]) if _is_product(var)}
    (copy,) = substitute([density], dict(products), duplicate)
    stabilized = rewrite_graph(copy, include=("stabilize",))
    return substitute([stabilized], {new: old for old, new in products.items()})[0]


def _is_product(var: Variable) -> bool:
    op = op_of(var)
    return isinstance(getattr(op, "core_op", op), Dot | PortableOp)


def deterministic(graph: Variable) -> Variable:
    """A graph from PyMC without its parameter checks and the draws that only lend their shape."""

    def build(node: Apply, inputs: list[Variable]) -> Any:
        return inputs[:1] if isinstance(node.op, CheckAndRaise) else reapply(node, inputs)

    return random.undrawn(substitute([graph], {}, build)[0])
