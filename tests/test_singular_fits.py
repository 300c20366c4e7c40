"""Point estimates on a boundary or not identified: the others' standard errors, and the warning."""

import re
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from pm_vae._marginal.maximum import maximum
from tests.truth import fit

GROUPS, SIZE = 30, 6
N = GROUPS * SIZE
INDEX = np.repeat(np.arange(GROUPS), SIZE)


def regression(scale=1.0, tau=0.0):
    """With `tau` at 0 the groups differ less than by chance, so its estimate is 0 too."""
    rng = np.random.default_rng(3)
    x, noise = np.c_[np.ones(N), INDEX % 2, rng.normal(size=N)], rng.normal(size=(GROUPS, SIZE))
    noise += tau * rng.normal(size=(GROUPS, 1)) - 0.7 * noise.mean(axis=1, keepdims=True)
    return x, scale * (x @ [3, -1, 0.4] + noise.ravel())


def least_squares(x, y):
    """The standard errors of the coefficients and of sigma, by maximum likelihood."""
    inverse = np.linalg.pinv(x / np.linalg.norm(x, axis=0)) / np.linalg.norm(x, axis=0)[:, None]
    sigma = np.sqrt(np.mean((y - x @ (inverse @ y)) ** 2))
    return sigma * np.linalg.norm(inverse, axis=1), sigma / np.sqrt(2 * len(y))


def calibrated(*at_fault, **options):
    with warnings.catch_warnings(action="ignore"):
        approx = fit(0, **options).calibrate(progressbar=False)
    told = approx.calibration.warnings
    assert len(told) == bool(at_fault), told
    assert re.findall(r"'\w+'(?:\[\d\])?", "".join(told)) == list(at_fault)
    return approx


def assert_errors(approx, rtol=0.01, **expected):
    for name, errors in expected.items():
        np.testing.assert_allclose(approx.calibration.standard_errors[name], errors, rtol=rtol)


def mixed(x, y, effects, b=None):
    b = pv.param("b", np.zeros(x.shape[1])) if b is None else b
    mean = pm.Data("x", x) @ b + effects[pm.Data("g", INDEX)]
    pm.Normal("y", mean, pv.param("s", 1.0, "positive"), observed=y)


def positive(name, shape=()):
    return pv.param(name, np.ones(shape), "positive")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("scale", [1, slow(1e-4), slow(1e5)])
def test_a_variance_at_zero_leaves_least_squares(scale, tmp_path):
    x, y = regression(scale)
    with pm.Model() as model:
        mixed(x, y, pm.Normal("u", 0, positive("tau"), shape=GROUPS))
        approx = calibrated("'tau'", group="g")
    b, s = least_squares(x, y)
    assert_errors(approx, b=b, s=s, tau=np.nan)
    approx.save(tmp_path / "fit")
    assert_errors(pv.load(tmp_path / "fit", model), b=b, tau=np.nan)


@pytest.mark.slow
def test_a_variance_that_starts_far_too_small_is_not_at_zero():
    x, y = regression(1e5, tau=1)
    with pm.Model():
        mixed(x[:, :1], y, pm.Normal("u", 0, positive("tau"), shape=GROUPS))
        approx = calibrated(group="g")
    assert_errors(approx, b=y.reshape(GROUPS, SIZE).mean(axis=1).std() / np.sqrt(GROUPS))


