"""`calibrate` and `sample`, against closed forms and quadrature."""

import dataclasses
import pickle
import warnings

import arviz as az
import h5py
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pm_vae as pv
from pm_vae._marginal import progress, reweighting
from pm_vae._marginal.peak import find_peak
from tests.truth import Hierarchy, fit, small_vae

QUIET = {"random_seed": 1, "progressbar": False}


class Counts:
    """Few counts for each group, and the posterior on a grid of the mean and the log sd."""

    def __init__(self, n=25):
        rng = np.random.default_rng(0)
        self.idx = np.repeat(np.arange(n), 2)
        self.y = rng.poisson(np.exp(rng.normal(0, 1.2, n))[self.idx])
        self.mu, log_tau = np.meshgrid(np.linspace(-2, 2, 81), np.linspace(-5, 1.5, 131))
        self.tau, self.u = np.exp(log_tau), np.linspace(-12, 6, 901)
        self.prior = prior = stats.norm.pdf(self.u, self.mu[..., None], self.tau[..., None]) * 0.02
        # In the tail towards zero, the prior is narrower than the grid's step.
        narrow = self.tau < 0.05
        prior[narrow] /= prior[narrow].sum(axis=-1, keepdims=True)
        each = stats.poisson.pmf(self.y.reshape(n, 2, 1), np.exp(self.u)).prod(axis=1)
        rows = prior @ each.T
        self.likelihood = np.log(rows).sum(axis=-1)
        joint = self.likelihood + stats.norm.logpdf(self.mu) + stats.halfnorm.logpdf(self.tau, 0, 2)
        self.evidence = special.logsumexp(joint + log_tau) + np.log(0.05 * 0.05)
        self.weights = special.softmax(joint + log_tau)
        self.effects = np.einsum("ab,abu,abg->gu", self.weights, prior, 1 / rows) * each

    def model(self, points=False):
        with pm.Model() as model:
            mu = pv.param("mu", 0.0) if points else pm.Normal("mu")
            tau = pv.param("tau", 1.0, "positive") if points else pm.HalfNormal("tau", 2)
            u = pm.Deterministic("u", mu + tau * pm.Normal("z", shape=len(self.idx) // 2))
            pm.Poisson("y", pm.math.exp(u[pm.Data("idx", self.idx)]), observed=self.y)
        return model


def moments(weights, values, axis=None):
    mean = (weights * values).sum(axis=axis)
    return mean, np.sqrt((weights * values**2).sum(axis=axis) - mean**2)


def assert_moments(draws, mean, sd):
    draws = np.concatenate(np.asarray(draws))
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - mean) / sd, 0.15)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.12)


@pytest.fixture(scope="module")
def counts():
    return Counts()


@pytest.fixture(scope="module")
def calibrated(counts):
    return fit(50, model=counts.model(), group="idx").calibrate(progressbar=False)


def test_global_and_local_draws_and_the_marginal_likelihood(counts, calibrated):
    idata, found = calibrated.sample(2000), calibrated.calibration
    for name in ("mu", "tau"):
        assert_moments(idata.posterior[name], *moments(counts.weights, getattr(counts, name)))
    assert_moments(idata.posterior["u"], *moments(counts.effects, counts.u, axis=1))
    # A group without counts has a skewed posterior, which no Gaussian q has.
    empty = np.flatnonzero(counts.y.reshape(-1, 2).sum(axis=1) == 0)[0]
    mean, sd = moments(counts.effects[empty], counts.u)
    skew = counts.effects[empty] @ ((counts.u - mean) / sd) ** 3
    assert stats.skew(idata.posterior["u"][0, :, empty]) == pytest.approx(skew, abs=0.3)
    assert found.log_marginal_likelihood_error < 0.05
    assert found.log_marginal_likelihood == pytest.approx(counts.evidence, abs=0.1)
    assert (found.method, found.warnings) == ("reweighted", [])
    assert float(idata.calibration["pareto_k"]) == found.pareto_k < 0.7
    assert "Pareto k" in repr(calibrated) and "Log marginal likelihood" in repr(found)


