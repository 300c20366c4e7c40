"""Closed-form Kullback-Leibler divergences between PyMC distributions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.tensor.math import Dot

from pm_vae._graph import random, stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of

Params = Sequence[Variable]
Rule = Callable[[Params, Params], Variable]

_RULES: dict[tuple[type, type], Rule] = {}


def register_kl(q: Any, p: Any) -> Callable[[Rule], Rule]:
    """Register a closed form for KL(q ‖ p), for `kl_divergence` and for fits.

    Parameters
    ----------
    q, p : type
        PyMC distribution classes, such as ``pm.Gamma``.

    Returns
    -------
    callable
        A decorator for a function of two tuples: the parameters of q and of p, in the order of
        their PyTensor Ops. Gamma has (shape, scale), and Exponential (scale,).

    Examples
    --------
    >>> @pv.register_kl(pm.Exponential, pm.Exponential)
    ... def _(q, p):
    ...     ratio = q[0] / p[0]
    ...     return ratio - 1 - pt.log(ratio)
    """
    for distribution in (q, p):
        if not isinstance(getattr(distribution, "rv_type", None), type):
            raise ValueError(
                f"register_kl takes PyMC distribution classes like pm.Normal, not {distribution!r}."
            )

    def decorator(rule: Rule) -> Rule:
        _RULES[q.rv_type, p.rv_type] = rule
        return rule

    return decorator


def has_rule(q: Variable, p: Variable) -> bool:
    return (type(op_of(q)), type(op_of(p))) in _RULES


def closed_form(q: Variable, p: Variable) -> Variable:
    """The rule's result, which has the shape of the parameters rather than of the draws."""
    q_params, p_params = (
        tuple(stable.stabilize(param.astype("float64")) for param in random.params(rv))
        for rv in (q, p)
    )
    return pt.as_tensor(_RULES[type(op_of(q)), type(op_of(p))](q_params, p_params))


def kl_divergence(q: Variable, p: Variable) -> Variable:
    """KL(q ‖ p) = E_q[log q − log p] in closed form, in nats.

    Parameters
    ----------
    q, p : TensorVariable
        Distributions made with ``.dist()``. There are rules for pairs of Normal, MvNormal,
        LogNormal, Laplace, Gamma, Beta, Dirichlet, Bernoulli and Categorical, and between
        MvNormal and Normal. `register_kl` adds more.

    Returns
    -------
    TensorVariable
        One value for each independent element, as ``pm.logp`` gives. Beside an MvNormal, the last
        axis of a Normal is the event.

    Raises
    ------
    NotImplementedError
        If the pair has no rule.

    Examples
    --------
    >>> pv.kl_divergence(pm.Normal.dist(1, 1), pm.Normal.dist(0, 1)).eval()
    array(0.5)
    """
    if not has_rule(q, p):
        raise NotImplementedError(
            f"There is no closed form for KL({op_of(q)} ‖ {op_of(p)}). Add one with pv.register_kl."
        )
    core_ndim = max(rv.owner.op.ndim_supp for rv in (q, p))
    zeros = sum(random.undrawn(rv) for rv in (q, p))
    return closed_form(q, p) + pt.sum(zeros, axis=list(range(-core_ndim, 0)))


def covariance(chol: Variable) -> Variable:
    """chol @ chol.T, in a form from which `cholesky_of` gets the factor back, in any copy."""
    size = chol.type.shape[-1] or chol.shape[-1]
    lower = pt.switch(np.tri(size, dtype=bool) if isinstance(size, int) else pt.tri(size), chol, 0)
    return lower @ lower.mT


def _is_lower(x: Variable) -> bool:
    """Whether a graph itself sets the entries above the diagonal to zero."""
    if not isinstance(op_of(x), ps.Switch):
        return False
    mask, _, other = x.owner.inputs
    if not all(isinstance(leaf, Constant) for leaf in leaves([mask, other])):
        return False
    mask, other = Interpreter({})([mask, other])
    return mask.shape[-2] == mask.shape[-1] and not (np.triu(mask, 1).any() or other.any())


def cholesky_of(cov: Variable) -> Variable:
    op = op_of(cov)
    if isinstance(getattr(op, "core_op", op), Dot):
        left, right = cov.owner.inputs
        if _is_lower(left) and equal_computations([right], [left.mT]):
            return left
    return pt.linalg.cholesky(cov)


