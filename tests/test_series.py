"""A chain in each row, without a network: exact where the model is linear and Gaussian."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import pm_vae as pv
from pm_vae._graph.stretch import Unstretchable, continued
from pm_vae._model.refusals import Refusal
from pm_vae._variational.lengths import strata
from pm_vae._whole.ladder import Whole
from tests import series
from tests.cases import sampled
from tests.series import covariance_of_noisy_ar, noisy_ar, padded, simulated
from tests.truth import fit


@pytest.fixture(scope="module")
def y():
    found = padded(simulated(np.random.default_rng(0), 8, 11), [11, 11, 9, 6, 4, 2, 1, 0])
    found[1, 3:6] = np.nan
    return found


@pytest.fixture(scope="module")
def exact(y):
    return fit(0, model=noisy_ar(y))


def assert_forecasts(found, rows, covariance, n_draws):
    """Each mean and sd is within 4.5 of its standard errors."""
    for row, draws in zip(rows, found.transpose(found.dims[1], "draw", "step").to_numpy()):
        end = np.flatnonzero(~np.isnan(np.r_[0, row])).max()
        whole = covariance(max(end + draws.shape[1], len(row)))
        ahead = slice(end, end + draws.shape[1])
        mean, sd = series.given(row, whole, whole[ahead], whole[ahead, ahead])
        assert np.abs((draws.mean(axis=0) - mean) / sd).max() < 4.5 / np.sqrt(n_draws)
        assert np.abs(draws.std(axis=0) / sd - 1).max() < 4.5 / np.sqrt(2 * n_draws)


def test_evidence_states_and_imputations_are_a_kalman_smoothers(exact, y):
    whole = covariance_of_noisy_ar(11)
    found = exact.log_evidence(n_samples=100)
    np.testing.assert_allclose(found.log_evidence, series.log_likelihoods(y, whole), atol=1e-6)
    np.testing.assert_allclose(found.gap, 0, atol=1e-6)
    signal = whole - np.eye(11)
    means, sds = np.array([series.given(row, whole, signal, signal) for row in y]).swapaxes(0, 1)
    states = exact.encode()
    np.testing.assert_allclose(states.z_mean, means, atol=1e-6)
    np.testing.assert_allclose(states.z_sd, sds, atol=1e-6)
    assert "Gaussian chain" in repr(exact)


def test_forecasts_go_past_the_longest_series(exact, y):
    found = exact.forecast(None, 5, draws=4000)
    assert found.obs.dims == ("draw", "person", "step") and list(found.step) == [1, 2, 3, 4, 5]
    assert list(found.length) == [11, 11, 9, 6, 4, 2, 1, 0]
    assert_forecasts(found.obs, y, covariance_of_noisy_ar, 4000)


@pytest.mark.slow
def test_imputations_and_draws_reach_into_the_padding(exact, y):
    whole = covariance_of_noisy_ar(11)
    signal = whole - np.eye(11)
    means, sds = np.array([series.given(row, whole, signal, signal) for row in y]).swapaxes(0, 1)
    np.testing.assert_allclose(exact.impute().obs, np.where(np.isnan(y), means, y), atol=0.15)
    z = exact.sample(2000).posterior["z"][0]
    np.testing.assert_allclose(z.mean("draw"), means, atol=0.1)
    np.testing.assert_allclose(z.std("draw"), sds, rtol=0.08)
    np.testing.assert_allclose(np.cov(exact.generate(5000).obs.T), whole, atol=0.2)
    assert exact.generate(3, np.full((1, 30), np.nan)).obs.shape == (3, 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(series.SIGNALS, ["random walk", "second order", "scan"]))
def test_linear_models_are_exact_at_any_length(name, y, rng):
    model, covariance = series.linear(name, y)
    approx = fit(0, model=model)
    longer = padded(rng.multivariate_normal(np.zeros(14), covariance(14), 4), [14, 9, 3, 1])
    longer[0, 5] = np.nan
    expected = series.log_likelihoods(longer, covariance(14))
    np.testing.assert_allclose(approx.elbo(longer, 1).elbo, expected, atol=1e-5)
    assert_forecasts(approx.forecast(longer, 3, draws=3000).obs, longer, covariance, 3000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a level for each series", "scan"])
def test_an_exact_q_leaves_no_noise_in_the_gradient(name, y):
    model, covariance = series.linear(name, y)
    approx = fit(1, model=model, obj_optimizer=pm.sgd(learning_rate=1e-3), dtype="float64")

    def evidence(log_noise):
        added = (np.exp(2 * log_noise) - 0.49) * np.eye(11)
        return series.log_likelihoods(y, covariance(11) + added).sum()

    slope = (evidence(np.log(0.7) + 1e-5) - evidence(np.log(0.7) - 1e-5)) / 2e-5
    moved = np.log(approx.point_estimates["noise"] / 0.7)
    assert moved == pytest.approx(1e-3 * slope, rel=1e-4)


@pytest.mark.slow
def test_a_walk_in_two_dimensions_with_joint_noise(rng):
    step, noise = np.array([[1, 0.6], [0.6, 0.5]]), np.array([[0.5, -0.2], [-0.2, 0.4]])
    whole = np.kron(series.covariance_of_ar(6, [1.0], 1.0), step) + np.kron(np.eye(6), noise)
    y = padded(rng.multivariate_normal(np.zeros(12), whole, 3).reshape(3, 6, 2), [6, 4, 2])
    with pm.Model():
        held, first = pv.Data("y", y), pm.MvNormal.dist(np.zeros(2), step)
        z = pm.MvGaussianRandomWalk(
            "z", np.zeros(2), cov=step, init_dist=first, shape=tuple(held.shape)
        )
        pm.MvNormal("obs", z, noise, observed=held)
        approx = fit(0)
    np.testing.assert_allclose(approx.elbo().elbo, series.log_likelihoods(y, whole), atol=1e-5)
    assert approx.forecast(None, 2, draws=5).obs.shape == (5, 3, 2, 2)


def by_grid(y, log_step, log_first, log_likelihood):
    """The evidence of each series, by a filter on a fine grid of states."""
    z, width = np.linspace(-12, 12, 1201, retstep=True)
    moves, found = width * np.exp(log_step(z[:, None], z)), []
    for row in y:
        mass = width * np.exp(log_first(z))
        for number, x in enumerate(row[: np.flatnonzero(~np.isnan(row)).max() + 1]):
            mass = mass @ moves if number else mass
            mass = mass if np.isnan(x) else mass * np.exp(log_likelihood(x, z))
        found.append(np.log(mass.sum()))
    return np.array(found)


@pytest.mark.slow
def test_counts_over_a_walk_with_heavy_tails(rng):
    y = padded(rng.poisson(np.exp(rng.normal(0, 0.4, (5, 12)).cumsum(axis=1))), [12, 12, 7, 5, 2])
    with pm.Model():
        held, step = pv.Data("y", y), pm.StudentT.dist(5, sigma=0.3)
        z = pm.RandomWalk(
            "z", init_dist=pm.Normal.dist(), innovation_dist=step, shape=tuple(held.shape)
        )
        pm.Poisson("obs", pt.exp(z), observed=held)
        approx = fit(0)
    expected = by_grid(
        y,
        lambda a, b: stats.t.logpdf(b, 5, a, 0.3),
        stats.norm.logpdf,
        lambda x, z: stats.poisson.logpmf(x, np.exp(z)),
    )
    found = approx.log_evidence()
    assert np.all(np.abs(found.log_evidence - expected) < 3 * found.mcse + 0.01)
    assert np.all(found.gap < 1)
    # Not even the noise of a score depends on the padding.
    xr.testing.assert_allclose(approx.elbo(y[2:, :7]).elbo, approx.elbo(y[2:]).elbo)


@pytest.mark.slow
def test_the_default_fit_is_the_maximum_likelihood_with_unequal_lengths(rng, tmp_path):
    y = padded(simulated(rng, 200, 60), np.r_[rng.integers(3, 12, 190), [60] * 10])

    def loss(values):
        return -series.log_likelihoods(y, covariance_of_noisy_ar(60, *values)).sum()

    best = optimize.minimize(loss, [0.9, 0.5, 1.0], method="BFGS")
    approx = fit(model=noisy_ar(y, 0.5, 1.0, 0.5))
    found = np.hstack([approx.point_estimates[name] for name in ("rho", "sigma", "noise")])
    assert np.all(np.abs(found - best.x) < 0.3 * np.sqrt(np.diag(best.hess_inv)))
    approx.save(tmp_path / "fit.npz")
    for other in (
        pv.load(tmp_path / "fit.npz", noisy_ar(y[:3])),
        pickle.loads(pickle.dumps(approx)),
    ):
        np.testing.assert_allclose(other.elbo(y[:4], 1).elbo.sum(), -loss_of(y[:4], found))


def loss_of(y, values):
    return -series.log_likelihoods(y, covariance_of_noisy_ar(y.shape[1], *values)).sum()


@pytest.mark.slow
def test_global_variables_have_their_posterior_in_forecasts_and_draws(rng):
    y = padded(simulated(rng, 12, 70), rng.integers(20, 71, 12))
    grid = np.linspace(0.6, 1.1, 201)
    weights = special.softmax([-loss_of(y, [rho]) - rho**2 / 2 for rho in grid])
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    with pm.Model():
        held = pv.Data("y", y)
        z = pm.AR(
            "z", pm.Normal("rho", shape=1), 0.5, init_dist=pm.Normal.dist(), shape=tuple(held.shape)
        )
        pm.Normal("obs", z, 1, observed=held)
        approx = fit()
    for calibrate in (False, True):
        rho = approx.sample(1000, var_names=["rho"], calibrate=calibrate).posterior["rho"]
        assert abs(rho.mean() - mean) < 0.2 * sd and rho.std() == pytest.approx(sd, rel=0.12)
    found = approx.forecast(y[:2], 2, draws=400).obs
    assert_forecasts(found, y[:2], lambda n: covariance_of_noisy_ar(n, mean), 400)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"nuts_sampler": "pymc", "cores": 1, "tune": 500}])
def test_the_upper_rungs_leave_missing_counts_out(options, rng, monkeypatch):
    """The states are independent, so that each count's evidence is one integral."""
    y = padded(rng.poisson(np.exp(rng.normal(1, 0.3, (2, 70)))), [70, 20])
    if options:
        monkeypatch.setattr(Whole, "_by_sparse_gaussian", lambda *_, **__: Refusal("Not here."))
    with pm.Model():
        held, first = pv.Data("y", y), pm.Normal.dist(0, 0.3)
        z = pm.AR("z", [0.0], 0.3, init_dist=first, shape=tuple(held.shape))
        pm.Poisson("obs", pt.exp(pm.Normal("level") + z), observed=held)
        idata = pv.sample(500, log_likelihood="observation", random_seed=1, quiet=True, **options)
    grid, nodes = np.linspace(0.6, 1.4, 81), np.linspace(-1.5, 1.5, 61)
    each = stats.poisson.pmf(y[~np.isnan(y), None, None], np.exp(grid[:, None] + nodes))
    weights = special.softmax(np.log(each @ stats.norm.pdf(nodes, 0, 0.3)).sum(0) - grid**2 / 2)
    mean, level = weights @ grid, idata.posterior["level"]
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert abs(level.mean() - mean) < 0.2 * sd and level.std() == pytest.approx(sd, rel=0.12)
    np.testing.assert_array_equal(idata.observed_data["obs"], y)
    assert idata.log_likelihood["obs"].shape == (2, 500, 90)


