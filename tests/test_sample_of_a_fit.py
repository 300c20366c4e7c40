"""`approx.sample()` gives the posterior, whatever q is."""

import numpy as np
import pymc as pm
import pytest

import pm_vae as pv
from pm_vae._api import posterior
from tests.truth import LinearGaussian, fit


def test_it_calibrates_once_and_leaves_the_fit_as_it_was(rng, monkeypatch):
    x = np.c_[np.ones(50), rng.normal(3, 1, 50)]
    y = x @ [1, 0.5] + rng.normal(size=50)
    with pm.Model():
        pm.Normal("y", pm.Data("x", x) @ pm.Normal("b", 0, 10, shape=2), 1, observed=y)
        approx = fit(1000, global_guide="meanfield")
    cov = np.linalg.inv(x.T @ x + np.eye(2) / 100)
    before, calls, calibrated = repr(approx), [], posterior.calibrated
    monkeypatch.setattr(
        posterior, "calibrated", lambda *a, **k: calls.append(1) or calibrated(*a, **k)
    )

    def draws(**options):
        return approx.sample(2000, **options).posterior["b"].values[0]

    own, found = draws(calibrate=False), draws()
    np.testing.assert_allclose(np.cov(found.T), cov, rtol=0.15)
    np.testing.assert_allclose(found.mean(axis=0), cov @ x.T @ y, atol=0.05)
    assert own[:, 0].std() < 0.5 * found[:, 0].std()
    np.testing.assert_array_equal(draws(), found)
    np.testing.assert_array_equal(draws(calibrate=False), own)
    assert (len(calls), repr(approx), approx.calibration) == (1, before, None)
    approx.refine(1, progressbar=False).sample(10)
    assert len(calls) == 2


def test_rows_come_from_their_posterior_and_not_from_a_diagonal_q():
    linear = LinearGaussian(40, correlated=True)
    approx = fit(100, model=linear.model(), local_rv={"z": pv.guides.Diagonal()})
    z = approx.sample(1000, linear.x[:10]).predictions["z"].values[0]
    residuals = z - (linear.x[:10] - linear.b) @ linear.gain
    np.testing.assert_allclose(np.cov(residuals.reshape(-1, 2).T), linear.cov, rtol=0.1)
    assert np.abs(residuals.mean(axis=0)).max() < 0.1


def test_out_of_reach_it_says_that_the_draws_are_those_of_q(rng, tmp_path):
    bayesian = fit(5, model=pv.models.vae(rng.random((30, 4)) > 0.5, 2, hidden=[8], weight_sigma=1))
    with pytest.warns(UserWarning, match="q's own draws.*weights of a network"):
        found = bayesian.sample(20)
    np.testing.assert_array_equal(
        found.posterior["z"], bayesian.sample(20, calibrate=False).posterior["z"]
    )

    def declare(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mean"), 1, observed=pm.Data("rows", y))
        return model

    fit(5, model=declare(rng.normal(size=20))).save(tmp_path / "fit")
    loaded = pv.load(tmp_path / "fit", declare(np.zeros(2)))
    with pytest.warns(UserWarning, match="q's own draws.*without its training data"):
        loaded.sample(20, np.zeros(3))
