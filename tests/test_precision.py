"""Fits and results at large offsets, infinite bounds and far tails, and what stays in float32."""

import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import log_ndtr

import pm_vae as pv
from pm_vae._runners.choose import make_runner
from tests.truth import fit, slope, small_vae

EPOCH = 1.7e9
slow = pytest.mark.slow


def table(rng):
    return rng.normal(size=(100, 1)) * [1, 2, -1, 0.5] + rng.normal(size=(100, 4)) / 2


@slow
@pytest.mark.parametrize(
    "builder",
    [
        lambda x: pv.models.factor_analysis(x, 1),
        lambda x: pv.models.vae(x, 1, hidden=(8,), likelihood="normal"),
    ],
)
def test_a_builder_gives_the_same_fit_at_any_offset(builder, rng):
    x, offset = table(rng), np.array([EPOCH, 0, -1e7, 5e4])
    holes = np.where(np.eye(4), np.nan, x[:4])
    near, far = fit(150, model=builder(x), dtype="float64"), fit(150, model=builder(x + offset))
    np.testing.assert_allclose(far.hist, near.hist, rtol=1e-3)
    np.testing.assert_allclose(far.point_estimates["sigma"], near.point_estimates["sigma"], 1e-3)
    np.testing.assert_allclose(far.encode()["z_mean"], near.encode()["z_mean"], atol=0.01)
    # A row's noise follows from its contents, so these differ by their Monte Carlo error.
    for method, rows in (("reconstruct", x[:4]), ("impute", holes)):
        found = getattr(far, method)(rows + offset, n_samples=2000)["obs"] - offset
        expected = getattr(near, method)(rows, n_samples=2000)["obs"]
        np.testing.assert_allclose(found, expected, atol=0.15)


@slow
@pytest.mark.parametrize("prior_mean", [EPOCH - 20, 0.0])
def test_a_hierarchy_of_timestamps(prior_mean, rng):
    y = EPOCH + rng.normal(3, np.sqrt(1.25), 200)
    with pm.Model():
        mu = pm.Normal("mu", prior_mean, 100 if prior_mean else 1e10)
        z = pm.Normal("z", mu, 1, shape=200)
        pm.Normal("obs", z, 0.5, observed=y)
        approx = fit(3000)
    draws = approx.sample(500, calibrate=False).posterior["mu"] - y.mean()
    assert abs(draws.mean()) < 0.05 and 0.05 < draws.std() < 0.1
    found = approx.encode()
    np.testing.assert_allclose(found["z_mean"] - y, 0.2 * (y.mean() - y), atol=0.08)
    np.testing.assert_allclose(found["z_sd"], 0.2**0.5, atol=0.05)


@slow
def test_a_tight_prior_keeps_its_start_away_from_the_data(rng):
    with pm.Model():
        level = pm.Normal("effect", 0, 1) + pm.Flat("base", shape=2)[np.arange(50) % 2]
        pm.Normal("obs", level, observed=EPOCH + rng.normal(size=50))
        draws = fit(0).sample(100, calibrate=False).posterior
    assert abs(draws["effect"].mean()) < 0.1 and abs(draws["base"] - EPOCH).max() < 1


def test_point_estimates_with_timestamps_as_covariate_and_observation(rng, tmp_path):
    sent = EPOCH + rng.uniform(-5, 5, 100)
    received = EPOCH + 7 + 0.5 * (sent - EPOCH) + rng.normal(0, 0.1, 100)
    with pm.Model() as model:
        trend = pv.param("drift", 0.0) * (pm.Data("sent", sent) - EPOCH)
        sigma = pv.param("sigma", 1.0, "positive")
        pm.Normal("obs", pv.param("at", EPOCH) + trend, sigma, observed=received)
        approx = fit(1500)
    found, line = approx.point_estimates, stats.linregress(sent - EPOCH, received - EPOCH)
    assert found["at"] - EPOCH == pytest.approx(line.intercept, abs=0.002)
    assert found["drift"] == pytest.approx(line.slope, abs=0.002)
    mean = found["at"] + found["drift"] * (sent - EPOCH)
    exact = stats.norm.logpdf(received, mean, found["sigma"])
    approx.save(tmp_path / "fit")
    for copy in (approx, pv.load(tmp_path / "fit", model), pickle.loads(pickle.dumps(approx))):
        np.testing.assert_allclose(copy.elbo()["elbo"], exact, atol=1e-3)


