"""A model is read once, has one start, and has a network or not for every purpose."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from pm_vae._integrate import lines
from pm_vae._problem import read
from pm_vae._q.program import Program
from tests.truth import Hierarchy, fit

RNG = np.random.default_rng(0)
X = np.tanh(RNG.normal(size=(120, 1))) * [2, -1, 1] + 0.3 * RNG.normal(size=(120, 3))


def weights(name, *shape):
    return pv.param(name, np.random.default_rng(0).normal(size=shape) / 2)


def flax_decoder(z):
    """As in the manual's recipe."""
    linen = pytest.importorskip("flax.linen")
    import jax

    network = linen.Sequential([linen.Dense(512), linen.tanh, linen.Dense(3)])
    arrays, tree = jax.tree.flatten(network.init(jax.random.key(0), np.zeros((1, 1))))
    call = pytensor.wrap_jax(lambda x, *arrays: network.apply(jax.tree.unflatten(tree, arrays), x))
    return call(z, *(pv.param(f"flax.{i}", array) for i, array in enumerate(arrays)))


def decoded(decoder):
    with pm.Model() as model:
        x = pm.Data("x", X)
        z = pm.Normal("z", shape=(x.shape[0], 1))
        pm.Normal("obs", decoder(z), pm.HalfNormal("sigma"), observed=x)
    return model


@pytest.mark.parametrize(
    ("decoder", "is_network"),
    [
        (lambda z: pv.nets.MLP([4, 3])(z), True),
        (lambda z: pt.tanh(z @ weights("a", 1, 600)) @ weights("c", 600, 3), True),
        (lambda z: pt.tanh(z @ weights("a", 1, 4)) @ weights("c", 4, 3), False),
        (flax_decoder, True),
        (lambda z: pv.nets.MLP([3])(z), False),
        (lambda z: pt.exp(z @ weights("a", 1, 3)), False),
        (lambda z: z @ weights("a", 1, 600) @ weights("c", 600, 3), False),
    ],
)
def test_a_network_has_a_hidden_layer_of_ours_or_a_large_one(decoder, is_network):
    assert read.read_structure(read.Source(decoded(decoder))).has_network == is_network


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_flax_network_is_trained_and_then_held_by_sample():
    idata = pv.sample(model=decoded(flax_decoder), random_seed=1, progressbar=False)
    assert float(idata.posterior["sigma"].mean()) == pytest.approx(0.3, abs=0.04)
    assert int(idata["calibration"]["fixed_weights"]) == 5 * 512 + 3


@pytest.mark.slow
def test_sample_tells_of_a_network_that_has_not_converged():
    with pytest.warns(UserWarning, match="network had not converged after 50 steps"):
        pv.sample(model=decoded(pv.nets.MLP([4, 3])), n=50, random_seed=1, progressbar=False)


@pytest.mark.slow
def test_a_factor_whose_sd_has_a_covariate_is_estimated_like_any_model(rng):
    x = rng.normal(size=(500, 1))
    y = rng.normal(size=(500, 1)) * np.exp(0.4 * x) * [10, 8, 6, 5] + rng.normal(50, 4, (500, 4))
    with pm.Model():
        sd = pt.exp(pm.Data("x", x) @ pv.param("slope", np.zeros((1, 1))))
        mean = (sd * pm.Normal("z", shape=(500, 1))) @ pv.param("loadings", np.ones((1, 4)))
        mean += pv.param("level", np.zeros(4))
        pm.Normal("y", mean, pm.HalfNormal("noise", 10), observed=y)
        idata = pv.sample(random_seed=1, progressbar=False)
    assert float(idata.posterior["noise"].mean()) == pytest.approx(4, abs=0.25)
    assert idata["calibration"]["slope_estimate"].item() == pytest.approx(0.4, abs=0.12)


def test_sample_reads_the_model_once_and_draws_from_the_solutions_in_hand(monkeypatch):
    calls = {}

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            calls.setdefault(name, []).append(args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(read, "read_model")
    count(Program, "build")
    count(lines, "draw")
    truth = Hierarchy(20)
    idata = pv.sample(model=truth.model(), random_seed=1, progressbar=False)
    assert len(calls["read_model"]) == len(calls["build"]) == 1
    precision = 1 / 4 + len(truth.y) / 1.25
    expected = truth.y.sum() / 1.25 / precision
    assert float(idata.posterior["mu"].mean()) == pytest.approx(expected, abs=0.1 / precision**0.5)
    start = calls["draw"][0][0].start
    np.testing.assert_allclose(start.mean.ravel(), (expected + 4 * truth.y) / 5, atol=0.02)
    np.testing.assert_allclose(start.chol.ravel(), 5**-0.5, rtol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_both_runners_start_a_raw_covariate_at_its_slope():
    year = RNG.integers(1940, 2000, 300).astype(float)
    y = 0.05 * (year - 1970) + RNG.normal(size=300)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 1000) + pm.Normal("b", 0, 10) * pm.Data("year", year)
        pm.Normal("y", mean, 1, observed=pm.Data("observed", y))
    line, cov = np.polyfit(year, y, 1, cov=True)
    expected, sd = line[::-1], np.sqrt(np.diag(cov))[::-1]

    def first_means(backend):
        found = []

        def stop(approx, losses, i):
            found.extend(approx.mean.eval())
            raise StopIteration

        fit(200, model=model, backend=backend, callbacks=[stop])
        return np.array(found)

    with_jax, with_numba = first_means("jax"), first_means("numba")
    np.testing.assert_array_less(np.abs(with_jax - expected), 0.2 * sd)
    np.testing.assert_array_less(np.abs(with_numba - with_jax), 0.01 * sd)
