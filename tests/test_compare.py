"""Marginal likelihoods from every rung, and what `compare` refuses to rank."""

import math
from unittest import mock

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pm_vae as pv
from benchmarks.marginal_likelihood import PINE, pine, read
from pm_vae._marginal import bridge, reweighting
from pm_vae._marginal.peak import Peak
from pm_vae._model.refusals import Refusal
from pm_vae._whole import exact, scales, sparse
from pm_vae._whole.ladder import Whole
from tests.truth import fit

QUIET = {"random_seed": 1, "progressbar": False}
Y = np.random.default_rng(0).normal(0.3, 1, 30)


def pima(*more):
    d = read("pima")
    x = np.c_[np.ones(len(d)), d[["pregnancies", "glucose", "bmi", "pedigree", *more]]]
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", 0, 10, shape=x.shape[1]), observed=d.diabetes)
    return model


def on_rung(rung, model, **options):
    """`pv.sample`, with the lower rungs failing their checks."""
    with mock.patch.object(Whole, "goes_first", return_value=rung not in ("reweighted", "nuts")):
        failing = {
            "reweighted": mock.patch.dict({}),
            "nuts": mock.patch.object(reweighting, "reweighted", return_value=None),
            "sparse": mock.patch.dict({}),
            "moves": mock.patch.object(exact, "draw", return_value=None),
            "nutpie": mock.patch.object(sparse, "sample", side_effect=Refusal("")),
        }
        few_effects = mock.patch.object(scales, "_FEWEST_EFFECTS", 2)
        with failing[rung], few_effects, mock.patch.object(Whole, "is_continuous", rung != "nuts"):
            idata = pv.sample(model=model, **QUIET | options)
    assert idata["calibration"].attrs["method"] == rung
    return idata


def assert_table(table, exact):
    table = table.to_dataframe().loc[list(exact)]
    errors = table["log_marginal_likelihood"] - list(exact.values())
    np.testing.assert_array_less(np.abs(errors), 3.5 * table["se"] + 0.002)
    assert table["se"].max() < 0.1
    factors = np.array(list(exact.values())) - max(exact.values())
    np.testing.assert_allclose(table["log_bayes_factor"], factors, atol=0.15)
    np.testing.assert_allclose(table["probability"], special.softmax(factors), rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("rung", ["reweighted", "nuts", "sparse", "moves", "nutpie"])
def test_radiata_pine_on_every_rung(rung, real_data):
    assert_table(pv.compare({name: on_rung(rung, pine(name)) for name in PINE}), PINE)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("rung", ["reweighted", "nuts", "moves", "nutpie"])
def test_pima_on_every_rung(rung, real_data):
    results = {"four": on_rung(rung, pima()), "age": on_rung(rung, pima("age"))}
    assert_table(pv.compare(results), {"four": -257.233, "age": -259.858})


@pytest.mark.slow
def test_hundreds_of_skewed_values_from_nutpie_are_annealed(rng):
    y = rng.poisson(2, 400)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=400), observed=y)
    checks = on_rung("nutpie", model)["calibration"]
    total, error = (float(checks[f"log_marginal_likelihood{x}"]) for x in ("", "_error"))
    assert abs(total - stats.nbinom.logpmf(y, 2, 0.5).sum()) < 3 * error < 1.5


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_switchpoint_from_pymc_has_its_marginal_likelihood(rng):
    y = rng.poisson(np.repeat([4, 1.5], 15))
    with pm.Model():
        rates, switch = pm.Gamma("rates", 2, 1, shape=2), pm.DiscreteUniform("switch", 1, 29)
        pm.Poisson("y", pm.math.switch(np.arange(30) < switch, rates[0], rates[1]), observed=y)
        checks = pv.sample(**QUIET)["calibration"]

    def part(x):
        return special.gammaln(2 + x.sum()) - (2 + x.sum()) * np.log(1 + len(x))

    terms = [part(y[:k]) + part(y[k:]) for k in range(1, 30)]
    exact = special.logsumexp(terms) - np.log(29) - special.gammaln(y + 1).sum()
    assert checks.attrs["method"] == "pymc"
    assert float(checks["log_marginal_likelihood"]) == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("how", ["reweighting", "bridge"])
def test_two_errors_cover_the_exact_value_for_90_of_100_seeds(how):
    shapes, n_covered = np.array([2.0, 5, 20]), 0
    peak = Peak(np.log(shapes), 0.0, np.diag(shapes**-0.5), True)

    def values(points):
        return stats.loggamma.logpdf(points, shapes).sum(axis=1)

    for rng in np.random.default_rng(0).spawn(100):
        if how == "bridge":
            total, error = bridge.from_draws(
                values, np.log(rng.gamma(shapes, size=(600, 3))), 600, rng
            )
        else:
            checks = reweighting.reweighted(values, peak, 1000, 10, rng).checks
            total, error = checks.log_marginal_likelihood, checks.log_marginal_likelihood_error
        n_covered += abs(total) < 2 * error
    assert n_covered >= 90