def test_encode_gives_the_posterior(counts, calibrated):
    mean, sd = moments(counts.effects, counts.u, axis=1)
    found = calibrated.encode(var_names=["u"])
    np.testing.assert_array_less(np.abs(found["u_mean"] - mean) / sd, 0.15)
    np.testing.assert_allclose(found["u_sd"], sd, rtol=0.12)


@pytest.mark.slow
def test_every_method_works_on_a_calibrated_fit(counts, calibrated, tmp_path):
    new = {"idx": ["b", "a", "b"], "y": [3, 0, np.nan]}
    rates = np.exp(counts.u)
    prior = np.einsum("ab,abu->u", counts.weights, counts.prior)
    each = prior * stats.poisson.pmf([[0], [3]], rates)
    found = calibrated.log_evidence(new, 4000)["log_evidence"]
    np.testing.assert_allclose(found, np.log(each.sum(axis=1)), atol=0.03)
    assert calibrated.impute(new)["y"][2] == pytest.approx(each[1] @ rates / each[1].sum(), rel=0.1)
    # The ELBO lacks each group's gap, and nothing else.
    assert (
        counts.evidence - 1 < calibrated.elbo(n_samples=2000)["elbo"].sum() < counts.evidence + 0.3
    )
    logs = np.stack([counts.mu, np.log(counts.tau)])
    mean, sd = moments(counts.weights, logs, axis=(1, 2))
    np.testing.assert_allclose(calibrated.mean.eval(), mean, atol=0.1 * sd.min())
    np.testing.assert_allclose(calibrated.std.eval(), sd, rtol=0.1)
    drawn = pm.draw(calibrated.sample_node(calibrated.model["tau"], size=2000), random_seed=1)
    assert_moments(drawn[None], *moments(counts.weights, counts.tau))
    for result in (calibrated.reconstruct(new), calibrated.generate(3), calibrated.gaps(new, 50)):
        assert all(np.isfinite(x).all() for x in result.values())
    assert calibrated.sample(5, new).predictions["u"].shape == (1, 5, 2)
    assert "global_variables" in calibrated.diagnose().notes
    copy = pickle.loads(pickle.dumps(calibrated))
    with pytest.warns(UserWarning, match="undoes the calibration"):
        assert copy.refine(5, progressbar=False).calibration is None
    copy.save(tmp_path / "trained.npz")
    assert pv.load(tmp_path / "trained.npz", calibrated.model).calibration is None


def test_a_calibrated_fit_saves(counts, calibrated, tmp_path):
    calibrated.save(tmp_path / "fit.npz")
    loaded = pv.load(tmp_path / "fit.npz", counts.model())
    assert repr(loaded) == repr(calibrated)
    first, second = (x.sample(30, var_names=["tau"]).posterior["tau"] for x in (calibrated, loaded))
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_a_fit_that_a_higher_rung_has_calibrated_saves(tmp_path):
    rng = np.random.default_rng(0)
    person, item = np.divmod(np.arange(40 * 35), 35)
    y = rng.normal(rng.normal(size=40)[person] + rng.normal(size=35)[item])
    with pm.Model() as model:
        a = pm.Normal("a", 0, pm.HalfNormal("sd_a"), shape=40)
        b = pm.Normal("b", 0, pm.HalfNormal("sd_b"), shape=35)
        pm.Normal("y", a[person] + b[item], observed=y)
    calibrated = fit(10, model=model).calibrate(progressbar=False)
    assert calibrated.calibration.method == "sparse"
    calibrated.save(tmp_path / "fit.npz")
    assert repr(pv.load(tmp_path / "fit.npz", model)) == repr(calibrated)


