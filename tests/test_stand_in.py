"""`pv.sample` where a program had `pm.sample`: its arguments, its result, and any model."""

import inspect
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pm_vae as pv
from pm_vae._api.sampler_options import Sorted
from pm_vae._marginal import reweighting
from tests.truth import Hierarchy

QUIET = {"random_seed": 1, "progressbar": False}
TRUTH = Hierarchy()
pytestmark = pytest.mark.filterwarnings("error::UserWarning:pm_vae", "error::UserWarning:tests")


def method_of(idata):
    return idata["calibration"].attrs["method"]


def test_every_argument_of_pm_sample_is_taken():
    named = inspect.signature(pv.sample).parameters
    defaults = {name: x.default for name, x in inspect.signature(pm.sample).parameters.items()}
    others = {name: x for name, x in defaults.items() if name not in (*named, "kwargs", "backend")}
    given = Sorted.of(others | {"target_accept": 0.9, "nuts": {"max_treedepth": 12}})
    assert given.of_a_trace == [] and given.of_fit == {}
    assert given.run(10, None, None, None, 1).nuts == {"target_accept": 0.9, "max_treedepth": 12}
    with pytest.raises(TypeError, match=r"pv\.sample has no option 'drawz'"):
        pv.sample(model=TRUTH.model(), drawz=5)


def test_chains_and_the_extras_of_the_container(capsys):
    extras = {"log_likelihood": True, "include_transformed": True, "dims": {"b": ["term"]}}
    extras["coords"] = {"term": ["level", "slope"]}
    x = np.linspace(0, 1, 30)
    with pm.Model():
        b = pm.Normal("b", shape=2)
        pm.Normal("y", b[0] + b[1] * x, pm.HalfNormal("sd"), observed=np.sin(9 * x))
        idata = pv.sample(
            50, chains=3, tune=10, quiet=True, idata_kwargs=extras, random_seed=[1, 2, 3]
        )
    draws = idata.posterior
    assert capsys.readouterr().out == "" and draws["b"].sel(term="slope").shape == (3, 50)
    np.testing.assert_allclose(draws["sd_log__"], np.log(draws["sd"]))
    exact = stats.norm.logpdf(
        np.sin(9 * x), draws["b"].values @ [x**0, x], draws["sd"].values[..., None]
    )
    np.testing.assert_allclose(idata.log_likelihood["y"], exact)


def test_initvals_choose_among_equal_modes():
    with pm.Model() as model, warnings.catch_warnings(action="ignore"):
        pm.Normal("y", pm.Normal("root", 0, 3) ** 2, 1, observed=np.full(50, 4.0))
        found = [
            pv.sample(50, initvals={"root": x}, **QUIET).posterior["root"].mean() for x in (2, -2)
        ]
    np.testing.assert_allclose(found, [2, -2], atol=0.05)
    assert model.rvs_to_initial_values[model["root"]] is None


@pytest.mark.slow
def test_a_step_and_a_callback_go_to_pymc():
    seen = []
    with TRUTH.model():
        options = {"step": pm.Metropolis(), "callback": lambda trace, draw: seen.append(draw.chain)}
        idata = pv.sample(20, tune=5, cores=1, compute_convergence_checks=False, **options, **QUIET)
    assert seen == [0] * 25 + [1] * 25 and "accepted" in idata.sample_stats


@pytest.mark.slow
def test_more_draws_are_worth_more_and_arviz_tells_how_much():
    options = {"model": TRUTH.model(), "var_names": ["mu"]} | QUIET
    few, many = (pv.sample(count, **options).posterior["mu"].values for count in (1000, 8000))
    assert az.ess(many) > 4 * az.ess(few) > 4000 and az.rhat(many) < 1.01
    assert abs(many.mean() - TRUTH.mean) < 4 * az.mcse(many)


def test_draws_that_repeat_are_not_counted_again():
    approx = pv.fit(0, model=TRUTH.model(), **QUIET).calibrate(100, progressbar=False)
    draws = approx.sample(6000, var_names=["mu"]).posterior["mu"].values
    assert az.ess(draws) < 1.5 * len(np.unique(draws)) < 700


