"""IWAE, weighted ELBOs and discrete latents: values and gradients against enumeration."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import pm_vae as pv
from tests.truth import Hierarchy, assert_mean, fit, frozen, gradients, slope

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def two_draw_bound(theta):
    """IWAE(2) by quadrature, for x = 1 from Normal(gain z, 0.8) and q = Normal(mu, sigma)."""
    mu, sigma, gain = theta
    z = mu + sigma * NODES
    w = stats.norm.logpdf(1, gain * z, 0.8) + stats.norm.logpdf(z) - stats.norm.logpdf(z, mu, sigma)
    return WEIGHTS @ np.logaddexp.outer(w, w) @ WEIGHTS - np.log(2)


@pytest.mark.parametrize("dreg", [True, False])
def test_iwae_value_and_gradient(dreg):
    start, objective = [-0.3, 0.9, 1.2], pv.IWAE(2, dreg=dreg)
    with pm.Model():
        theta = pv.param("theta", start)
        pm.Normal("obs", theta[2] * pm.Normal("z", shape=128), 0.8, observed=np.ones(128))
        approx = frozen(
            400, local_rv={"z": pm.Normal.dist(theta[0], theta[1])}, objective=objective
        )
    assert_mean(-approx.hist / 128, two_draw_bound(start))
    assert_mean(gradients(approx, objective, 400)["theta"], slope(two_draw_bound, start))


def test_path_gradients_vanish_at_the_posterior(linear):
    approx = fit(0, **linear.with_q())
    for objective in (pv.ELBO(stl=True), pv.IWAE(3)):
        assert np.abs(gradients(approx, objective, 5)["shift"]).max() < 1e-5
    assert gradients(approx, pv.ELBO(), 5)["shift"].std() > 0.01


def test_iwae_with_a_global_variable_is_tighter_and_still_a_bound():
    truth = Hierarchy()
    exact = stats.multivariate_normal(np.zeros(100), 4 + 1.25 * np.eye(100)).logpdf(truth.y)
    bounds = []
    for objective in (pv.ELBO(), pv.IWAE(50)):
        model = truth.model()
        q = {"z": pm.Normal.dist(model["y"], 1)}
        approx = fit(3000, model=model, local_rv=q, objective=objective)
        bounds.append(-approx.hist[-500:].mean())
    assert bounds[0] + 50 < exact - 2 < bounds[1] < exact


@pytest.mark.parametrize(
    ("objective", "penalty"),
    [
        (pv.ELBO(beta=4), lambda kl: 4 * kl),
        (pv.ELBO(beta=pv.Warmup(4)), lambda kl: [0, 0.25, 0.5, 0.75, 1, 1] * kl),
        (pv.ELBO(free_bits=10), lambda kl: 20),
        (pv.ELBO(free_bits=0.01), lambda kl: kl),
    ],
)
def test_weights_change_the_loss_but_not_the_trace(linear, objective, penalty):
    approx = frozen(6, **linear.with_q(), objective=objective, batch_size=200)
    trace = approx.elbo_trace
    kl = np.sum(0.5 * (linear.sd**2 + linear.mean(linear.x) ** 2 - 1) - np.log(linear.sd)) / 200
    np.testing.assert_allclose(trace["kl_z"], kl, 1e-5)
    np.testing.assert_allclose(trace["elbo"], trace["expected_log_likelihood"] - kl, 1e-5)
    expected = trace["expected_log_likelihood"] - penalty(np.full(6, kl))
    np.testing.assert_allclose(-approx.hist / 200, expected, 1e-5)


class Switches:
    """x ~ Normal(z . w + mu, 1) with binary z, and a q that reads x."""

    def __init__(self, size, n=400):
        self.size, self.x = size, np.resize([0.5, 2.5], n)
        self.w, self.start = np.linspace(0.2, 1, size), np.linspace(-0.5, 0.5, size)
        self.z = np.array(list(itertools.product([0, 1], repeat=size)))

    def options(self):
        with pm.Model() as model:
            x = pm.Data("x", self.x)
            z = pm.Bernoulli("z", 0.3, shape=(x.shape[0], self.size))
            pm.Normal("obs", z @ self.w + pv.param("mu", 0.0), 1, observed=x)
        q = pm.Bernoulli.dist(logit_p=pv.param("logit", self.start) * x[:, None])
        return {"model": model, "local_rv": {z: q}}

    def bound(self, logit, mu=0.0, iwae=False):
        total = 0
        for x in self.x[:2]:
            log_q = stats.bernoulli.logpmf(self.z, expit(logit * x)).sum(axis=1)
            log_p = stats.bernoulli.logpmf(self.z, 0.3).sum(axis=1)
            w, q = log_p + stats.norm.logpdf(x, self.z @ self.w + mu) - log_q, np.exp(log_q)
            total += q @ np.logaddexp.outer(w, w) @ q - np.log(2) if iwae else q @ w
        return total / 2


def test_small_supports_are_summed_out_exactly():
    truth = Switches(3)
    approx = fit(0, **truth.options(), batch_size=400)
    assert approx.elbo(n_samples=1)["elbo"].mean() == pytest.approx(truth.bound(truth.start), 1e-5)
    found = gradients(approx, pv.ELBO(), 2)["logit"]
    np.testing.assert_allclose(found, [slope(truth.bound, truth.start)] * 2, atol=1e-5)


@pytest.mark.parametrize("objective", [pv.ELBO(), pv.ELBO(3, kl="monte_carlo"), pv.IWAE(2)])
def test_score_function_gradient_is_unbiased_with_a_hundredth_of_the_rows(objective):
    truth, iwae = Switches(7), isinstance(objective, pv.IWAE)
    found = gradients(fit(0, **truth.options(), batch_size=4), objective, 3000)
    assert found["logit"].std(axis=0).max() < 1.5
    assert_mean(found["logit"], slope(lambda x: truth.bound(x, iwae=iwae), truth.start))
    assert_mean(found["mu"], slope(lambda mu: truth.bound(truth.start, mu, iwae), 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("objective", [pv.ELBO(), pv.IWAE(4)])
def test_discrete_and_continuous_together(objective, rng):
    means, weights = np.array([-2.0, 0, 3]), np.array([0.2, 0.3, 0.5])
    y = rng.normal(rng.choice(means, 200, p=weights))
    with pm.Model():
        cluster = pm.Categorical("cluster", weights, shape=200)
        pm.Normal("obs", pm.Normal("z", pt.as_tensor(means)[cluster], 0.8), 0.6, observed=y)
        approx = fit(2500, objective=objective)
    joint = np.log(weights) + stats.norm.logpdf(y[:, None], means)
    exact = logsumexp(joint, axis=1)
    assert np.abs(approx.log_evidence()["log_evidence"] - exact).mean() < 0.01
    probs = approx.encode()["cluster_probs"]
    np.testing.assert_allclose(probs, np.exp(joint - exact[:, None]), atol=0.05)


@pytest.mark.parametrize("kl", ["analytic", "monte_carlo"])
@pytest.mark.parametrize("name", ["Bernoulli", "Categorical"])
def test_a_confident_discrete_q_keeps_a_finite_gradient(name, kl):
    family, logit = getattr(pm, name), pv.param("logit", 200.0)
    with pm.Model():
        z = family("z", 0.5 if name == "Bernoulli" else [0.5, 0.5], shape=4)
        pm.Normal("obs", z, observed=np.ones(4))
        q = family.dist(logit_p=logit if name == "Bernoulli" else logit * np.arange(2))
        approx = fit(3, local_rv={z: q}, objective=pv.ELBO(2, kl))
    np.testing.assert_allclose(-approx.hist / 4, stats.norm.logpdf(0) - np.log(2), 1e-5)


def hierarchy_bound(theta, n_draws, is_global):
    """The bound by quadrature, for z1 -> z2 -> x = 2 and a q in which z2 reads z1."""
    m, s, gain, shift, loading = theta
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    weights = weights / weights.sum()
    z1 = (m + s * nodes)[:, None]
    z2 = gain * z1 + shift + 0.7 * nodes
    first = stats.norm.logpdf(z1) - stats.norm.logpdf(z1, m, s)
    w = stats.norm.logpdf(z2, loading * z1) + stats.norm.logpdf(2, z2)
    w = w - stats.norm.logpdf(z2, gain * z1 + shift, 0.7)
    if is_global:  # the draws share z1, whose term counts once for the 64 rows
        pairs = np.logaddexp(w[:, :, None], w[:, None, :]) - np.log(2)
        rows = w @ weights if n_draws == 1 else pairs @ weights @ weights
        return weights @ (rows + first[:, 0] / 64)
    w, both = (w + first).ravel(), np.outer(weights, weights).ravel()
    return both @ w if n_draws == 1 else both @ np.logaddexp.outer(w, w) @ both - np.log(2)


@pytest.mark.parametrize("is_global", [False, True], ids=["local", "global"])
@pytest.mark.parametrize(
    "objective",
    [pv.ELBO(2), pv.ELBO(kl="monte_carlo"), pv.ELBO(stl=True), pv.IWAE(2), pv.IWAE(2, dreg=False)],
    ids=["analytic", "monte_carlo", "stl", "dreg", "iwae"],
)
def test_every_estimator_is_unbiased_where_one_q_reads_another(objective, is_global):
    start = [0.2, 0.1 if is_global else 0.8, 1.3, -0.4, 0.9]
    with pm.Model():
        theta = pv.param("theta", start)
        z1 = pm.Normal("z1", shape=() if is_global else 64, initval=0.2 if is_global else None)
        z2 = pm.Normal("z2", theta[4] * z1, shape=64)
        pm.Normal("obs", z2, observed=np.full(64, 2.0))
        q = {z2: pm.Normal.dist(theta[2] * z1 + theta[3], 0.7)}
        q |= {} if is_global else {z1: pm.Normal.dist(theta[0], theta[1])}
        found = gradients(fit(0, local_rv=q), objective, 600)
    if is_global:
        found["theta"][:, :2] = np.c_[found["z1_q.mu"], found["z1_q.log_sigma"] / start[1]]
    n_draws = 2 if isinstance(objective, pv.IWAE) else 1
    assert_mean(found["theta"], slope(lambda x: hierarchy_bound(x, n_draws, is_global), start))