def test_point_estimates_get_maximum_likelihood_and_standard_errors(counts):
    approx = fit(0, model=counts.model(points=True), group="idx").calibrate(progressbar=False)
    near = counts.likelihood > counts.likelihood.max() - 0.5
    x, y = counts.mu[near], counts.tau[near]
    cubic = [x**i * y**j for i in range(4) for j in range(4 - i)]
    c = np.linalg.lstsq(np.transpose(cubic), counts.likelihood[near])[0]
    powers = [(i, j) for i in range(4) for j in range(4 - i)]
    surface = np.zeros((4, 4))
    surface[tuple(np.transpose(powers))] = c
    at = [float(approx.point_estimates[name]) for name in ("mu", "tau")]

    def derivative(*axes):
        found = surface
        for axis in axes:
            found = np.polynomial.polynomial.polyder(found, axis=axis)
        return np.polynomial.polynomial.polyval2d(*at, found)

    cov = np.linalg.inv([[-derivative(i, j) for j in (0, 1)] for i in (0, 1)])
    errors = np.sqrt(np.diag(cov))
    np.testing.assert_array_less(np.abs(cov @ [derivative(0), derivative(1)]) / errors, 0.05)
    np.testing.assert_allclose(list(approx.calibration.standard_errors.values()), errors, rtol=0.07)
    assert approx.calibration.log_marginal_likelihood == pytest.approx(derivative(), abs=0.02)


def test_point_estimates_with_global_variables_integrated_out():
    """The restricted maximum likelihood of a variance, which the joint mode would miss."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(14, 6)), rng.normal(size=14)
    with pm.Model():
        mean = x @ pm.Normal("b", 0, 100, shape=6)
        pm.Normal("y", mean, pv.param("sigma", 3.0, "positive"), observed=y)
        idata = pv.sample(**QUIET)
    sigma = np.sqrt(np.linalg.lstsq(x, y)[1][0] / 8)
    assert float(idata.calibration["sigma_estimate"]) == pytest.approx(sigma, rel=0.03)
    assert float(idata.calibration["sigma_standard_error"]) == pytest.approx(sigma / 4, rel=0.25)
    sd = sigma * np.sqrt(np.diag(np.linalg.inv(x.T @ x)))
    assert_moments(idata.posterior["b"], np.linalg.lstsq(x, y)[0], sd)


@pytest.mark.slow
def test_discrete_variables_are_summed_out():
    y = np.random.default_rng(0).normal(np.repeat([0, 3], [28, 12]), np.sqrt(2))
    with pm.Model():
        kind = pm.Bernoulli("kind", pm.Beta("p", 1, 1), shape=40)
        pm.Normal("y", pm.Normal("z", 3 * kind, 1, shape=40), 1, observed=y)
        idata = pv.sample(2000, **QUIET)
    p = np.linspace(0, 1, 501)[1:-1, None]
    parts = np.array([(1 - p) * stats.norm.pdf(y, 0, 2**0.5), p * stats.norm.pdf(y, 3, 2**0.5)])
    weights = special.softmax(np.log(parts.sum(axis=0)).sum(axis=1))
    assert_moments(idata.posterior["p"], *moments(weights, p[:, 0]))
    chances = weights @ (parts[1] / parts.sum(axis=0))
    np.testing.assert_allclose(idata.posterior["kind"].mean(("chain", "draw")), chances, atol=0.04)
    sd = np.sqrt(0.5 + 2.25 * chances * (1 - chances))
    assert_moments(idata.posterior["z"], (y + 3 * chances) / 2, sd)


@pytest.mark.slow
def test_a_funnel_of_global_variables_goes_to_the_sparse_rung():
    """Eight schools, with no groups to integrate out."""
    y, sigma = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18.0]])
    with pm.Model():
        theta = pm.Normal("mu", 0, 5) + pm.HalfNormal("tau", 30) * pm.Normal("z", shape=8)
        pm.Potential("y", pm.logp(pm.Normal.dist(theta, sigma / 3), y).sum())
        idata = pv.sample(**QUIET)
    assert idata.calibration.attrs == idata.calibration.attrs | {"method": "sparse", "warnings": ""}
    mu, tau = np.meshgrid(np.linspace(-20, 30, 251), np.linspace(0.05, 59.95, 600))
    joint = stats.norm.logpdf(y, mu[..., None], np.hypot(tau[..., None], sigma / 3)).sum(axis=-1)
    joint += stats.norm.logpdf(mu, 0, 5) + stats.halfnorm.logpdf(tau, 0, 30)
    for name, values in {"mu": mu, "tau": tau}.items():
        assert_moments(idata.posterior[name], *moments(special.softmax(joint), values))
    found = float(idata.calibration["log_marginal_likelihood"])
    assert found == pytest.approx(special.logsumexp(joint) + np.log(0.02), abs=0.25)


@pytest.mark.slow
def test_the_result_goes_where_that_of_pm_sample_goes(tmp_path):
    truth = Hierarchy()
    with truth.model():
        idata = pv.sample(400, log_likelihood=True, tune=500, random_seed=1)
        drawn = pm.sample_posterior_predictive(idata, **QUIET).posterior_predictive["obs"]
    assert_moments(idata.posterior["mu"], truth.mean, truth.sd)
    assert drawn.dims == ("chain", "draw", "unit") and drawn.shape == (2, 400, 100)
    exact = stats.norm.logpdf(truth.y, idata.posterior["mu"][0, 3], 1.25**0.5)
    np.testing.assert_allclose(idata.log_likelihood["obs"][0, 3], exact, atol=1e-4)
    with warnings.catch_warnings(action="ignore"):
        assert len(az.summary(idata, var_names=["mu", "effect"])) == 101
        assert az.loo(idata).n_data_points == 100
    idata.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")


@pytest.mark.parametrize("count", [60, 6000])
@pytest.mark.slow
def test_local_draws_follow_each_global_draw(count):
    """Each row's tie to the mean is slight, but that of their average is not."""
    truth = Hierarchy(count)
    draws = pv.sample(model=truth.model(), var_names=["mu", "z"], **QUIET).posterior
    mu, z = draws["mu"].values[0], draws["z"].values[0]
    errors = (z - (mu[:, None] + 4 * truth.y) / 5) * np.sqrt(5)
    assert errors.std() == pytest.approx(1, abs=0.02)
    assert errors.mean(axis=1).std() * np.sqrt(count) == pytest.approx(1, abs=0.1)
    assert abs(np.corrcoef(mu, errors.mean(axis=1))[0, 1]) < 0.1


