"""Rows whose q is useless get the right evidence and the right draws all the same."""

import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pm_vae as pv
from tests.truth import assert_mean, fit


class Sharp:
    """Factor analysis with little noise. A fit's q is the prior, far too wide to be of use."""

    sigma = 0.2

    def __init__(self, size=14, width=20, n=24, with_global=False):
        rng = np.random.default_rng(0)
        self.w, self.with_global = rng.normal(size=(size, width)), with_global
        self.x = rng.normal(size=(n, size)) @ self.w + rng.normal(0, self.sigma, (n, width))
        self.cov = self.w.T @ self.w + self.sigma**2 * np.eye(width)
        self.holed = np.where(np.arange(width) < 3, np.nan, self.x)
        self.gain = np.linalg.solve(self.cov[3:, 3:], self.cov[3:, :3])
        self.hole_sd = np.sqrt(np.diag(self.cov[:3, :3] - self.cov[:3, 3:] @ self.gain))

    def fitted(self, guide=None):
        with pm.Model():
            x = pv.Data("x", self.x)
            z = pm.Normal("z", shape=(x.shape[0], len(self.w)))
            shift = pm.Normal("shift", 0, 0.05) if self.with_global else 0
            pm.Normal("obs", z @ self.w + shift, self.sigma, observed=x)
            prior = pm.Normal.dist(pt.zeros((x.shape[0], len(self.w))), 1)
            return fit(0, local_rv={"z": guide or prior})

    def evidence(self, first=0, shift=0.0, shift_sd=0.0):
        cov = self.cov[first:, first:] + shift_sd**2
        return stats.multivariate_normal(cov=cov).logpdf(self.x[:, first:] - shift)


@pytest.fixture(scope="module")
def sharp():
    return Sharp()


@pytest.fixture(scope="module")
def useless(sharp):
    return sharp.fitted()


def assert_covered(found, exact, largest_error=0.15):
    errors = found["log_evidence"].values - exact
    np.testing.assert_array_less(np.abs(errors), 4 * found["mcse"] + 0.002)
    assert found["mcse"].mean() < largest_error and found["reliable"].all()
    assert_mean(errors, 0, 0.01)


def test_the_default_closes_the_gap_that_importance_sampling_leaves(sharp, useless):
    papers, found = useless.log_evidence(method="importance"), useless.log_evidence()
    assert (papers["log_evidence"] < sharp.evidence() - 100).all() and not papers["reliable"].any()
    assert (papers["rung"] == 1).all() and (found["rung"] == 2).all()
    assert_covered(found, sharp.evidence())
    assert_covered(useless.log_evidence(sharp.holed), sharp.evidence(3))


def test_a_good_q_stops_at_once(linear):
    approx = fit(0, **linear.with_q(0.02, 1.1))
    xr.testing.assert_identical(approx.log_evidence(), approx.log_evidence(method="importance"))
    with pytest.raises(ValueError, match="method"):
        approx.log_evidence(method="annealing")


def test_a_climb_does_not_depend_on_chunks_or_company(sharp, useless):
    whole = useless.log_evidence()["log_evidence"]
    np.testing.assert_allclose(useless.log_evidence(chunk_size=5)["log_evidence"], whole)
    np.testing.assert_allclose(useless.log_evidence(sharp.x[7:9])["log_evidence"], whole[7:9])


def test_imputed_cells_have_their_conditional_mean_and_spread(sharp, useless):
    mean = sharp.x[:, 3:] @ sharp.gain
    found = useless.impute(sharp.holed)["obs"].values
    np.testing.assert_array_equal(found[:, 3:], sharp.x[:, 3:])
    np.testing.assert_array_less(np.abs(found[:, :3] - mean) / sharp.hole_sd, 0.4)
    scores = (
        useless.impute(sharp.holed, 100, draws=30)["obs"].values[..., :3] - mean
    ) / sharp.hole_sd
    assert stats.kstest(scores.ravel(), "norm").statistic < 0.04


@pytest.mark.parametrize("n_given", [1, 24])
def test_rows_generated_under_far_conditions_follow_them(sharp, useless, n_given):
    drawn = useless.generate(n_given * (300 if n_given == 1 else 1), sharp.holed[:n_given])
    scores = (drawn["obs"].values[:, :3] - sharp.x[:n_given, 3:] @ sharp.gain) / sharp.hole_sd
    assert stats.kstest(scores.ravel(), "norm").pvalue > 0.005


def test_gaps_the_log_likelihood_and_the_diagnosis_climb_too(sharp, useless):
    exact = sharp.evidence()
    np.testing.assert_allclose(useless.gaps(steps=5)["log_evidence"], exact, atol=0.1)
    found = useless.sample(3, log_likelihood=True, calibrate=False).log_likelihood["obs"][0]
    np.testing.assert_allclose(found, np.broadcast_to(exact, (3, 24)), atol=0.1)
    text = useless.diagnose().notes["unreliable_evidence"]
    assert "100% of the rows needed more" in text and re.search(r"bounds -?0\.0\d ±", text)


@pytest.mark.slow
def test_a_flow_climbs_as_well(sharp):
    assert_covered(sharp.fitted(pv.guides.IAF()).log_evidence(), sharp.evidence())