def driven(y, x):
    with pm.Model() as model:
        held, dose = pv.Data("y", y), pv.Data("dose", x)
        z = pv.distributions.MarkovChain(
            "z",
            pt.zeros(held.shape[0]),
            lambda z, dose: pm.Normal.dist(0.5 * z + dose, 1e-3),
            y.shape[1],
            sequences=[dose],
        )
        pm.Normal("obs", z, pv.param("noise", 1e-3, "positive"), observed=held)
    return model


@pytest.mark.slow
def test_covariates_ahead_drive_a_forecast_and_may_be_missing_in_padding(rng):
    x = rng.normal(size=(3, 9))
    y = x @ np.triu(0.5 ** np.abs(np.subtract.outer(np.arange(9), np.arange(9))))
    lengths = np.array([6, 4, 2])
    approx = fit(0, model=driven(padded(y, lengths)[:, :6], padded(x, lengths)[:, :6]))
    found = approx.forecast({"y": padded(y, lengths)[:, :6], "dose": padded(x, lengths + 3)}, 3)
    expected = np.take_along_axis(y, lengths[:, None] + np.arange(3), 1)
    np.testing.assert_allclose(found.obs.mean("draw"), expected, atol=1e-3)
    np.testing.assert_array_equal(
        np.isnan(approx.impute().obs), np.isnan(padded(x, lengths)[:, :6])
    )
    with pytest.raises(ValueError, match=r"needs 'dose' at the steps ahead.*series 0.*step 1"):
        approx.forecast(None, 2)
    x[0, 1] = np.nan
    with pytest.raises(ValueError, match=r"'dose' is a covariate.*row 0, column 1"):
        approx.elbo({"y": y, "dose": x})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "why"),
    [
        (lambda z: pv.param("weekly", np.zeros(11)), "'weekly' has an entry for each of its 11"),
        (lambda z: z.mean(axis=1, keepdims=True), "'obs' reads later steps"),
        (lambda z: np.arange(11) > 6, "an array with an entry for each of its 11 steps"),
    ],
)
def test_a_model_that_has_one_length_says_why(offset, why, y):
    with pm.Model():
        held = pv.Data("y", y)
        z = pm.AR("z", [0.9], 0.5, init_dist=pm.Normal.dist(), shape=tuple(held.shape))
        pm.Normal("obs", z + offset(z), observed=held)
        approx = fit(0)
    with pytest.raises(ValueError, match=f"cannot go beyond its 11, since .*{why}"):
        approx.forecast(None, 2)


def test_a_model_without_a_chain_has_no_forecast(y):
    approx = fit(0, model=pv.models.factor_analysis(y[:3], 1))
    with pytest.raises(ValueError, match="no chain in each row"):
        approx.forecast(None, 2)


def test_arrays_go_on_only_where_that_is_plain():
    np.testing.assert_allclose(continued(np.arange(5) / 4, 0, 7), np.arange(7) / 4)
    np.testing.assert_array_equal(continued(np.arange(10) % 3, 0, 14), np.arange(14) % 3)
    for values in (np.arange(6) ** 2, np.isin(np.arange(24), [3, 15]) * 1):
        with pytest.raises(Unstretchable):
            continued(values, 0, 30)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=200))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_each_series_is_in_one_stratum_that_holds_it(lengths):
    found = strata(np.array(lengths), 4, 3000, 0.5)
    assert sorted(np.concatenate([x.positions for x in found])) == list(range(len(lengths)))
    assert all(np.array(lengths)[x.positions].max() <= x.n_steps <= 3000 for x in found)


def test_one_long_series_is_alone_in_its_stratum():
    short, long = strata(np.r_[[10] * 500, 5000], 4, 5000, 0.25)
    assert short.n_steps < 15 and list(long.positions) == [500]