@pytest.mark.slow
def test_a_product_of_effects_goes_to_nutpie_and_the_bar_says_so(rng, capsys):
    y = rng.normal(size=12)
    with pm.Model():
        product = pm.Normal("a", 1, 0.5, shape=12) * pm.Normal("b", 1, 0.5, shape=12)
        pm.Normal("y", product[::-1] + pm.Normal("c", shape=12), 1, observed=y)
        idata = pv.sample(
            log_likelihood=True, var_names=["c"], initvals={"a": np.ones(12)}, random_seed=1
        )
    assert method_of(idata) == "nutpie" and "as it is written" in capsys.readouterr().out
    assert list(idata.posterior.data_vars) == ["c"] and idata.log_likelihood["y"].shape == (
        2,
        1000,
        12,
    )
    products = rng.normal(1, 0.5, (2, 200_000, 1)).prod(axis=0)
    weights = special.softmax(stats.norm.logpdf(y, products, 2**0.5), axis=0)
    exact = (weights * (y - products) / 2).sum(axis=0)
    np.testing.assert_allclose(idata.posterior["c"].mean(("chain", "draw")), exact, atol=0.1)


@pytest.mark.slow
def test_a_funnel_that_no_rung_can_sample_shows_in_arviz_too():
    with pm.Model(), pytest.warns(UserWarning, match="chains") as told:
        pm.StudentT("w", nu=3, sigma=pt.exp(2 * pm.Normal("v", 0, 3, shape=9)), shape=(5, 9))
        idata = pv.sample(100, **QUIET)
    assert not any("pm.sample" in str(x.message) for x in told)
    assert az.ess(idata, var_names=["v"])["v"].min() < 100


@pytest.mark.slow
def test_failed_weights_of_a_mixture_lead_to_nuts_with_its_classes_summed_out(monkeypatch):
    monkeypatch.setattr(reweighting, "reweighted", lambda *_: None)
    y, p = np.repeat([0.0, 3.0], [14, 6]), np.linspace(0, 1, 501)[1:-1, None]
    with pm.Model():
        pm.Normal("y", 3 * pm.Bernoulli("kind", pm.Beta("p", 1, 1), shape=20), observed=y)
        idata = pv.sample(300, chains=3, **QUIET)
    mixed = (1 - p) * stats.norm.pdf(y) + p * stats.norm.pdf(y, 3)
    exact = special.softmax(np.log(mixed).sum(axis=1)) @ p[:, 0]
    assert method_of(idata) == "nuts" and idata.sample_stats["diverging"].shape == (3, 300)
    assert idata.posterior["p"].mean() == pytest.approx(exact, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["truncated", "binomial"])
def test_a_bounded_count_is_summed_out(prior, rng):
    most = rng.integers(6, 13, 40)
    seen, n = rng.binomial(rng.binomial(most, 0.4)[:, None], 0.6, (40, 2)), np.arange(13)
    with pm.Model():
        p, start = pm.Uniform("p"), {"shape": 40, "initval": most}
        if prior == "binomial":
            count = pm.Binomial("n", most, p, **start)
        else:
            count = pm.Truncated("n", pm.Poisson.dist(10 * p), upper=12, **start)
        pm.Binomial("seen", count[:, None], 0.6, observed=seen)
        idata = pv.sample(**QUIET)
    grid = np.linspace(0.005, 0.995, 199)[:, None, None]
    chances = (
        stats.binom.pmf(n, most[:, None], grid)
        if prior == "binomial"
        else stats.poisson.pmf(n, 10 * grid)
    )
    joint = (
        chances
        / chances.sum(axis=2, keepdims=True)
        * stats.binom.pmf(seen[..., None], n, 0.6).prod(axis=1)
    )
    weights = special.softmax(np.log(joint.sum(axis=2)).sum(axis=1))
    assert method_of(idata) == "reweighted"
    assert idata.posterior["p"].mean() == pytest.approx(weights @ grid.ravel(), abs=0.005)
    exact = weights @ (joint @ n / joint.sum(axis=2))
    np.testing.assert_allclose(idata.posterior["n"].mean(("chain", "draw")), exact, atol=0.12)