@pytest.mark.slow
def test_global_variables_are_averaged_over_and_each_draw_has_its_own_likelihood():
    truth = Sharp(with_global=True)
    approx = truth.fitted()
    mean, sd = float(approx.mean.eval()[0]), float(approx.std.eval()[0])
    found = approx.log_evidence()
    errors = found["log_evidence"] - truth.evidence(0, mean, sd)
    np.testing.assert_array_less(np.abs(errors), 3 * found["mcse"])
    assert found["mcse"].max() < 0.3
    # The global draws move each row by several sds, so their ratios are noisy, but not biased.
    for n_samples, error in ((200, 0.15), (1600, 0.06)):
        idata = approx.sample(40, log_likelihood=True, n_samples=n_samples, calibrate=False)
        exact = [truth.evidence(0, shift) for shift in idata.posterior["shift"].values[0]]
        assert np.abs(idata.log_likelihood["obs"].values[0] - exact).mean() < error


@pytest.mark.slow
def test_a_hierarchy_under_a_summed_out_class(rng):
    centres, y = np.array([-3.0, 0, 4]), rng.normal(0, 3, (20, 1)) + rng.normal(0, 0.5, (20, 6))
    with pm.Model():
        label = pm.Categorical("label", [0.2, 0.3, 0.5], shape=20)
        level = pm.Normal("level", pt.as_tensor(centres)[label], 1)
        cells = pm.Normal("cells", level[:, None], 0.5, shape=(20, 6))
        pm.Normal("y", cells, 0.05, observed=y)
        priors = {"level": pm.Normal.dist(np.zeros(20), 3), "cells": pm.Normal.dist(0 * y, 3)}
        found = fit(0, local_rv=priors).log_evidence()
    cov = 1 + (0.25 + 0.05**2) * np.eye(6)
    terms = [stats.multivariate_normal(np.full(6, c), cov).logpdf(y) for c in centres]
    assert (found["rung"] > 1).all()
    assert_covered(found, special.logsumexp(terms, axis=0, b=[[0.2], [0.3], [0.5]]))


@pytest.mark.slow
def test_groups_with_a_positive_variable_and_missing_outcomes(rng):
    idx = rng.permutation(np.repeat(np.arange(12), rng.integers(20, 200, 12)))
    y = rng.poisson(rng.gamma(2, 20, 12)[idx]).astype(float)
    y[::7] = np.nan
    with pm.Model():
        rate = pm.Gamma("rate", 2, 0.05, shape=12)
        pm.Poisson("y", rate[pm.Data("idx", idx)], observed=pv.Data("counts", y))
        approx = fit(0, group="idx", local_rv={"rate": pm.Gamma.dist(2, np.full(12, 0.05))})
    seen = ~np.isnan(y)
    total, count = np.bincount(idx[seen], y[seen]), np.bincount(idx[seen])
    exact = 2 * np.log(0.05) + special.gammaln(2 + total) - (2 + total) * np.log(0.05 + count)
    found = approx.log_evidence()
    assert (found["rung"] > 1).all()
    assert_covered(found, exact - np.bincount(idx[seen], special.gammaln(y[seen] + 1)))
    mean, sd = (2 + total) / (0.05 + count), np.sqrt(2 + total) / (0.05 + count)
    filled = approx.impute()["y"].values
    np.testing.assert_array_less((np.abs(filled - mean[idx]) / sd[idx])[~seen], 0.4)


@pytest.mark.slow
def test_a_deep_decoder_is_held_against_quadrature_and_the_sandwich():
    digits = pv.datasets.digits()
    train, test = (x.reshape(-1, 64) / 255 for x in (digits.x_train, digits.x_test[:40]))
    with pm.Model():
        x = pm.Data("x", train)
        mean = pv.nets.MLP([32, 64])(pm.Normal("z", shape=(x.shape[0], 2)))
        pm.Normal("obs", mean, 0.25, observed=x)
        approx = fit(1500)
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 501)] * 2), axis=-1).reshape(-1, 2)
    means = approx.decode({"z": grid})["obs"].values.astype(float)
    squares = (test**2).sum(axis=1)[:, None] - 2 * test @ means.T + (means**2).sum(axis=1)
    terms = -squares / (2 * 0.25**2) + stats.norm.logpdf(grid).sum(axis=1)
    exact = special.logsumexp(terms, axis=1) + np.log(0.02**2) + 64 * stats.norm.logpdf(0, 0, 0.25)
    errors = approx.log_evidence(test)["log_evidence"].values - exact
    assert abs(errors.mean()) < 0.05 and np.abs(errors).max() < 0.5
    assert "simulated from the fit" in approx.diagnose(test).notes["unreliable_evidence"]


@pytest.mark.slow
@pytest.mark.parametrize("with_global", [False, True])
def test_rows_of_over_64_values_are_calibrated(with_global, tmp_path):
    truth = Sharp(70, 80, 6, with_global)
    calibrated = truth.fitted().calibrate(progressbar=False)
    joint = np.kron(np.eye(6), truth.cov) + with_global * 0.05**2
    found = calibrated.calibration
    exact = stats.multivariate_normal(cov=joint).logpdf(truth.x.ravel())
    assert found.log_marginal_likelihood == pytest.approx(exact, abs=0.15)
    loadings = np.kron(np.eye(6), truth.w)
    gain = np.linalg.solve(joint, loadings.T).T
    mean, sd = gain @ truth.x.ravel(), np.sqrt(1 - (gain * loadings).sum(axis=1))
    draws = calibrated.sample(500).posterior["z"].values.reshape(500, -1)
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - mean) / sd, 0.25)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.15)
    np.testing.assert_array_less(
        np.abs(calibrated.encode()["z_mean"].values.ravel() - mean) / sd, 0.25
    )
