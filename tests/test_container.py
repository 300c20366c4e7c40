"""The container beside that of ``pm.sample``, and what PyMC and ArviZ compute from it."""

import datetime

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import pm_vae as pv
from pm_vae._runners.jax_runner import JaxRunner
from tests.truth import fit

N = 12
RNG = np.random.default_rng(0)
Y, X, IDX = RNG.normal(0, 3, N), RNG.normal(size=(N, 2)), np.repeat(np.arange(N), 2)
DAYS = pd.date_range("2024-01-01", periods=N)
LABELS = {
    "text": [f"u{i}" for i in range(N)],
    "numbers": np.arange(N) * 7 + 100,
    "dates": DAYS.date,
    "times": DAYS,
    "zoned times": DAYS.tz_localize("Europe/Oslo"),
    "periods": DAYS.to_period("D"),
    "intervals": pd.interval_range(0, N),
    "durations": [datetime.timedelta(days=i) for i in range(N)],
    "categories": pd.Categorical([f"c{N - i}" for i in range(N)]),
}


def shaped_by_its_data():
    x = pm.Data("x", Y)
    pm.Normal("y", pm.Normal("z", pm.Normal("mu"), 3, shape=x.shape[0]), 0.3, observed=x)


def counts_shaped_by_their_data():
    x = pm.Data("x", np.round(np.exp(4 + Y / 3)).astype("int32"))
    pm.Poisson("y", pm.math.exp(pm.Normal("z", 4, 2, shape=x.shape)), observed=x)


def covariates_of_all_kinds():
    pm.modelcontext(None).add_coords({"unit": LABELS["text"], "feature": ["a", "b"]})
    pm.Data("unused", np.arange(3))
    x = pm.Data("x", X.astype("float32"), dims=("unit", "feature"))
    flag, scale = pm.Data("flag", Y > 0), pm.Data("scale", 3.0)
    z = pm.Normal("z", x @ pm.Normal("b", dims="feature") + flag, scale, dims="unit")
    pm.Deterministic("twice", 2 * z)
    pm.Normal("y", z, 0.3, observed=pm.Data("held", Y, dims="unit"))


def rows_on_the_last_axis():
    x = pm.Data("x", X.T)
    z = pm.Normal("z", x[0], 3, shape=x.shape[1])
    pm.Normal("y", z, 0.3, observed=pm.Data("held", Y))


def dims_without_labels():
    x = pm.Data("x", Y, dims="unit")
    pm.Normal("y", pm.Normal("z", 0, 3, dims="unit"), 0.3, observed=x, dims="unit")


def unlabelled_groups():
    u = pm.Normal("u", pm.Data("arm", X[:, 0]), 3, shape=N)
    pm.Normal("y", u[pm.Data("g", IDX.astype("uint8"))], 0.3, observed=pm.Data("held", Y[IDX]))


def groups_labelled_by(kind):
    def declare():
        pm.modelcontext(None).add_coord("day", LABELS[kind])
        u = pm.Normal("u", pm.Normal("mu"), 3, dims="day")
        pm.Normal("y", u[pm.Data("g", IDX)], 0.3, observed=Y[IDX])

    return pytest.param(declare, id=kind)


def columns_labelled_by_dates():
    pm.modelcontext(None).add_coords({"unit": range(N), "day": DAYS.date[:2]})
    z = pm.Normal("z", pm.Normal("mu", dims="day"), 3, dims=("unit", "day"))
    pm.Normal("y", z, 0.3, observed=3 * X, dims=("unit", "day"))


def _of_pymc(model):
    """One step of the sampler that compiles soonest."""
    with model, pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        options = {"compute_convergence_checks": False, "progressbar": False, "random_seed": 1}
        return pm.sample(1, tune=0, chains=1, step=pm.Metropolis(), **options)