@pytest.mark.slow
def test_rows_on_disk(tmp_path, monkeypatch):
    truth = Hierarchy(40_000)
    # With so many rows the pilot confirms the Gaussian, unless every density counts as cheap.
    always = dataclasses.replace(reweighting.CHECKS, always_reweight_below=2**62)
    with h5py.File(tmp_path / "y.h5", "w") as file:
        start = fit(0, model=Hierarchy(2).model(), data=file.create_dataset("y", data=truth.y))
        for method, checks in (("gaussian", reweighting.CHECKS), ("reweighted", always)):
            monkeypatch.setattr(reweighting, "CHECKS", checks)
            approx = start.calibrate(progressbar=False)
            assert approx.calibration.method == method
            assert approx.mean.eval() == pytest.approx(truth.mean, abs=0.05 * truth.sd), method
            assert approx.std.eval() == pytest.approx(truth.sd, rel=0.05), method


@pytest.mark.parametrize(
    "stage", ["finding the mode", pytest.param("reweighting", marks=pytest.mark.slow)]
)
def test_an_interrupt_loses_nothing(stage, monkeypatch):
    def interrupt(self, name):
        if name.endswith(stage):
            raise KeyboardInterrupt

    truth = Hierarchy()
    approx = fit(0, model=truth.model())
    monkeypatch.setattr(progress.Progress, "stage", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        found = approx.calibrate(progressbar=False)
    assert approx.calibration is None and approx.mean.eval() == 0
    if stage == "reweighting":
        assert found.mean.eval() == pytest.approx(truth.mean, abs=0.1 * truth.sd)
        assert "interrupted" in found.diagnose().warnings["global_variables"]
    else:
        assert found is approx


def test_a_second_mode_gets_a_warning():
    with pm.Model(), pytest.warns(UserWarning, match="another mode.*'root'"):
        pm.Normal("y", pm.Normal("root", 0, 3) ** 2, 1, observed=np.full(50, 4.0))
        pv.sample(**QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_the_highest_of_many_modes_is_found(seed):
    t, w = np.linspace(0, 20, 100), np.linspace(0, 4, 8001)
    y = np.random.default_rng(0).normal(np.sin(2.7 * t), 0.7)
    with pm.Model():
        pm.Normal("y", pm.math.sin(pm.Uniform("w", 0, 4) * t), 0.7, observed=y)
        draws = pv.sample(random_seed=seed, progressbar=False).posterior["w"]
    weights = special.softmax(stats.norm.logpdf(y, np.sin(w[:, None] * t), 0.7).sum(axis=1))
    assert_moments(draws, *moments(weights, w))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_long_tail_is_no_second_mode():
    rng, a = np.random.default_rng(0), np.linspace(0.005, 1, 400)
    y = rng.poisson(20 * rng.gamma(0.15, 1, 150))
    with pm.Model():
        pm.Poisson("y", 20 * pm.Gamma("rate", pm.Exponential("a", 1), 1, shape=150), observed=y)
        draws = pv.sample(**QUIET).posterior["a"]
    weights = special.softmax(stats.nbinom.logpmf(y, a[:, None], 1 / 21).sum(axis=1) - a)
    assert_moments(draws, *moments(weights, a))


def test_estimates_that_are_not_identified_get_a_warning():
    with pm.Model(), pytest.warns(UserWarning, match="no clear maximum in 'a', 'b'"):
        pm.Normal("y", pv.param("a", 0.0) + pv.param("b", 0.0), observed=np.arange(5.0))
        fit(0).calibrate(progressbar=False)


@pytest.mark.slow
def test_network_weights_stay_fixed(linear):
    approx = fit(1000, model=small_vae(linear.x), data=linear.x)
    found = approx.calibrate(progressbar=False)
    for name, value in approx.point_estimates.items():
        assert np.array_equal(found.point_estimates[name], value) == (name != "sigma")
    assert "69 network weights stay fixed" in repr(found)
    evidence = found.log_evidence(n_samples=3000)["log_evidence"].values.sum()
    assert found.calibration.log_marginal_likelihood == pytest.approx(evidence, abs=1)


@settings(max_examples=40)
@given(st.integers(1, 6), st.integers(0, 1000))
def test_the_mode_of_a_regression_is_found_at_any_scale(size, seed):
    rng = np.random.default_rng(seed)
    plain = np.c_[np.ones(300), rng.normal(size=(300, size))]
    mixing = np.diag(np.r_[1, 10 ** rng.uniform(-4, 5, size)])
    mixing[0, 1:] = np.diag(mixing)[1:] * 10 ** rng.uniform(-1, 2.5, size)
    y = rng.poisson(np.exp(rng.uniform(0, 12) + plain @ rng.normal(0, 0.3, size + 1)))
    x = plain @ mixing

    def target(b):
        with np.errstate(all="ignore"):
            value, gradient = y @ (x @ b) - np.exp(x @ b).sum(), (y - np.exp(x @ b)) @ x
        return value if np.isfinite([value, *gradient]).all() else -np.inf, gradient

    peak = find_peak(target, np.zeros(size + 1), np.zeros(size + 1, bool))
    rate = np.exp(x @ peak.point)
    root = np.linalg.solve(mixing, np.linalg.inv(np.linalg.cholesky(plain.T * rate @ plain)).T)
    assert peak.is_mode and np.linalg.norm(target(peak.point)[1] @ root) < 0.15
    np.testing.assert_allclose(peak.sd, np.linalg.norm(root, axis=1), rtol=0.05)
