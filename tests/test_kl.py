"""Each closed form against quadrature or summation."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pm_vae as pv
from pm_vae._q import kl
from tests.truth import fit

SCALAR = [
    (pm.Normal, stats.norm),
    (pm.LogNormal, lambda m, s: stats.lognorm(s, scale=np.exp(m))),
    (pm.Laplace, stats.laplace),
    (pm.Gamma, lambda a, b: stats.gamma(a, scale=1 / b)),
    (pm.Beta, stats.beta),
]


def divergence(q, p):
    return pv.kl_divergence(q, p).eval(mode="FAST_COMPILE")


@pytest.mark.parametrize(("family", "reference"), SCALAR)
@settings(max_examples=4)
@given(st.lists(st.floats(0.8, 3), min_size=4, max_size=4))
def test_scalar_rules(family, reference, values):
    q, p = reference(*values[:2]), reference(*values[2:])
    # Over quantiles, so that one rule suits every support.
    u, weights = special.roots_legendre(1500)
    x = q.ppf((u + 1) / 2)
    expected = weights / 2 @ (q.logpdf(x) - p.logpdf(x))
    found = divergence(family.dist(*values[:2]), family.dist(*values[2:]))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("diagonal", [None, "q", "p"])
def test_gaussian_vectors(diagonal):
    means = {"q": np.array([0.3, -1]), "p": np.array([1, 0.5])}
    covs = {"q": np.array([[1, 0.5], [0.5, 2]]), "p": np.array([[3, -1], [-1, 1.5]])}
    ours = {name: pm.MvNormal.dist(means[name], covs[name]) for name in means}
    if diagonal:
        covs[diagonal] = np.diag(np.diag(covs[diagonal]))
        ours[diagonal] = pm.Normal.dist(means[diagonal], np.sqrt(np.diag(covs[diagonal])))
    q, p = (stats.multivariate_normal(means[name], covs[name]) for name in "qp")
    grid = np.mgrid[-12:12:0.1, -12:12:0.1].T
    expected = np.sum(q.pdf(grid) * (q.logpdf(grid) - p.logpdf(grid))) * 0.01
    assert divergence(ours["q"], ours["p"]) == pytest.approx(expected)


def test_dirichlet():
    q, p = stats.dirichlet([2, 3, 4]), stats.dirichlet([1.5, 1, 2])

    def integrand(b, a):
        x = [a, b, 1 - a - b]
        return q.pdf(x) * (q.logpdf(x) - p.logpdf(x))

    expected = integrate.dblquad(integrand, 0, 1, 0, lambda a: 1 - a, epsabs=1e-5)[0]
    found = divergence(pm.Dirichlet.dist(q.alpha), pm.Dirichlet.dist(p.alpha))
    assert found == pytest.approx(expected, abs=1e-4)


def test_discrete_rules_allow_zeros_and_keep_the_shape():
    q, p = [0.0, 0.25, 0.75], [0.2, 0.5, 0.3]
    found = divergence(pm.Categorical.dist(q), pm.Categorical.dist(p, shape=4))
    np.testing.assert_allclose(found, np.full(4, stats.entropy(q, p)), strict=True)
    found = divergence(pm.Bernoulli.dist(q), pm.Bernoulli.dist(p))
    np.testing.assert_allclose(found, [stats.entropy([a, 1 - a], [b, 1 - b]) for a, b in zip(q, p)])


def test_a_registered_rule_is_used_by_fits(monkeypatch):
    monkeypatch.setattr(kl, "_RULES", dict(kl._RULES))
    q = pm.Gamma.dist(2, 3)
    with pytest.raises(NotImplementedError, match="register_kl"):
        pv.kl_divergence(q, pm.Exponential.dist(1))

    @pv.register_kl(pm.Gamma, pm.Exponential)
    def _(q, p):
        (a, scale), ratio = q, q[1] / p[0]
        return (a - 1) * pt.psi(a) - pt.gammaln(a) - pt.log(scale / p[0]) + a * (ratio - 1)

    with pm.Model():
        pm.Poisson("obs", pm.Exponential("z", 1, shape=2), observed=[1, 2])
        approx = fit(0, local_rv={"z": q}, objective=pv.ELBO(kl="analytic"))
    exact = stats.gamma(2, scale=1 / 3)
    np.testing.assert_allclose(approx.elbo()["kl_z"], exact.mean() - exact.entropy(), 1e-5)
