"""Models of the kinds in PyMC's example gallery, and Bambi's, recover what made their data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit, softmax

from tests.truth import fit

N = 600


def varying_intercepts(rng):
    county, floor = rng.integers(12, size=N), rng.integers(2, size=N)
    levels = rng.normal(1.5, 0.5, 12)
    with pm.Model(coords={"county": range(12)}) as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 5), pm.Exponential("tau", 1), dims="county")
        mean = a[pm.Data("idx", county)] + pm.Normal("b", 0, 5) * pm.Data("floor", floor)
        y = rng.normal(levels[county] - 0.7 * floor, 0.4)
        pm.Normal("radon", mean, pm.Exponential("sigma", 1), observed=y)
    return model, {"a": levels, "b": -0.7, "sigma": 0.4}


def correlations(rng):
    y = rng.multivariate_normal([1, -1], [[1, 0.6], [0.6, 1]], N)
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
        pm.MvNormal("y", pm.Normal("mu", 0, 3, shape=2), chol=chol, observed=y)
    return model, {"mu": y.mean(axis=0), "L_corr": np.corrcoef(y.T)}


def gaussian_mixture(rng):
    y = rng.normal(rng.choice([-2, 2], N, p=[0.3, 0.7]), 0.7)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        mu = pm.Normal("mu", 0, 5, shape=2, transform=ordered, initval=[-1, 1])
        pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), mu, pm.HalfNormal("sigma"), observed=y)
    return model, {"mu": [-2, 2], "w": [0.3, 0.7], "sigma": 0.7}


def survival(rng):
    times = 1.5 * rng.weibull(1.4, N)
    ended = times < 2
    with pm.Model() as model:
        shape, scale = pm.LogNormal("shape"), pm.LogNormal("scale")
        pm.Weibull("events", shape, scale, observed=times[ended])
        pm.Potential("survivors", -((np.full((~ended).sum(), 2.0) / scale) ** shape))
    return model, {"shape": 1.4, "scale": 1.5}


def tobit(rng):
    x = rng.normal(size=N)
    y = np.clip(rng.normal(x, 0.5), -1, 1)
    with pm.Model() as model:
        latent = pm.Normal.dist(pm.Normal("slope") * x, pm.HalfNormal("sigma"))
        pm.Censored("y", latent, lower=-1, upper=1, observed=y)
    return model, {"slope": 1, "sigma": 0.5}


def ordinal_regression(rng):
    x = rng.normal(size=4 * N)
    y = np.digitize(rng.logistic(0.8 * x), [-1, 1])
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", [-0.5, 0.5], 2, transform=ordered)
        pm.OrderedLogistic("y", pm.Normal("b") * x, cuts, observed=y)
    return model, {"b": 0.8, "cuts": [-1, 1]}


def volatility(rng):
    y, variance = np.zeros(N), 1.0
    for t in range(1, N):
        variance = 0.2 + 0.3 * y[t - 1] ** 2 + 0.5 * variance
        y[t] = rng.normal(0, np.sqrt(variance))
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfNormal("omega"), pm.Uniform("alpha"), 0.5, 1.0, observed=y)
    return model, {"omega": 0.2, "alpha": 0.3}


def gaussian_process(rng):
    x = np.linspace(0, 10, 80)
    y = rng.normal(np.sin(x), 0.3)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood(
            "y", x[:, None], y, pm.HalfNormal("sigma")
        )
    return model, {"sigma": 0.3}


def switchpoint(rng):
    time = np.linspace(0, 1, N)
    counts = rng.poisson(np.where(time < 0.4, 3, 1))
    with pm.Model() as model:
        weight = pm.math.sigmoid(100 * (pm.Uniform("switch") - time))
        rates = pm.Exponential("rates", 0.3, shape=2)
        pm.Poisson("y", weight * rates[0] + (1 - weight) * rates[1], observed=counts)
    return model, {"switch": 0.4, "rates": [counts[time < 0.4].mean(), counts[time > 0.4].mean()]}


def factor_analysis(rng):
    loadings = np.array([1.0, 0.8, -0.6, 0.4])
    y = rng.normal(rng.normal(size=(N, 1)) * loadings, 0.5)
    with pm.Model(coords={"person": range(N), "item": range(4)}) as model:
        w = pt.concatenate([[1.0], pm.Normal("w", shape=3)])
        mean = pt.outer(pm.Normal("factor", dims="person"), w)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y, dims=("person", "item"))
    return model, {"w": loadings[1:], "sigma": 0.5}


def assert_recovers(model, truth):
    draws = fit(4000, model=model).sample(300, random_seed=0, calibrate=False).posterior
    for name, value in truth.items():
        found = draws[name].mean(("chain", "draw"))
        np.testing.assert_allclose(found, value, atol=0.15, err_msg=name)
    return draws


@pytest.mark.slow
@pytest.mark.parametrize(
    "declare",
    [
        varying_intercepts,
        correlations,
        gaussian_mixture,
        survival,
        tobit,
        ordinal_regression,
        gaussian_process,
        switchpoint,
        factor_analysis,
    ],
)
def test_gallery(declare, rng):
    assert_recovers(*declare(rng))


@pytest.mark.slow
def test_volatility_has_the_posterior_means_of_a_grid(rng):
    """Its parameters are so small that the gallery's tolerance alone would pass a poor fit."""
    model, truth = volatility(rng)
    draws = assert_recovers(model, truth)

    omega, alpha = np.meshgrid(np.linspace(0.02, 0.6, 100), np.linspace(0.005, 0.8, 100))
    log_posterior, variance = stats.halfnorm.logpdf(omega), 1.0
    for y in model.rvs_to_values[model["y"]].data:
        log_posterior += stats.norm.logpdf(y, 0, np.sqrt(variance))
        variance = omega + alpha * y**2 + 0.5 * variance
    weights = softmax(log_posterior)
    for name, grid in (("omega", omega), ("alpha", alpha)):
        mean = np.sum(weights * grid)
        sd = np.sqrt(np.sum(weights * (grid - mean) ** 2))
        assert float(draws[name].mean()) == pytest.approx(mean, abs=0.25 * sd), name


FORMULAS = {
    "gaussian": ("y ~ x + (x|g)", lambda rng, eta: rng.normal(eta, 0.5)),
    "bernoulli": ("y ~ x + (1|g)", lambda rng, eta: rng.binomial(1, expit(eta))),
    "negativebinomial": ("y ~ x + g", lambda rng, eta: rng.poisson(rng.gamma(5, np.exp(eta) / 5))),
    "t": ("y ~ x + bs(u, df=4)", lambda rng, eta: eta + rng.standard_t(4, len(eta)) / 2),
    "cumulative": (
        "y ~ 0 + x",
        lambda rng, eta: pd.Categorical(np.digitize(rng.logistic(eta), [-1, 1]), ordered=True),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FORMULAS)
def test_bambi(family, rng):
    import bambi

    formula, respond = FORMULAS[family]
    x, u, group = rng.normal(size=3 * N), rng.random(3 * N), rng.integers(6, size=3 * N)
    y = respond(rng, 0.7 * x + rng.normal(0, 0.3, 6)[group])
    frame = pd.DataFrame({"y": y, "x": x, "u": u, "g": pd.Categorical(group)})
    model = bambi.Model(formula, frame, family=family)
    model.build()
    assert_recovers(model.backend.model, {"x": 0.7})