def _log_determinant(chol: Variable) -> Variable:
    return pt.log(pt.abs(pt.diagonal(chol, axis1=-2, axis2=-1))).sum(axis=-1)


@register_kl(pm.Normal, pm.Normal)
@register_kl(pm.LogNormal, pm.LogNormal)
def _normal(q: Params, p: Params) -> Variable:
    log_ratio = stable.log(q[1]) - stable.log(p[1])
    return 0.5 * (pt.sqr(q[1] / p[1]) + pt.sqr((q[0] - p[0]) / p[1]) - 1) - log_ratio


@register_kl(pm.MvNormal, pm.Normal)
def _correlated_from_independent(q: Params, p: Params) -> Variable:
    chol = cholesky_of(q[1])
    variance = pt.sqr(chol).sum(axis=-1)
    terms = 0.5 * ((variance + pt.sqr(q[0] - p[0])) / pt.sqr(p[1]) - 1) + stable.log(p[1])
    return terms.sum(axis=-1) - _log_determinant(chol)


def _gaussians(difference: Variable, q_chol: Variable, p_chol: Variable) -> Variable:
    whiten = pt.linalg.solve_triangular(p_chol, pt.eye(p_chol.shape[-1]), lower=True)
    spread = pt.sqr(whiten @ q_chol).sum(axis=-1)
    shift = pt.sqr((whiten * difference[..., None, :]).sum(axis=-1))
    terms = 0.5 * (spread + shift - 1).sum(axis=-1)
    return terms + _log_determinant(p_chol) - _log_determinant(q_chol)


@register_kl(pm.MvNormal, pm.MvNormal)
def _correlated(q: Params, p: Params) -> Variable:
    return _gaussians(q[0] - p[0], cholesky_of(q[1]), cholesky_of(p[1]))


@register_kl(pm.Normal, pm.MvNormal)
def _independent_from_correlated(q: Params, p: Params) -> Variable:
    q_chol = pt.atleast_1d(q[1])[..., None] * pt.eye(p[1].shape[-1])
    return _gaussians(q[0] - p[0], q_chol, cholesky_of(p[1]))


@register_kl(pm.Laplace, pm.Laplace)
def _laplace(q: Params, p: Params) -> Variable:
    distance = pt.abs(q[0] - p[0])
    return (q[1] * pt.exp(-distance / q[1]) + distance) / p[1] + pt.log(p[1] / q[1]) - 1


@register_kl(pm.Gamma, pm.Gamma)
def _gamma(q: Params, p: Params) -> Variable:
    (a, q_scale), (b, p_scale) = q, p
    ratio = q_scale / p_scale
    return _concentration(a, b) - b * stable.log(ratio) + a * (ratio - 1)


def _concentration(a: Variable, b: Variable) -> Variable:
    return (a - b) * pt.psi(a) - pt.gammaln(a) + pt.gammaln(b)


@register_kl(pm.Beta, pm.Beta)
def _beta(q: Params, p: Params) -> Variable:
    parts = _concentration(q[0], p[0]) + _concentration(q[1], p[1])
    return parts - _concentration(q[0] + q[1], p[0] + p[1])


@register_kl(pm.Dirichlet, pm.Dirichlet)
def _dirichlet(q: Params, p: Params) -> Variable:
    totals = _concentration(q[0].sum(axis=-1), p[0].sum(axis=-1))
    return _concentration(q[0], p[0]).sum(axis=-1) - totals


def _relative_entropy(q: Variable, p: Variable) -> Variable:
    def log(x: Variable) -> Variable:
        known = stable.known_log(x)
        return pt.log(pt.switch(q > 0, x, 1.0)) if known is None else known

    return q * (log(q) - log(p))


def _complement(p: Variable) -> Variable:
    logit = stable.known_logit(p)
    return 1 - p if logit is None else pt.sigmoid(-logit)


@register_kl(pm.Bernoulli, pm.Bernoulli)
def _bernoulli(q: Params, p: Params) -> Variable:
    return _relative_entropy(q[0], p[0]) + _relative_entropy(_complement(q[0]), _complement(p[0]))


@register_kl(pm.Categorical, pm.Categorical)
def _categorical(q: Params, p: Params) -> Variable:
    return _relative_entropy(q[0], p[0]).sum(axis=-1)