@pytest.mark.slow
def test_a_discrete_global_variable_goes_to_pymc():
    y, year = np.random.default_rng(0).poisson(np.repeat([4, 1], [12, 18])), np.arange(30)
    with pm.Model():
        pm.Poisson("y", pt.switch(year < pm.DiscreteUniform("change", 0, 29), 4, 1), observed=y)
        idata = pv.sample(cores=1, **QUIET)
    exact = special.softmax(
        stats.poisson.logpmf(y, np.where(year < year[:, None], 4, 1)).sum(axis=1)
    )
    assert method_of(idata) == "pymc"
    np.testing.assert_allclose(
        np.bincount(idata.posterior["change"].values.ravel(), minlength=30) / 2000, exact, atol=0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2001,), (3, 65)])
def test_no_size_is_refused(shape):
    with pm.Model():
        total = pm.Deterministic("total", pm.Normal("z", shape=shape).sum(axis=-1))
        pm.Normal("y", total, observed=np.full(3, 5.0))
        draws = pv.sample(var_names=["total"], **QUIET).posterior["total"]
    variance = 1 / (1 / shape[-1] + (3 if len(shape) == 1 else 1))
    assert draws.mean() == pytest.approx(5 * (1 - variance / shape[-1]), abs=0.06)
    assert draws.var() == pytest.approx(variance, rel=0.15)


def test_a_column_against_a_vector_is_still_an_error():
    with pm.Model(), pytest.raises(ValueError, match="compares each row with"):
        pm.Normal("y", pm.Normal("b") * np.arange(5.0), observed=np.zeros((5, 1)))
        pv.sample(**QUIET)


@pytest.mark.slow
def test_observations_rank_a_mixed_model_against_a_pooled_one(rng):
    idx = np.repeat(np.arange(25), 6)
    y, results = rng.normal(rng.normal(0, 1.5, 25)[idx]), {}
    for name in ("mixed", "pooled"):
        with pm.Model():
            mean = pm.Normal("a")
            if name == "mixed":
                mean = pm.Normal("u", mean, pm.HalfNormal("tau", 2), shape=25)[idx]
            pm.Normal("y", mean, pm.HalfNormal("sd", 2), observed=y)
            results[name] = pv.sample(300, log_likelihood="observation", **QUIET)
    draws = results["mixed"].posterior
    exact = stats.norm.logpdf(y, draws["u"].values[..., idx], draws["sd"].values[..., None])
    np.testing.assert_allclose(results["mixed"].log_likelihood["y"], exact)
    with warnings.catch_warnings(action="ignore"):
        assert list(az.compare(results).index) == ["mixed", "pooled"]


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ age + (1|child)", "y ~ age + (1|child) + (1|nurse)"])
def test_a_bambi_model_has_the_intercept_of_its_own_predictors(formula, rng):
    with warnings.catch_warnings(action="ignore"):
        import bambi as bmb
    d = pd.DataFrame({"child": np.repeat(np.arange(40), 6), "nurse": np.arange(240) % 35})
    d["age"] = rng.uniform(8, 14, 240)
    d["y"] = rng.normal(16 + 0.7 * d.age + rng.normal(0, 1, 40)[d.child], 0.3)
    model = bmb.Model(formula, d)
    idata = pv.sample(300, model=model, log_likelihood="observation", **QUIET)
    behind = pv.sample(300, model=model.backend.model, var_names=["Intercept"], **QUIET)
    for found in (idata, behind):
        assert found.posterior["Intercept"].mean() == pytest.approx(16, abs=0.5)
    assert not any(name.endswith("offset") or name == "mu" for name in idata.posterior.data_vars)
    means = model.predict(idata, inplace=False).posterior["mu"]
    assert (means.mean(("chain", "draw")) - d.y.values).std() < 0.3
    own = model.compute_log_likelihood(idata, inplace=False).log_likelihood["y"]
    np.testing.assert_allclose(idata.log_likelihood["y"], own, atol=1e-6)
