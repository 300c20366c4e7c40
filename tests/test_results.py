"""Decoding and drawing, and ArviZ on the draws."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from tests.truth import Hierarchy, assert_mean, fit

ARVIZ_1 = not az.__version__.startswith("0.")
TRUTH = Hierarchy(30)


@pytest.fixture(scope="module")
def hierarchy():
    return fit(4000, model=TRUTH.model())


@pytest.fixture(scope="module")
def idata(hierarchy):
    return hierarchy.sample(400, log_likelihood=True)


def test_decode_reconstruct_and_generate(linear, rng):
    approx, z = fit(0, **linear.with_q()), rng.normal(size=(3, 2))
    np.testing.assert_allclose(approx.decode({"z": z})["obs"], z @ linear.w + linear.b)
    expected = linear.mean(linear.x) @ linear.w + linear.b
    np.testing.assert_allclose(approx.reconstruct(n_samples=2000)["obs"], expected, atol=0.05)
    drawn = approx.generate(20_000)["obs"].values
    assert_mean(drawn, linear.b)
    np.testing.assert_allclose(np.cov(drawn.T), linear.marginal_cov, atol=0.08)
    with pytest.raises(ValueError, match="'w' is not a free variable"):
        approx.decode({"w": z})


@pytest.mark.slow
def test_groups_carry_dims_coords_and_deterministics(idata):
    posterior = idata.posterior
    assert posterior["z"].dims == ("chain", "draw", "unit")
    assert posterior["unit"].values[3] == "u3"
    np.testing.assert_allclose(posterior["effect"], posterior["z"] - posterior["mu"], atol=1e-12)
    np.testing.assert_array_equal(idata.observed_data["obs"], TRUTH.y)
    assert idata.elbo_trace["elbo"].size == 4000
    assert posterior.attrs["inference_library"] == "pm_vae"


def test_covariates_are_constant_data(rng):
    age = rng.normal(size=9)
    with pm.Model():
        pm.Normal("obs", pm.Normal("slope") * pm.Data("age", age), pm.Data("s", 2.0), observed=age)
        constant = fit(0).sample(2).constant_data
    np.testing.assert_array_equal(constant["age"], age)
    assert constant["s"] == 2


def test_new_rows_go_to_the_prediction_groups(hierarchy):
    new = hierarchy.sample(400, data=[2.0, 4.0])
    assert list(new.posterior.data_vars) == ["mu"]
    expected = 0.8 * np.array([2, 4]) + 0.2 * TRUTH.mean
    np.testing.assert_allclose(new.predictions["z"].mean(("chain", "draw")), expected, atol=0.1)
    assert new.predictions_constant_data["obs"].values.tolist() == [2, 4]


def test_log_likelihood_integrates_the_local_variables_out(idata):
    mu = idata.posterior["mu"].values[..., None]
    exact = stats.norm.logpdf(TRUTH.y, mu, np.sqrt(1.25))
    np.testing.assert_allclose(idata.log_likelihood["obs"], exact, atol=0.08)


@pytest.mark.filterwarnings("ignore")
def test_loo_and_compare(idata):
    variance = 1 / (1 / 4 + 29 / 1.25)
    others = (TRUTH.y.sum() - TRUTH.y) / 1.25 * variance
    exact = stats.norm.logpdf(TRUTH.y, others, np.sqrt(1.25 + variance)).sum()
    assert getattr(az.loo(idata), "elpd" if ARVIZ_1 else "elpd_loo") == pytest.approx(
        exact, abs=0.3
    )
    with pm.Model(coords={"unit": idata.posterior["unit"].values}):
        pm.Normal("obs", pm.Normal("mu"), 5, observed=TRUTH.y, dims="unit")
        wide = fit(500).sample(400, log_likelihood=True, calibrate=False)
    assert az.compare({"wide": wide, "true": idata}).index[0] == "true"


@pytest.mark.filterwarnings("ignore")
def test_summary_plots_and_predictive_checks(hierarchy, idata):
    mean = float(az.summary(idata, kind="stats").loc["mu", "mean"])
    assert mean == pytest.approx(TRUTH.mean, abs=0.06)
    assert az.plot_forest(idata, var_names=["z"]) is not None
    both = pm.sample_posterior_predictive(
        idata.copy(), hierarchy.model, extend_inferencedata=True, random_seed=1, progressbar=False
    )
    noise = both.posterior_predictive["obs"] - idata.posterior["z"]
    assert noise.std() == pytest.approx(0.5, abs=0.02)
    assert (az.plot_ppc_dist if ARVIZ_1 else az.plot_ppc)(both) is not None


def test_netcdf_round_trip(idata, tmp_path):
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    back = az.from_netcdf(tmp_path / "fit.nc")
    for group, name in [("posterior", "z"), ("log_likelihood", "obs"), ("elbo_trace", "elbo")]:
        xr.testing.assert_equal(back[group][name], idata[group][name])


def test_a_request_too_large_for_memory_is_refused(hierarchy):
    with pytest.raises(ValueError, match=r"GB of memory.*fewer draws"):
        hierarchy.sample(10**10)


def test_summary_shows_names_as_text():
    with pm.Model():
        pm.Normal("obs", pm.Normal("<b>z<b>", shape=3), observed=np.arange(3.0))
        approx = fit(0)
    assert "&lt;b&gt;z" in approx._repr_html_() and "<b>" not in approx._repr_html_()
    assert "local" in repr(approx) and "analytic" in repr(approx)


def test_a_model_that_is_fitted_whole_says_so_and_has_no_results_by_row(rng):
    with pm.Model():
        pm.AR(
            "obs",
            pm.Normal("rho", shape=1),
            1,
            init_dist=pm.Normal.dist(),
            observed=rng.normal(size=30),
        )
        approx = fit(0)
        with pytest.raises(ValueError, match="only be fitted whole"):
            fit(0, validation=0.2)
    assert "taken whole" in repr(approx)
    for call in (approx.log_evidence, approx.reconstruct, lambda: approx.elbo(np.ones(3))):
        with pytest.raises(ValueError, match=r"fitted whole, since.*depend on each other"):
            call()
