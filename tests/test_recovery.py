"""What a fit mends as it trains: divergence, too few digits, and raw covariates."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pm_vae as pv
from tests.truth import fit


def counts_model(x):
    with pm.Model() as model:
        rows = pm.Data("x", x)
        z = pm.Normal("z", shape=(rows.shape[0], 2))
        logs = pv.nets.MLP([32, 32, 12], name="decoder")(z)
        pm.Poisson("obs", pm.math.exp(logs), observed=rows)
    return model


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(np.exp(1 + rng.normal(size=(400, 2)) @ rng.normal(0, 0.6, (2, 12))))


def test_a_diverging_fit_goes_back_and_resumes_exactly(counts, tmp_path):
    def interrupt(approx, losses, i):
        if i == 200:
            raise KeyboardInterrupt

    options = {"obj_optimizer": pv.Adam(0.3), "checkpoint": tmp_path / "fit"}
    wild = fit(2000, model=counts_model(counts), obj_optimizer=pv.Adam(0.3))
    assert "Diverged, went back" in repr(wild)
    calm = fit(2000, model=counts_model(counts))
    assert wild.elbo()["elbo"].mean() > calm.elbo()["elbo"].mean() - 1
    assert "Diverged" not in repr(calm)
    fit(2000, model=counts_model(counts), callbacks=[interrupt], **options)
    np.testing.assert_array_equal(fit(2000, model=counts_model(counts), **options).hist, wild.hist)


def test_a_far_row_is_no_divergence(rng):
    y = rng.normal(size=40_000)
    y[123] = 3000
    with pm.Model():
        pm.Normal("y", pv.param("mean", 0.0), 1, observed=y)
        approx = fit(1000)
    assert approx.hist.max() > 1000 * np.median(approx.hist)
    assert "Diverged" not in repr(approx)


def test_noise_that_float32_would_lose_is_found(rng, tmp_path):
    x = rng.uniform(-1, 1, 500)
    y = 3 * x + rng.normal(0, 2e-8, 500)
    with pm.Model():
        mean = pv.param("slope", 0.0) * pm.Data("x", x)
        pm.Normal("y", mean, 2e-8, observed=y)
        fit(n=0).save(tmp_path / "fit")
        approx = fit(3000)
        approx.save(tmp_path / "fit")
        slope = approx.point_estimates["slope"]
        exact = stats.norm.logpdf(y, slope * x, 2e-8)
        for one in (approx, pv.load(tmp_path / "fit")):
            np.testing.assert_allclose(one.elbo()["elbo"], exact, atol=0.01, rtol=1e-6)
    assert abs(slope - x @ y / (x @ x)) < 2e-8


def people(rng, n_rows):
    year, income = rng.uniform(1950, 2000, n_rows), rng.lognormal(10.5, 0.4, n_rows)
    return year, income, 0.04 * (year - 1975) + 2e-5 * (income - 40_000)


@pytest.mark.parametrize("how", ["many globals", "PyMC's optimizer", "frozen", "start"])
def test_raw_covariates_need_no_centring(how, rng):
    n_rows, n_sites = 3000, 120 if how == "many globals" else 10
    year, income, effect = people(rng, n_rows)
    site = np.arange(n_rows) % n_sites
    y = effect + rng.normal(0, 0.5, n_sites)[site] + rng.normal(size=n_rows)
    with pm.Model():
        a, b = pv.param("a", np.zeros(n_sites)), pv.param("b", np.zeros(2))
        mean = (
            a[pm.Data("site", site)] + b[0] * pm.Data("year", year) + b[1] * pm.Data("pay", income)
        )
        pm.Normal("y", mean, pv.param("sigma", 1.0, "positive"), observed=y)
        options = {
            "PyMC's optimizer": {"obj_optimizer": pm.adam(learning_rate=0.03)},
            "frozen": {"freeze": ["sigma"]},
            "start": {"start": fit(5)},
        }
        found = fit(**options.get(how, {})).point_estimates
    design = np.c_[np.eye(n_sites)[site], year - 1975, income / 1e4]
    exact = np.linalg.lstsq(design, y)[0][-2:] / [1, 1e4]
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))[-2:] / [1, 1e4]
    np.testing.assert_array_less(np.abs(found["b"] - exact), 0.3 * errors)
    residuals = y - found["a"][site] - found["b"] @ [year, income]
    assert abs(residuals.mean()) < 0.3 / np.sqrt(n_rows)


@pytest.mark.slow
def test_a_hierarchical_mean_follows_raw_covariates(rng):
    year, *_ = people(rng, 3000)
    site = np.arange(3000) % 150
    y = rng.poisson(np.exp(0.04 * (year - 1975) + rng.normal(0, 0.3, 150)[site]))

    def slope(covariate):
        with pm.Model():
            a = pm.Normal("a", pm.Normal("mean", 0, 1000), 0.3, shape=150)
            rate = pm.math.exp(a[site] + pm.Normal("b", 0, 1) * pm.Data("year", covariate))
            pm.Poisson("y", rate, observed=y)
            with pytest.warns(UserWarning, match="could be grouped"):
                approx = fit()
        return approx.mean.eval()[-1], approx.std.eval()[-1]

    (raw, _), (centred, sd) = slope(year), slope(year - 1975)
    assert abs(raw - centred) < 0.5 * sd


@pytest.mark.slow
def test_a_network_reads_raw_covariates_as_it_would_standardized_ones(rng):
    year, income, effect = people(rng, 1000)
    y = rng.poisson(np.exp(np.c_[np.sin(2 * effect), effect]))
    raw = np.c_[year, income]

    def fitted(covariates):
        with pm.Model():
            given = pm.Data("covariates", covariates)
            both = pm.math.concatenate([pm.Normal("z", shape=(given.shape[0], 1)), given], axis=1)
            pm.Poisson("y", pm.math.exp(pv.nets.MLP([32, 2])(both)), observed=y)
            return fit(600)

    one, other = fitted(raw), fitted((raw - raw.mean(axis=0)) / raw.std(axis=0))
    np.testing.assert_allclose(one.hist[:20], other.hist[:20], rtol=1e-3)
    assert one.elbo()["elbo"].mean() == pytest.approx(float(other.elbo()["elbo"].mean()), abs=0.02)


@pytest.mark.parametrize("n_series", [1, 60], ids=["from the mode", "by shearing"])
@pytest.mark.slow
def test_years_that_all_rows_share_need_no_centring(n_series, rng):
    years, slopes = np.array([1998.0, 2000, 2002, 2004]), rng.normal(0.7, 0.2, (n_series, 1))
    y = rng.normal(20 + slopes * (years - 2001), 1, (200, n_series, 4))
    with pm.Model():
        a, b = (pv.param(name, np.zeros((n_series, 1))) for name in "ab")
        pm.Normal("y", a + b * years, 1, observed=y)
        approx = fit()
    best = np.polyfit(years, y.mean(axis=0).T, 1)[0]
    np.testing.assert_allclose(approx.point_estimates["b"][:, 0], best, atol=0.005)


@pytest.mark.slow
def test_a_tiny_rate_of_a_raw_covariate_is_found(rng):
    x = rng.uniform(0, 5000, 300)
    y = rng.normal(3e-6 * np.exp(-8e-4 * x), 1e-7)
    with pm.Model():
        mean = pm.HalfNormal("size") * pm.math.exp(-pm.HalfNormal("rate") * pm.Data("x", x))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
        np.testing.assert_allclose(np.exp(np.sort(fit().mean.eval())), [1e-7, 3e-6, 8e-4], rtol=0.1)