@pytest.mark.slow
def test_a_variance_at_zero_beside_global_variables():
    x, y = regression()
    with pm.Model():
        u = pm.Normal("u", 0, positive("tau"), shape=GROUPS)
        mixed(x, y, u, pm.Normal("b", 0, 100, shape=3))
        approx = calibrated("'tau'", group="g")
    b, s = least_squares(x, y)
    assert_errors(approx, 0.03, s=s * N / (N - 3), tau=np.nan)
    np.testing.assert_allclose(approx.std.eval(), b * np.sqrt(N / (N - 3)), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("count", [9, 90])
@pytest.mark.parametrize("tau", [0, 1])
def test_effects_that_stay_global(count, tau):
    """The balanced one-way layout has closed forms."""
    rng, size = np.random.default_rng(0), N // count
    noise = rng.normal(size=(count, size))
    y = noise + tau * rng.normal(size=(count, 1)) - 0.7 * noise.mean(axis=1, keepdims=True)
    with pm.Model():
        u = pm.Normal("u", 0, positive("tau"), shape=count)
        mean = pv.param("mu", 0.0) + u[np.repeat(np.arange(count), size)]
        pm.Normal("y", mean, positive("s"), observed=y.ravel())
        approx = calibrated() if tau else calibrated("'tau'")
    if not tau:
        assert_errors(approx, mu=y.std() / np.sqrt(N), s=y.std() / np.sqrt(2 * N), tau=np.nan)
        return
    between, within = y.mean(axis=1).var(), y.var(axis=1, ddof=1).mean() / size
    error = np.sqrt((between**2 / count + within**2 / (N - count)) / 2 / (between - within))
    assert_errors(approx, 0.05, mu=np.sqrt(between / count), tau=error)


@pytest.mark.slow
def test_a_variance_at_zero_around_a_large_mean():
    x, y = regression()
    with pm.Model():
        u = pm.Normal("u", pv.param("mu", 0.0), positive("tau"), shape=GROUPS)
        mixed(x[:, 1:], y + 100, u)
        approx = calibrated("'tau'", group="g")
    b, s = least_squares(x, y)
    assert_errors(approx, mu=b[0], b=b[1:], s=s)


@pytest.mark.slow
def test_a_variance_at_zero_leaves_a_poisson_regression():
    y = np.tile([2, 3, 4, 3, 1, 5], GROUPS) + 2 * (INDEX % 2)
    with pm.Model():
        u = positive("tau") * pm.Normal("z", shape=GROUPS)
        rate = pt.exp(
            pv.param("b", np.zeros(2))[pm.Data("arm", INDEX % 2)] + u[pm.Data("g", INDEX)]
        )
        pm.Poisson("y", rate, observed=y)
        approx = calibrated("'tau'", group="g")
    assert_errors(approx, b=np.bincount(INDEX % 2, y) ** -0.5, tau=np.nan)


@pytest.mark.slow
def test_a_correlation_at_its_end():
    """Both columns have the same group means, so the effects are one and the same."""
    rng = np.random.default_rng(0)
    noise, shared = rng.normal(size=(GROUPS, SIZE, 2)), rng.normal(size=(GROUPS, 1, 1))
    y = shared + noise - noise.mean(axis=1, keepdims=True)
    with pm.Model():
        rho = pv.param("rho", 0.0, pm.distributions.transforms.Interval(-1, 1))
        z = pm.Normal("z", shape=(GROUPS, 2))
        u = pt.stack([z[:, 0], rho * z[:, 0] + pt.sqrt(1 - rho**2) * z[:, 1]], axis=1)
        mean = pv.param("mu", 0.0) + positive("tau") * u[:, None]
        pm.Normal("y", mean, positive("s"), observed=y)
        approx = calibrated("'rho'")
    assert_errors(approx, mu=shared.std() / np.sqrt(GROUPS), rho=np.nan)


def test_single_entries_on_boundaries():
    hits, counts = np.arange(50)[:, None] < [0, 20, 50], np.repeat([0, 1, 3], [10, 15, 25])
    with pm.Model():
        pm.Bernoulli("hits", pv.param("p", np.full(3, 0.5), "unit"), observed=hits)
        pm.Categorical("kind", pv.param("w", np.full(4, 0.25), "simplex"), observed=counts)
        approx = calibrated("'p'[0]", "'p'[2]", "'w'[2]")
    p, w = np.array([np.nan, 0.4, np.nan]), np.array([0.2, 0.3, np.nan, 0.5])
    assert_errors(approx, p=np.sqrt(p * (1 - p) / 50), w=np.sqrt(w * (1 - w) / 50))


@pytest.mark.parametrize("scale", [slow(1e-4), 1, slow(1e5)])
def test_a_product_and_collinear_columns(scale):
    x, y = regression(scale)
    other, age = np.random.default_rng(1).normal(size=(2, N))
    columns = np.c_[x[:, :2], age, 1990 + age, other, np.zeros(N)]
    with pm.Model():
        mean = pm.Data("columns", columns) @ pv.param("b", np.zeros(6))
        mean += pv.param("a", 1.0) * pv.param("c", 1.0) * pm.Data("x", x[:, 2])
        pm.Normal("y", mean, positive("s"), observed=y)
        approx = calibrated("'b'[0]", "'b'[2]", "'b'[3]", "'b'[5]", "'a'", "'c'")
    b, s = least_squares(np.c_[x, age, other], y)
    assert_errors(approx, b=[np.nan, b[1], np.nan, np.nan, b[4], np.nan], s=s)


@pytest.mark.parametrize("scale", [1, slow(1e5)])
def test_two_variances_of_which_only_the_sum_is_known(scale):
    x, y = regression(scale)
    with pm.Model():
        u = pm.Normal("u", pm.Data("x", x) @ pv.param("b", np.zeros(3)), positive("tau"), shape=N)
        pm.Normal("y", u, positive("s"), observed=y)
        approx = calibrated("'tau'", "'s'")
    assert_errors(approx, b=least_squares(x, y)[0])


def test_a_parabola_in_calendar_years_is_identified():
    _, y = regression()
    x = np.random.default_rng(0).uniform(1990, 2020, (N, 1)) ** [0, 1, 2]
    sigma = least_squares(x, y)[1] * np.sqrt(2 * N)

    def target(b):
        return -np.sum((y - x @ b) ** 2) / 2 / sigma**2, (y - x @ b) @ x / sigma**2

    found = maximum(target, np.zeros(3), np.zeros(3, bool))
    assert found.peak.is_mode and not found.rivals
    np.testing.assert_allclose(found.peak.sd, least_squares(x, y)[0], rtol=0.01)


@pytest.mark.slow
def test_a_level_without_events():
    level, y = np.repeat([0, 1, 2], 40), np.arange(120) % 40 < np.repeat([10, 20, 0], 40)
    with pm.Model():
        x = pm.Data("x", np.c_[np.ones(120), level == 1, level == 2])
        pm.Bernoulli("y", logit_p=x @ pv.param("b", np.zeros(3)), observed=y)
        approx = calibrated("'b'[2]")
    assert_errors(approx, b=np.sqrt([1 / 10 + 1 / 30, 1 / 10 + 1 / 30 + 2 / 20, np.nan]))