@pytest.mark.parametrize(
    "declare",
    [
        shaped_by_its_data,
        counts_shaped_by_their_data,
        covariates_of_all_kinds,
        rows_on_the_last_axis,
        dims_without_labels,
        unlabelled_groups,
        columns_labelled_by_dates,
        *map(groups_labelled_by, LABELS),
    ],
)
def test_data_and_labels_are_those_of_pm_sample(declare):
    with pm.Model() as model:
        declare()
    ours, theirs = fit(0, model=model, group="auto").sample(1), _of_pymc(model)
    assert ("constant_data" in ours) == ("constant_data" in theirs)
    for group in (x for x in ("posterior", "observed_data", "constant_data") if x in theirs):
        assert set(ours[group].data_vars) == set(theirs[group].data_vars)
        for name, expected in theirs[group].data_vars.items():
            found = ours[group][name]
            if group == "posterior":
                found = found.copy(data=expected.values)
            # Our times are in microseconds, which PyMC 5 needs to recognize the model's own.
            times = {
                k: found[k].astype(x.dtype)
                for k, x in expected.coords.items()
                if x.dtype.kind in "mM"
            }
            xr.testing.assert_equal(found.assign_coords(times), expected)
            assert group != "constant_data" or found.dtype == expected.dtype


@pytest.mark.parametrize(
    "declare", [shaped_by_its_data, groups_labelled_by("dates"), groups_labelled_by("times")]
)
def test_posterior_predictive_draws_follow_the_data(declare):
    with pm.Model():
        declare()
        idata = pv.sample(100, random_seed=1, progressbar=False)
        drawn = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    mean = drawn.posterior_predictive["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(mean, idata.observed_data["y"], atol=0.25)


def test_the_container_has_the_data_of_the_fit_after_set_data():
    with pm.Model():
        covariates_of_all_kinds()
        approx = fit(0)
        pm.set_data({"x": np.zeros((N, 2), "float32")})
    np.testing.assert_array_equal(approx.sample(1).constant_data["x"], X.astype("float32"))


def test_a_potential_is_a_likelihood_and_an_empty_group_has_none():
    idx, weights = IDX[IDX != 3], RNG.integers(1, 4, 2 * N - 2) * 1.0
    y = Y[idx] + RNG.normal(size=len(idx))
    with pm.Model(coords={"unit": LABELS["text"]}):
        u = pm.Normal("u", pm.Normal("mu", 0, 3), 3, dims="unit")
        terms = pm.logp(pm.Normal.dist(u[pm.Data("g", idx)], 1), pm.Data("y", y))
        pm.Potential("weighted", pm.Data("w", weights) * terms)
        idata = pv.sample(400, log_likelihood=True, random_seed=1, progressbar=False)
    found, grid = idata.log_likelihood["weighted"], np.linspace(-20, 20, 4001)
    assert found["unit"].values.tolist() == [x for x in LABELS["text"] if x != "u3"]
    given = weights[:, None] * stats.norm.logpdf(y[:, None], grid)
    prior = stats.norm.pdf(grid, idata.posterior["mu"][0, 7], 3)
    expected = np.log(np.exp(given[::2] + given[1::2]) @ prior * 0.01)
    np.testing.assert_allclose(found[0, 7], expected, atol=1e-5)
    assert np.isfinite(az.loo(idata, pointwise=True).pareto_k).all()


def test_a_row_with_nothing_observed_is_not_left_out():
    with pm.Model():
        z = pm.Normal("z", pm.Normal("mu"), 3, shape=N)
        pm.Normal("y", z, 0.3, observed=pv.Data("held", np.where(np.arange(N) == 4, np.nan, Y)))
        found = fit(0).sample(3, log_likelihood=True, n_samples=10).log_likelihood["y"]
    assert found[found.dims[-1]].values.tolist() == [i for i in range(N) if i != 4]


@pytest.mark.parametrize("unit", [True, "observation"])
@pytest.mark.parametrize("options", [{}, {"n": 10**6}])
def test_a_log_likelihood_of_nothing_is_refused_before_any_work(unit, options, monkeypatch):
    monkeypatch.setattr(
        JaxRunner, "trace", lambda *args, **kwargs: pytest.fail("It began to compute.")
    )
    with pm.Model(), pytest.raises(ValueError, match="needs an observed variable"):
        pm.Potential("y", -((pm.Normal("mu") - 1) ** 2))
        pv.sample(log_likelihood=unit, progressbar=False, **options)


def test_a_model_without_rows_has_the_log_likelihood_of_its_observations():
    with pm.Model():
        pm.AR("y", pm.Normal("rho", shape=1), init_dist=pm.Normal.dist(), observed=Y)
        idata = pv.sample(200, log_likelihood=True, progressbar=False, random_seed=1)
    rho = idata.posterior["rho"].values
    expected = stats.norm.logpdf(Y[0]) + stats.norm.logpdf(Y[1:], rho * Y[:-1]).sum(-1)
    np.testing.assert_allclose(idata.log_likelihood["y"], expected, rtol=1e-6)