@slow
def test_new_rows_far_larger_than_those_of_the_fit(rng):
    with pm.Model():
        exposure = pm.Data("exposure", np.ones(20))
        out = pv.nets.MLP([4, 1])(pm.Data("c", np.zeros((20, 1))))[:, 0]
        pm.Poisson("obs", exposure * pt.exp(0 * out + 0.3), observed=pm.Data("y", np.ones(20)))
        approx = fit(1)
    # Counts beyond float32's whole numbers; and small ones, a million nats into a tail.
    for size, y in ((1e9, rng.poisson(1e9 * np.exp(0.3), 5)), (1e-9, 60_001 + np.arange(5))):
        found = approx.elbo({"exposure": np.full(5, size), "y": y, "c": np.zeros((5, 1))})["elbo"]
        np.testing.assert_allclose(found, stats.poisson.logpmf(y, size * np.exp(0.3)), 0, 0.001)


Y, OPEN = np.array([0.0, 1, 2, 2, 7]), np.array([np.inf, 1, np.inf, 2, np.inf])
EXPOSURE = np.array([0, 0.5, 1, 2, 3])


def with_bounds(wrapper, dist, y=Y, **bounds):
    given = {name: pm.Data(name, values) for name, values in bounds.items()}
    wrapper("obs", dist, **{"lower": None, **given}, observed=y)


def censored(dist, y=Y):
    return np.where(np.isinf(OPEN), dist.logpdf(y), dist.logsf(y))


# The model at positive a and b, and each row's term.
EDGES = {
    "censored normal": (
        lambda a, b: with_bounds(pm.Censored, pm.Normal.dist(a, b), upper=OPEN, lower=-OPEN),
        lambda a, b: censored(stats.norm(a, b)),
    ),
    "censored Weibull": (
        lambda a, b: with_bounds(pm.Censored, pm.Weibull.dist(a, b), Y + 1, upper=OPEN + 1),
        lambda a, b: censored(stats.weibull_min(a, scale=b), Y + 1),
    ),
    "truncated gamma": (
        lambda a, b: with_bounds(
            pm.Truncated, pm.Gamma.dist(a, b), Y + 0.5, lower=0 * Y, upper=OPEN + 1
        ),
        lambda a, b: (d := stats.gamma(a, scale=1 / b)).logpdf(Y + 0.5) - d.logcdf(OPEN + 1),
    ),
    "truncated normal": (
        lambda a, b: pm.TruncatedNormal(
            "obs", a, b, lower=pm.Data("l", -OPEN), upper=pm.Data("u", OPEN), observed=Y
        ),
        lambda a, b: stats.truncnorm.logpdf(Y, (-OPEN - a) / b, (OPEN - a) / b, a, b),
    ),
    "hurdle gamma": (
        lambda a, b: pm.HurdleGamma("obs", 0.7, alpha=a, beta=b, observed=Y),
        lambda a, b: np.log(np.where(Y > 0, 0.7 * stats.gamma.pdf(Y, a, scale=1 / b), 0.3)),
    ),
    "zero exposure": (
        lambda a, b: pm.Poisson("obs", pm.Data("e", EXPOSURE) * (a + 1) * b, observed=Y),
        lambda a, b: stats.poisson.logpmf(Y, EXPOSURE * (a + 1) * b),
    ),
    "log of zero exposure": (
        lambda a, b: pm.NegativeBinomial(
            "obs", mu=pt.exp(a * pt.log(pm.Data("e", EXPOSURE))), alpha=b, observed=Y
        ),
        lambda a, b: stats.nbinom.logpmf(Y, b, b / (b + EXPOSURE**a)),
    ),
    "zero exposure, inflated": (
        lambda a, b: pm.ZeroInflatedPoisson("obs", 0.7, pm.Data("e", EXPOSURE) * a * b, observed=Y),
        lambda a, b: np.log(0.7 * stats.poisson.pmf(Y, EXPOSURE * a * b) + 0.3 * (Y == 0)),
    ),
    "potential of a far tail": (
        lambda a, b: pm.Potential(
            "obs", pt.log1mexp(pm.logcdf(pm.Normal.dist(a, b), pm.Data("c", 8 * Y)))
        ),
        lambda a, b: log_ndtr((a - 8 * Y) / b),
    ),
    "potential with a switch": (
        lambda a, b: pm.Potential(
            "obs", pt.switch((y := pm.Data("y", Y)) > 0, a * pt.log(b * y), -a)
        ),
        lambda a, b: np.where(Y > 0, a * np.log(b * np.maximum(Y, 1e-9)), -a),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] if i else []) for i, name in enumerate(EDGES)]
)
def test_infinite_bounds_and_zero_rates(name):
    (declare, exact), start = EDGES[name], np.array([0.8, 1.7])
    with pm.Model():
        a, b = (x * pt.exp(pv.param(key, 0.0)) for key, x in zip("ab", start))
        declare(a, b)
        approx = fit(1, obj_optimizer=pm.sgd(learning_rate=1.0))
    assert -approx.hist[0] == pytest.approx(exact(*start).sum(), abs=0.001)
    found = [approx.point_estimates[key] for key in "ab"]
    expected = slope(lambda x: exact(*start * np.exp(x)).sum(), np.zeros(2))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def lowered(monkeypatch):
    """The text of each program that JAX is asked to run."""
    texts, jit = [], jax.jit

    def spy(function, **options):
        compiled = jit(function, **options)

        def call(*args):
            texts.append(compiled.lower(*args).as_text())
            return compiled(*args)

        return call if function.__module__.startswith("pm_vae") else compiled

    monkeypatch.setattr(jax, "jit", spy)
    return texts


