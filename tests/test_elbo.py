"""The bound and its fit, against closed forms."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pm_vae as pv
from tests.truth import Hierarchy, LinearGaussian, assert_mean, fit, frozen, rho


def test_exact_posterior_gives_exact_evidence_in_every_row(linear):
    approx = fit(0, **linear.with_q(), dtype="float64")
    elbo = approx.elbo(n_samples=1, kl="monte_carlo")["elbo"]
    np.testing.assert_allclose(elbo, linear.evidence, rtol=1e-9)
    evidence = approx.log_evidence(n_samples=30)
    np.testing.assert_allclose(evidence["log_evidence"], linear.evidence, rtol=1e-9)
    assert (evidence["pareto_k"] == -np.inf).all()
    np.testing.assert_allclose(evidence[["gap", "mcse"]].to_array(), 0, atol=1e-8)


def test_a_float32_fit_leaves_no_trace_in_a_float64_one():
    linear = LinearGaussian()
    single = fit(5, **linear.with_q())
    single.elbo()
    double = fit(0, **linear.with_q(), dtype="float64")
    elbo = double.elbo(n_samples=1, kl="monte_carlo")["elbo"]
    np.testing.assert_allclose(elbo, linear.evidence, rtol=1e-9)


def test_automatic_encoder_finds_the_posterior(linear, linear_fit):
    elbo = linear_fit.elbo(n_samples=200, kl="monte_carlo")["elbo"]
    assert 0 <= linear.evidence.mean() - elbo.mean() < 0.05
    encoded = linear_fit.encode()
    np.testing.assert_allclose(encoded["z_mean"], linear.mean(linear.x), atol=0.15)
    np.testing.assert_allclose(encoded["z_sd"].mean("row"), linear.sd, rtol=0.05)


@pytest.mark.parametrize("batch_size", [1, 7, 19, 20])
def test_every_row_counts_once_in_an_epoch_at_any_batch_size(batch_size):
    linear = LinearGaussian(20)
    approx = frozen(
        None,
        epochs=2,
        **linear.with_q(),
        batch_size=batch_size,
        objective=pv.ELBO(kl="monte_carlo"),
    )
    sizes = np.diff([*range(0, 20, batch_size), 20])
    totals = approx.hist.reshape(2, -1) @ sizes / 20
    np.testing.assert_allclose(-totals, linear.evidence.sum(), rtol=1e-5)


def test_epochs_are_shuffled_afresh():
    approx = frozen(
        40, **LinearGaussian(20).with_q(), batch_size=1, objective=pv.ELBO(kl="monte_carlo")
    )
    first, second = approx.hist.reshape(2, 20)
    np.testing.assert_allclose(np.sort(first), np.sort(second), rtol=1e-5)
    assert not np.allclose(first, second, rtol=1e-3)


@pytest.mark.parametrize("kl", ["analytic", "monte_carlo"])
def test_both_forms_estimate_the_same_bound(linear, kl):
    approx = frozen(300, **linear.with_q(0.3, 1.4), batch_size=200, objective=pv.ELBO(3, kl=kl))
    assert approx.kl_forms == {"z": kl}
    assert_mean(approx.elbo_trace["elbo"], linear.evidence.mean() - linear.kl(0.3, 1.4))
    np.testing.assert_allclose(approx.hist, -200 * approx.elbo_trace["elbo"], rtol=1e-5)
    assert (approx.elbo_trace["kl_z"].std() < 1e-4) == (kl == "analytic")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [10, 100])
def test_global_mean_matches_its_exact_posterior(batch_size):
    truth = Hierarchy()
    draws = fit(model=truth.model(), batch_size=batch_size).sample(
        4000, var_names="mu", calibrate=False
    )
    mu = draws.posterior["mu"]
    assert abs(mu.mean() - truth.mean) < 0.25 * truth.sd
    # Mean field has the precision of mu given z.
    assert mu.std() == pytest.approx((1 / 4 + 100) ** -0.5, rel=0.1)


@pytest.mark.slow
def test_a_q_given_the_global_variable_recovers_its_sd():
    truth = Hierarchy()
    guide = pv.guides.Diagonal(hidden=[], given=["mu"])
    approx = fit(model=truth.model(), local_rv={"z": guide})
    exact = stats.multivariate_normal(np.zeros(100), 4 + 1.25 * np.eye(100)).logpdf(truth.y)
    assert approx.elbo(n_samples=2000)["elbo"].sum() == pytest.approx(exact, abs=0.3)
    mu = approx.sample(4000, var_names="mu", calibrate=False).posterior["mu"]
    assert mu.std() == pytest.approx(truth.sd, rel=0.07)


def regression(rng):
    x = rng.normal(size=(80, 2)) @ [[1, 0.8], [0, 0.6]]
    return x, x @ [1.0, -2.0] + 0.5 + rng.normal(0, 0.7, 80)


@pytest.mark.slow
def test_without_local_variables_it_agrees_with_advi(rng):
    x, y = regression(rng)
    with pm.Model():
        beta, sigma = pm.Normal("beta", 0, 3, shape=2), pm.HalfNormal("sigma", 2)
        pm.Normal("obs", pm.Data("x", x) @ beta, sigma, observed=y)
        ours = fit(batch_size=20, global_guide="meanfield").sample(4000, calibrate=False).posterior
        advi = pm.fit(
            15_000, obj_optimizer=pm.adam(learning_rate=1e-3), random_seed=1, progressbar=False
        )
    theirs = advi.sample(4000, random_seed=1).posterior
    for name in ("beta", "sigma"):
        a, b = ours[name].values[0], theirs[name].values[0]
        np.testing.assert_allclose(a.mean(axis=0), b.mean(axis=0), atol=0.04)
        np.testing.assert_allclose(a.std(axis=0), b.std(axis=0), rtol=0.15)


@pytest.mark.slow
def test_full_rank_global_guide_finds_the_exact_covariance(rng):
    x, y = regression(rng)
    x = x + 1
    with pm.Model():
        mean = pm.Normal("a", 0, 3) + pm.Data("x", x) @ pm.Normal("beta", 0, 3, shape=2)
        pm.Normal("obs", mean, 0.7, observed=y)
        draws = fit(global_guide="fullrank").sample(4000, calibrate=False).posterior
    design = np.c_[np.ones(80), x]
    cov = np.linalg.inv(np.eye(3) / 9 + design.T @ design / 0.49)
    found = np.c_[draws["a"].values[0], draws["beta"].values[0]]
    np.testing.assert_allclose(found.mean(axis=0), cov @ design.T @ y / 0.49, atol=0.02)
    np.testing.assert_allclose(np.cov(found.T), cov, atol=0.12 * cov.max())


@pytest.mark.parametrize("form", [tuple, lambda pair: dict(zip(("mu", "rho"), pair))])
def test_pymc3_form_of_q(linear, form):
    model = linear.model()
    q = form((linear.mean(model["x"]), rho(linear.sd)))
    approx = fit(0, model=model, local_rv={model["z"]: q})
    np.testing.assert_allclose(approx.elbo(kl="monte_carlo")["elbo"], linear.evidence, rtol=1e-5)


@pytest.mark.slow
def test_posterior_means_agree_with_nuts(rng):
    group = rng.integers(3, size=150)
    counts = rng.poisson(np.exp(1.5 + 0.5 * group + rng.normal(0, 0.6, 150))[:, None], (150, 3))
    with pm.Model():
        means = pm.Normal("means", 0, 3, shape=3)
        tau = pm.HalfNormal("tau", 1)
        z = pm.Normal("z", means[pm.Data("group", group)], tau)
        pm.Poisson("obs", pm.math.exp(z)[:, None], observed=pm.Data("y", counts))
        ours = fit().sample(2000, calibrate=False).posterior
        nuts = pm.sample(1500, chains=2, cores=1, random_seed=1, progressbar=False).posterior
    for name in ("means", "tau", "z"):
        dims = ("chain", "draw")
        distance = (ours[name].mean(dims).values - nuts[name].mean(dims)) / nuts[name].std(dims)
        assert np.abs(distance).max() < 0.35
