"""The plain fit's defaults, and what `diagnose` says of its global variables."""

import re

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pm_vae as pv
from tests.truth import Hierarchy, LinearGaussian, fit


@pytest.mark.slow
def test_a_rows_variables_get_one_q_with_correlations():
    truth = LinearGaussian(correlated=True)
    with pm.Model():
        a, b = (pm.Normal(name, shape=(200, 1)) for name in "ab")
        pm.Normal("x", a * truth.w[0] + b * truth.w[1] + truth.b, truth.sigma, observed=truth.x)
        draws = fit(3000).sample(500, calibrate=False).posterior
    z = np.concatenate([draws["a"][0], draws["b"][0]], axis=-1) - truth.mean(truth.x)
    np.testing.assert_allclose(np.cov(z.reshape(-1, 2).T), truth.cov, rtol=0.15)


def _regression(x):
    y = x @ [1.0, 0.5] + np.random.default_rng(1).normal(size=len(x))
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 100) + x[:, 1] * pm.Normal("b", 0, 100)
        pm.Normal("y", mean, 1, observed=y)
    cov = np.linalg.inv(x.T @ x + np.eye(2) / 1e4)
    return model, cov @ x.T @ y, cov


def test_diagnose_names_the_sds_that_are_off_and_is_quiet_when_they_are_right():
    model, mean, cov = _regression(np.c_[np.ones(100), np.linspace(2, 5, 100)])
    approx = fit(4000, model=model)
    np.testing.assert_allclose(approx.cov.eval(), cov, rtol=0.25)
    np.testing.assert_array_less(np.abs(approx.mean.eval() - mean) / np.diag(cov) ** 0.5, 0.3)
    report = approx.diagnose()
    assert not report.warnings and "agree" in report.notes["global_variables"]
    found = fit(4000, model=model, global_guide="meanfield").diagnose().warnings
    factor = re.search(
        r"the sd of 'a', 'b' is up to (\S+) times too small", found["global_variables"]
    )
    assert float(factor[1]) == pytest.approx(np.sqrt(cov[0, 0] * 100), rel=0.15)
    assert "the mean" not in found["global_variables"]


@pytest.mark.slow
def test_diagnose_sees_what_local_variables_do_to_a_global_one():
    rng = np.random.default_rng(0)
    with pm.Model():
        z = pm.Normal("z", pm.Normal("mu", 0, 5), 0.2, shape=100)
        pm.Normal("y", z, 1, observed=rng.normal(2, 1, 100))
        found = fit(3000).diagnose().warnings["global_variables"]
    factor = re.search(r"the sd of 'mu' is up to (\S+) times too small", found)
    assert float(factor[1]) == pytest.approx(np.sqrt(1.04) / 0.2, rel=0.2)


@pytest.mark.slow
def test_diagnose_says_when_it_could_not_check(tmp_path):
    fit(1000, model=Hierarchy().model()).save(tmp_path / "fit.npz")
    report = pv.load(tmp_path / "fit.npz", Hierarchy(3).model()).diagnose(Hierarchy().y)
    assert "The global variables could not be checked." in repr(report).splitlines()[0]
    assert "without its rows" in report.notes["global_variables_unchecked"]


@pytest.mark.parametrize("steps", [100, 300])
@pytest.mark.slow
def test_a_short_fit_is_not_converged_though_its_rate_has_decayed(digits, steps):
    approx = fit(steps, model=pv.models.vae(digits.x_train, 4))
    before = approx.elbo()
    # After 20 epochs, only new rows can tell a gain from overfitting.
    held_out = digits.x_test if steps > 20 * len(digits.x_train) / 128 else None
    assert "not_converged" in approx.diagnose(held_out).warnings
    assert len(approx.hist) == steps and approx.elbo().equals(before)


@pytest.mark.slow
def test_advice_does_not_contradict_itself(digits):
    approx = fit(600, model=pv.models.vae(digits.x_train[:40], 8))
    report = approx.diagnose(digits.x_test)
    assert "overfitted" in report.warnings and "Train on" not in repr(report)