@pytest.mark.parametrize(
    "likelihood",
    [
        "poisson",
        *(pytest.param(x, marks=slow) for x in ("bernoulli", "normal")),
    ],
)
def test_the_usual_autoencoders_stay_in_float32(likelihood, lowered, rng):
    x = rng.poisson(300, (20, 6)) % (2 if likelihood == "bernoulli" else 1000)
    fit(1, model=pv.models.vae(x, 2, hidden=(8,), likelihood=likelihood)).elbo()
    assert len(lowered) >= 2 and not any("f64" in text for text in lowered)


@slow
def test_a_network_stays_in_float32_under_a_likelihood_that_cannot(lowered, rng):
    with pm.Model():
        z = pm.Normal("z", shape=(32, 16))
        rate = pt.exp(pv.nets.MLP([40, 20])(z))
        pm.ZeroInflatedPoisson("obs", 0.8, rate, observed=rng.poisson(3, (32, 20)))
        fit(1)
    products = [line for line in lowered[0].splitlines() if "dot_general" in line]
    assert "f64" in lowered[0] and len(products) > 10
    assert not any("f64" in line for line in products)


def test_evaluation_asks_for_full_precision_and_training_does_not(lowered, rng):
    x = rng.normal(size=(20, 3))
    fit(1, model=small_vae(x), data=x).encode()
    training, *evaluation = (re.findall(r"dot_general.*", text) for text in lowered)
    assert training and not any("HIGHEST" in line for line in training)
    assert evaluation[-1] and all("HIGHEST" in line for line in evaluation[-1])


def test_a_convolution_is_evaluated_at_full_precision_on_a_gpu(lowered, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    image = pt.tensor(shape=(2, 5, 5, 1))
    function = make_runner("jax", None, None).function([image], [pv.nets.Conv2D(2, 3)(image)])
    function([np.ones((2, 5, 5, 1))])
    assert re.search(r"stablehlo.convolution.*HIGHEST", lowered[0])


@slow
def test_a_fit_leaves_the_precision_of_jax_to_the_user_and_to_pymc():
    script = """
import jax, numpy as np, pymc as pm, pm_vae as pv
with pm.Model() as model:
    pm.Normal("obs", pm.Normal("mu"), observed=np.full(9, 1e-3))
    pv.fit(2, progressbar=False)
assert jax.numpy.ones(1).dtype == "float32"
from pymc.sampling.jax import get_jaxified_logp
assert get_jaxified_logp(model)([jax.numpy.zeros(())]).dtype == "float64"
pv.fit(2, model=model, progressbar=False)
assert jax.numpy.ones(1).dtype == "float64"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_periodic_function_of_a_large_argument(rng):
    t = rng.uniform(58_000, 60_000, 50)
    y = np.sin(t / 0.06) + rng.normal(0, 0.01, 50)
    with pm.Model():
        pm.Normal("obs", pv.param("a", 1.0) * pt.sin(pm.Data("t", t) / 0.06), 0.01, observed=y)
        loss = fit(1).hist[0]
    assert -loss == pytest.approx(stats.norm.logpdf(y, np.sin(t / 0.06), 0.01).sum(), abs=0.01)