def test_a_bridge_without_overlap_admits_it(rng):
    total, error = bridge.bridged(rng.normal(40, 5, 200), rng.normal(-10, 5, 200), 200)
    assert math.isfinite(total) and error > 10


def normal_mean(prior, y=Y):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=y)
    return model


@pytest.fixture(scope="module")
def narrow():
    return pv.sample(model=normal_mean(lambda: pm.Normal("mu", 0, 0.5)), **QUIET)


def test_results_of_sample_and_of_calibrate_give_a_bayes_factor(narrow):
    wide = fit(0, model=normal_mean(lambda: pm.Normal("mu", 0, 5))).calibrate(progressbar=False)
    exact = {
        name: stats.multivariate_normal(cov=np.eye(30) + sd**2).logpdf(Y)
        for name, sd in {"wide": 5, "narrow": 0.5}.items()
    }
    table = pv.compare({"wide": wide, "narrow": narrow})
    assert table["model"].values.tolist() == ["narrow", "wide"]
    assert_table(table, exact)
    assert 0 < table["probability_se"][0] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "y", "message"),
    [
        (lambda: pm.Flat("mu"), Y, "prior of 'mu' is improper"),
        (
            lambda: pm.Normal("mu", [-1, 1], transform=pm.distributions.transforms.ordered)[0],
            Y,
            "'mu' is improper, or is cut off",
        ),
        (lambda: pv.param("mu", 0.0), Y, r"point estimates \('mu'\)"),
        (lambda: pm.Normal("mu"), Y[1:], "'y' of 'a' and 'y' of 'b' are different observations"),
    ],
)
def test_marginal_likelihoods_that_do_not_compare_are_refused_by_name(narrow, prior, y, message):
    with pytest.raises(ValueError, match=message):
        pv.compare({"a": narrow, "b": pv.sample(model=normal_mean(prior, y), **QUIET)})


def counts_model(x, told):
    with pm.Model() as model:
        held, log_rate = pm.Data("x", x), pv.param("log_rate", np.zeros(x.shape[1]))
        if told == "total":
            pm.Multinomial("obs", held.sum(axis=1), pm.math.softmax(log_rate), observed=held)
        elif told == "covariate":
            size = pm.Data("size", np.log(x.sum(axis=1)))
            pm.Poisson("obs", pm.math.exp(log_rate + size[:, None]), observed=held)
        else:
            pm.Poisson("obs", pm.math.exp(log_rate), observed=held)
    return model


@pytest.mark.parametrize("told", ["total", "covariate"])
def test_a_model_that_is_told_the_totals_ranks_only_against_its_like(told, rng):
    train, test = rng.poisson([3, 5, 9], (2, 40, 3))
    plain, helped = (fit(0, model=counts_model(train, x)) for x in (None, told))
    data = {"x": test, "size": np.log(test.sum(axis=1))} if told == "covariate" else test
    with pytest.raises(ValueError, match=r"'helped' is told each row's total.*'plain' is not"):
        pv.compare({"plain": plain, "helped": helped}, data)
    assert pv.compare({"a": helped, "b": helped}, data)["difference"].values.tolist() == [0, 0]


def test_a_model_that_reads_what_another_explains_is_refused(rng):
    data = dict(zip("ab", rng.normal(size=(2, 30))))

    def regression(outcome, covariate):
        with pm.Model():
            mean = pv.param("slope", 0.0) * pm.Data(covariate, data[covariate])
            pm.Normal(f"{outcome}_obs", mean, observed=pm.Data(outcome, data[outcome]))
            return fit(0)

    with pytest.raises(ValueError, match="'a_obs' of 'one' and 'b_obs' of 'other' are different"):
        pv.compare({"one": regression("a", "b"), "other": regression("b", "a")}, data)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_model_without_global_variables_has_a_true_error():
    y = np.tile([0, 0, 1, 3, 10, 10, 5, 2, 0, 9], 30)
    with pm.Model():
        pm.Binomial("y", 10, pm.Beta("p", 0.2, 0.2, shape=300), observed=y)
        checks = pv.sample(100, **QUIET)["calibration"]
    total, error = (float(checks[f"log_marginal_likelihood{x}"]) for x in ("", "_error"))
    assert abs(total - stats.betabinom.logpmf(y, 10, 0.2, 0.2).sum()) < 2 * error < 0.5


def test_a_censored_likelihood_does_not_rank_against_a_density():
    y = np.maximum(Y, 0)
    with pm.Model() as censored:
        pm.Censored("y", pm.Normal.dist(pm.Normal("mu")), lower=0, upper=None, observed=y)
    models = {"censored": censored, "plain": normal_mean(lambda: pm.Normal("mu"), y)}
    with pytest.raises(ValueError, match="a probability where the other has a density"):
        pv.compare({name: pv.sample(100, model=x, **QUIET) for name, x in models.items()})
    with pytest.raises(ValueError, match="cannot be ranked against a density"):
        pv.compare({name: fit(0, model=x) for name, x in models.items()}, y)
