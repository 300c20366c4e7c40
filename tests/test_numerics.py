"""Single precision at extreme values, generated models against PyMC, and non-finite steps."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, gammaln, log_expit, log_softmax

import pm_vae as pv
from pm_vae._runners.choose import make_runner
from tests.truth import fit, gradients, slope

EXTREME = [-100.0, 0.0, 100.0]
LARGE = np.log([1e6, 1e6, 2e6])


def multinomial(y, eta):
    return gammaln(y.sum(1) + 1) - gammaln(y + 1).sum(1) + y @ log_softmax(eta)


def negative_binomial(y, eta):
    odds = eta - np.log(5)
    choose = gammaln(y + 5) - gammaln(5) - gammaln(y + 1)
    return (choose + 5 * log_expit(-odds) + y * log_expit(odds)).sum(1)


# The likelihood in PyMC, and each row's term in SciPy.
LIKELIHOODS = {
    "Bernoulli": (
        lambda y, eta: pm.Bernoulli("obs", logit_p=eta, observed=y),
        lambda y, eta: log_expit((2 * y - 1) * eta).sum(1),
    ),
    "Categorical": (
        lambda y, eta: pm.Categorical("obs", logit_p=eta, observed=y),
        lambda y, eta: log_softmax(eta)[y],
    ),
    "Multinomial": (
        lambda y, eta: pm.Multinomial("obs", y.sum(1), pt.special.softmax(eta), observed=y),
        multinomial,
    ),
    "Poisson": (
        lambda y, eta: pm.Poisson("obs", pt.exp(eta), observed=y),
        lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)).sum(1),
    ),
    "NegativeBinomial": (
        lambda y, eta: pm.NegativeBinomial("obs", mu=pt.exp(eta), alpha=5.0, observed=y),
        negative_binomial,
    ),
}
SMALL_COUNTS, LARGE_COUNTS = [[0, 0, 4], [3, 1, 0]], [[10**6, 1_004_000, 1_999_000], [998_000] * 3]


@pytest.mark.parametrize(
    ("name", "eta", "y"),
    [
        ("Bernoulli", EXTREME, [[0, 0, 0], [1, 1, 1]]),
        ("Categorical", EXTREME, [0, 1, 2, 0]),
        ("Multinomial", EXTREME, SMALL_COUNTS),
        ("Multinomial", LARGE, LARGE_COUNTS),
        # exp(100) is beyond float32, and so is the Poisson term there.
        ("Poisson", [-100.0, 0.0, 1.0], SMALL_COUNTS),
        ("Poisson", LARGE, LARGE_COUNTS),
        ("NegativeBinomial", EXTREME, SMALL_COUNTS),
        ("NegativeBinomial", LARGE, LARGE_COUNTS),
    ],
)
def test_terms_and_gradients_in_float32(name, eta, y):
    (declare, exact), y = LIKELIHOODS[name], np.array(y)
    eta = np.float32(eta).astype(float)
    with pm.Model():
        declare(pm.Data("y", y), pv.param("eta", eta))
        approx = fit(0)
    np.testing.assert_allclose(approx.elbo(n_samples=1)["elbo"], exact(y, eta), rtol=3e-4)
    expected = slope(lambda x: exact(y, x).mean(), eta, 1e-4)
    found = gradients(approx, pv.ELBO(), 1)["eta"][0]
    np.testing.assert_allclose(found, expected, rtol=3e-3, atol=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, (0, 1), 1, (0, 2), None])
def test_sums_of_wide_arrays(axis, dtype, rng):
    values, x = rng.normal(size=(3, 4, 300)).astype(dtype), pt.tensor3(dtype=dtype)
    values[1, 2, 3], values[2, 0, 7] = -np.inf, np.nan
    (found,) = make_runner("jax", dtype, None).function([x], [x.sum(axis)])([values])
    np.testing.assert_allclose(found, values.sum(axis), atol=100 * np.finfo(dtype).eps)


GENERATED = {
    "Normal": lambda eta: {"mu": eta, "sigma": 0.7},
    "StudentT": lambda eta: {"nu": 3, "mu": eta},
    "Gamma": lambda eta: {"alpha": 2, "beta": pt.exp(eta)},
    "Beta": lambda eta: {"alpha": 1 + pt.exp(eta), "beta": 2},
    "LogNormal": lambda eta: {"mu": eta},
    "Bernoulli": lambda eta: {"logit_p": eta},
    "Binomial": lambda eta: {"n": 9, "logit_p": eta},
    "Poisson": lambda eta: {"mu": pt.exp(eta)},
    "NegativeBinomial": lambda eta: {"mu": pt.exp(eta), "alpha": 3},
    "ZeroInflatedPoisson": lambda eta: {"psi": 0.7, "mu": pt.exp(eta)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATED)
@settings(max_examples=3)
@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    batch_size=st.integers(1, 5),
    dtype=st.sampled_from(["float64", "float32"]),
    hidden=st.sampled_from([0.4, 0]),
    seed=st.integers(0, 100),
)
def test_generated_models_against_pymc(name, shape, batch_size, dtype, hidden, seed):
    rng, family, shape = np.random.default_rng(seed), getattr(pm, name), [shape[0] + 1, *shape[1:]]
    centre = rng.normal(size=shape)
    rv = family.dist(**GENERATED[name](pt.as_tensor(centre)))
    y = pm.draw(rv, random_seed=seed, mode="FAST_COMPILE").astype(dtype)
    mask = rng.random(shape) < hidden
    exact = np.where(mask, 0, pm.logp(rv, y).eval(mode="FAST_COMPILE")).reshape(len(y), -1).sum(1)
    with pm.Model():
        given = pm.Data("centre", centre)
        z = pm.Normal("z", shape=given.shape)
        family("obs", **GENERATED[name](z), observed=pm.Data("y", y))
        approx = fit(
            epochs=1,
            local_rv={z: pm.Normal.dist(given, 1e-9)},
            data={"centre": centre, "y": np.ma.masked_array(y, mask)},
            batch_size=batch_size,
        )
    terms = approx.elbo(n_samples=1)["expected_log_likelihood"]
    np.testing.assert_allclose(terms, exact, rtol=1e-4, atol=1e-4)
    sizes = np.diff([*range(0, len(y), batch_size), len(y)])
    total = approx.elbo_trace["expected_log_likelihood"].values @ sizes
    assert total == pytest.approx(exact.sum(), rel=1e-4, abs=1e-4)


def test_an_isolated_bad_step_is_skipped_and_counted():
    scale = np.r_[-1.0, np.ones(199)]
    with pm.Model():
        pm.Normal("obs", pv.param("mu", 0.0), pm.Data("scale", scale), observed=np.full(200, 2.0))
        with pytest.warns(RuntimeWarning, match=r"5 step.*log-density of 'obs'"):
            approx = fit(epochs=5, batch_size=2)
    assert np.isnan(approx.hist).sum() == 5
    assert approx.point_estimates["mu"] == pytest.approx(2, abs=0.01)
    assert "skipped_steps" in approx.diagnose().warnings


def test_persistent_bad_steps_raise_with_the_last_good_fit():
    with pm.Model():
        edge = pv.param("edge", 1.0)
        pm.Normal("obs", pt.sqrt(edge), observed=expit(np.arange(4.0)) - 3)
        with pytest.raises(FloatingPointError, match=r"step \d+ the log-density of 'obs'") as error:
            fit(1000)
    approx = error.value.approx
    assert np.isfinite(approx.point_estimates["edge"]) and np.isfinite(approx.hist[0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_ordered_cutpoints_are_recovered_whatever_lay_in_memory(monkeypatch):
    def stale(op, node, lengths, out):
        out[0][0] = np.full(tuple(map(int, lengths)), 1e300)

    monkeypatch.setattr(pt.basic.AllocEmpty, "perform", stale)
    rng, cuts = np.random.default_rng(0), np.array([-1.5, 0, 1.2])
    answers = np.digitize(rng.normal(size=(1000, 1)) + rng.logistic(size=(1000, 6)), cuts)
    with pm.Model():
        cut = pm.Normal("cut", [-1, 0, 1], 2, transform=pm.distributions.transforms.ordered)
        z = pm.Normal("z", shape=(1000, 1))
        pm.OrderedLogistic("obs", z * np.ones(6), cut, observed=answers, compute_p=False)
        draws = fit(2000).sample(100, random_seed=1, calibrate=False).posterior["cut"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), cuts, atol=0.15)