@pytest.mark.parametrize("as_points", [False, True])
def test_raw_covariates_and_exposures(as_points):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(400), rng.normal(1960, 12, 400), rng.lognormal(10.5, 0.5, 400)]
    exposure = rng.uniform(1e6, 1e7, 400)
    y = rng.poisson(exposure * np.exp(x @ [7.0, -0.01, 4e-6]))
    with pm.Model():
        b = pv.param("b", np.zeros(3)) if as_points else pm.Normal("b", 0, 100, shape=3)
        pm.Poisson("y", exposure * pm.math.exp(x @ b), observed=y)
        approx = fit(2000)
    plain = np.linalg.qr(x)[0]
    found = optimize.root(
        lambda c: plain.T @ (y - exposure * np.exp(plain @ c)), plain.T @ np.log((y + 1) / exposure)
    )
    mode = np.linalg.lstsq(x, plain @ found.x)[0]
    cov = np.linalg.inv(x.T * (exposure * np.exp(x @ mode)) @ x)
    error = (approx.point_estimates["b"] if as_points else approx.mean.eval()) - mode
    assert error @ np.linalg.solve(cov, error) < 0.5
    if not as_points:
        np.testing.assert_allclose(approx.std.eval(), np.diag(cov) ** 0.5, rtol=0.25)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("group", [None, "idx"])
def test_raw_covariates_beside_local_variables(group, tmp_path):
    rng = np.random.default_rng(0)
    x, idx = np.c_[np.ones(300), rng.normal(1960, 12, 300)], np.arange(300)
    y = x @ [-50, 0.1] + rng.normal(0, 1.25**0.5, 300)
    with pm.Model() as model:
        z = pm.Normal("z", x @ pm.Normal("b", 0, 1000, shape=2), 1, shape=300)
        pm.Normal("y", z[pm.Data("idx", idx)] if group else z, 0.5, observed=y)
        approx = fit(4000, group=group)
    cov = 1.25 * np.linalg.inv(x.T @ x)
    error = approx.mean.eval() - np.linalg.lstsq(x, y)[0]
    assert error @ np.linalg.solve(cov, error) < 0.5
    assert "global_variables" not in approx.diagnose().warnings
    approx.save(tmp_path / "fit.npz")
    loaded = pv.load(tmp_path / "fit.npz", model).refine(5, progressbar=False)
    np.testing.assert_allclose(loaded.hist, approx.refine(5, progressbar=False).hist)


@pytest.mark.slow
def test_a_few_precise_units_among_many_vague_ones(rng):
    se = np.ones(5000)
    precise = np.arange(20) * 250
    se[precise] = 0.003
    y = rng.normal(rng.normal(0, 0.3, 5000), se)
    # At the mean, a unit's line is straight along each global value, and bends only across both.
    y[precise[::2]] = y.mean()
    with pm.Model():
        z = pm.Normal("z", shape=5000)
        theta = pm.Deterministic("theta", pm.Normal("mu") + pm.HalfNormal("tau") * z)
        pm.Normal("y", theta, se, observed=y)
        idata = pv.sample(random_seed=1, progressbar=False, var_names=["theta"])
    # The prior is a hundred times as wide as such a unit's own error.
    errors = (idata.posterior["theta"].values[0][:, precise] - y[precise]) / 0.003
    np.testing.assert_allclose(errors.std(axis=0), 1, atol=0.1)
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.15)


@pytest.mark.slow
def test_the_log_likelihoods_of_skewed_groups_add_up(rng):
    group = np.repeat(np.arange(400), 6)
    y = rng.random(2400) < special.expit(rng.normal(-1.5, 4, 400)[group])
    with pm.Model():
        u = pm.Normal("u", pm.Normal("mu", 0, 3), pm.HalfNormal("tau", 5), shape=400)
        pm.Bernoulli("y", logit_p=u[group], observed=y)
        idata = pv.sample(5, log_likelihood=True, random_seed=1, progressbar=False)
    grid, ones = np.linspace(-8, 8, 801), np.bincount(group, y)[:, None]
    for draw in range(5):
        mu, tau = (float(idata.posterior[name][0, draw]) for name in ("mu", "tau"))
        chance = special.expit(mu + tau * grid)
        exact = np.log(chance**ones * (1 - chance) ** (6 - ones) @ stats.norm.pdf(grid) * 0.02)
        errors = idata.log_likelihood["y"].values[0, draw] - exact
        assert np.abs(errors).max() < 0.01 and abs(errors.sum()) < 0.05
