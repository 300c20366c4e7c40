"""What users of pm.fit call on an approximation."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.variational.callbacks import Tracker

import pm_vae as pv
from tests.truth import fit

X = np.c_[np.ones(30), np.linspace(0, 2, 30), np.linspace(0, 2, 30) ** 2]
Y = X @ [1, -1, 0.5] + np.random.default_rng(0).normal(size=30)
COV = np.linalg.inv(np.eye(3) + X.T @ X)
MEAN = COV @ X.T @ Y


def regression():
    with pm.Model() as model:
        x = pm.Data("x", X[:, 1:])
        mu = pm.Deterministic("mu", pm.Normal("a") + x @ pm.Normal("b", shape=2))
        pm.Normal("obs", mu, observed=Y)
    return model


def value(tensor):
    return tensor.eval(mode="FAST_COMPILE")


@pytest.fixture(scope="module")
def full():
    return fit(4000, model=regression(), global_guide="fullrank", objective=pv.ELBO(stl=True))


def test_mean_std_and_cov_are_the_posteriors(full):
    np.testing.assert_allclose(value(full.mean), MEAN, atol=0.01)
    np.testing.assert_allclose(value(full.std), np.sqrt(np.diag(COV)), atol=0.01)
    np.testing.assert_allclose(value(full.cov), COV, atol=0.01)


def test_sample_node_draws_an_expression_on_other_covariates(full):
    model, new, size = full.model, pt.matrix(), pt.iscalar()
    node = full.sample_node(model["mu"], size, more_replacements={model["x"]: new})
    predict = pm.compile([new, size], node, random_seed=1, mode="FAST_COMPILE")
    draws, row = predict([[3.0, 1.0]], 4000), np.array([1, 3, 1])
    assert draws.shape == (4000, 1) and (predict([[3.0, 1.0]], 4000) != draws).all()
    assert draws.mean() == pytest.approx(row @ MEAN, abs=0.1)
    assert draws.var() == pytest.approx(row @ COV @ row, rel=0.1)
    a, b = full.sample_node([model["a"], model["b"]], deterministic=True)
    np.testing.assert_allclose(np.r_[value(a), value(b)], value(full.mean))


def test_sample_node_of_a_local_variable(linear):
    approx = fit(0, **linear.with_q())
    draws = pm.draw(approx.sample_node(approx.model["z"], 2000), random_seed=1, mode="FAST_COMPILE")
    np.testing.assert_allclose(draws.mean(axis=0), linear.mean(linear.x), atol=0.06)
    np.testing.assert_allclose(draws.std(axis=0).mean(axis=0), linear.sd, rtol=0.01)
    with pytest.raises(ValueError, match="'z' is local"):
        approx.sample_node(approx.model["z"], more_replacements={approx.model["x"]: linear.x[:3]})


def test_a_tracker_follows_the_first_fit_and_the_second():
    method = pv.AmortizedADVI(model=regression(), random_seed=1, global_guide="meanfield")
    mean = method.approx.mean
    tracker = Tracker(mean=mean.get_value, std=lambda: method.approx.std.get_value())
    first = method.fit(600, callbacks=[tracker], progressbar=False)
    assert np.abs(tracker["mean"][0]).max() < 0.01 < np.abs(tracker["mean"][50]).max()
    np.testing.assert_allclose(tracker["std"][-1], (1 + (X**2).sum(axis=0)) ** -0.5, rtol=0.2)
    np.testing.assert_array_equal(np.diag(value(first.cov)), tracker["std"][-1] ** 2)
    second = method.fit(50, callbacks=[tracker], progressbar=False)
    np.testing.assert_array_equal(tracker["mean"][599], value(first.mean))
    np.testing.assert_array_equal(tracker["mean"][649], value(second.mean))
    assert (tracker["mean"][599] != tracker["mean"][649]).all()


def test_sample_node_of_the_logp_and_of_other_random_parts(full):
    logp = pm.draw(full.sample_node(full.model.logp(), 2000), random_seed=1, mode="FAST_COMPILE")
    peak = full.model.compile_logp(mode="FAST_COMPILE")({"a": MEAN[0], "b": MEAN[1:]})
    assert logp.mean() == pytest.approx(peak - 1.5, abs=0.15)
    assert value(full.sample_node(pt.ones(2), 3)).shape == (3, 2)
    with pytest.raises(ValueError, match="Leave out size"):
        full.sample_node(full.model["a"] + pm.Normal.dist(), 10)
