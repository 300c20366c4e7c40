"""Adam in each layer's eigenbasis, and when it is the default."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

import pm_vae as pv
from pm_vae._graph.interpret import Interpreter
from pm_vae._saving import contents
from pm_vae._variational import eigenbasis
from tests import worker
from tests.saved import fits
from tests.truth import LinearGaussian, assert_same_fit, fit

X = LinearGaussian(10_000).x
SMALL = {"z": pv.guides.Diagonal(hidden=[6])}


def deep(hidden=(6, 6), x=X):
    return pv.models.vae(x, 2, hidden=hidden, likelihood="normal")


def optimizer_of(approx, tmp_path):
    approx.save(tmp_path / "fit")
    return contents.read(tmp_path / "fit").settings.own_optimizer


def regression(x, y):
    weight = pytensor.shared(np.zeros((x.shape[1], y.shape[1])), name="w")
    with pm.Model() as model:
        pm.Normal("y", pm.Data("x", x) @ weight, observed=y)
    return {"model": model, "more_obj_params": [weight], "batch_size": 20}


@settings(max_examples=20)
@given(*[st.sampled_from([1, 2, 5, 400])] * 2, st.sampled_from([1, 3, 500]))
def test_rotating_the_factors_equals_rotating_their_product(n_in, n_out, n_rows):
    rng, layer = np.random.default_rng(0), eigenbasis.Layer.of_weight((n_in, n_out))
    bases = [np.eye(n_in), np.eye(n_out)]
    for side in layer.sides:
        bases[side.axis] = ortho_group.rvs(len(bases[side.axis]), random_state=rng)
        side.basis.set_value(bases[side.axis])
    x, slopes = rng.normal(size=(n_rows, n_in)), rng.normal(size=(n_rows, n_out))
    rotated = layer.into(pt.constant(x).T @ slopes * 3.0, n_rows)
    found = Interpreter({})([rotated, layer.back(rotated)])
    np.testing.assert_allclose(found[0], bases[0].T @ (3 * x.T @ slopes) @ bases[1], atol=1e-9)
    np.testing.assert_allclose(found[1], 3 * x.T @ slopes, atol=1e-9)


def test_it_solves_a_correlated_regression_that_adam_cannot(rng):
    mixing = np.geomspace(10, 0.1, 12)[:, None] * ortho_group.rvs(12, random_state=rng)
    x = rng.normal(size=(200, 12)) @ mixing
    y = x @ rng.normal(0, 0.3, (12, 3)) + rng.normal(0, 0.5, (200, 3))
    errors = [
        fit(3000, **regression(x, y), obj_optimizer=optimizer).point_estimates["w"]
        - np.linalg.lstsq(x, y)[0]
        for optimizer in (pv.SOAP(), pv.Adam(9e-3))
    ]
    assert np.abs(errors[0]).max() < 0.005 < 0.05 < np.abs(errors[1]).max()


def test_a_direction_that_the_data_never_takes_does_not_drift(rng):
    x = rng.normal(size=(200, 4))
    x = np.c_[x, x[:, 0] - x[:, 1]]
    y = x[:, :3] / 4 + rng.normal(size=(200, 3))
    options = regression(x, y) | {"obj_optimizer": pv.SOAP(lambda step: 3e-3)}
    approx, unseen = fit(1000, **options), np.array([1, -1, 0, 0, -1])
    before = unseen @ approx.point_estimates["w"]
    after = unseen @ approx.refine(10_000, progressbar=False).point_estimates["w"]
    np.testing.assert_allclose(after, before, atol=0.02)


@pytest.mark.parametrize(
    ("hidden", "n_rows", "expected"),
    [([], 10_000, pv.Adam()), ([6], 9_999, pv.Adam()), ([6], 10_000, pv.SOAP())],
)
def test_it_is_the_default_for_a_deep_network_on_many_rows(hidden, n_rows, expected, tmp_path):
    assert optimizer_of(fit(0, model=deep(hidden, X[:n_rows])), tmp_path) == expected


def stop_at(step):
    def callback(approx, losses, i):
        if i == step:
            raise KeyboardInterrupt

    return [callback]


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit_at_a_turn_and_between_two(tmp_path):
    options = {"model": deep(), "local_rv": SMALL, "checkpoint": tmp_path / "fit"}
    for step in (20, 33):
        assert len(fit(60, callbacks=stop_at(step), **options).hist) == step
    assert_same_fit(fit(60, **options), fit(60, model=deep(), local_rv=SMALL))


def test_a_pause_at_any_step_leaves_the_next_decomposition_where_it_was():
    turns = [eigenbasis.next_decomposition(step) for step in range(3000)]
    for step, (before, after) in enumerate(itertools.pairwise(turns), 1):
        assert after == before or before == step < after


@pytest.mark.slow
def test_a_callback_does_not_change_the_fit():
    both = [fit(130, model=deep(), local_rv=SMALL, callbacks=x) for x in ([], stop_at(-1))]
    assert_same_fit(*both)


@pytest.mark.slow
def test_a_loaded_fit_can_change_its_optimizer(tmp_path):
    fit(15, model=deep(), obj_optimizer=pv.Adam()).save(tmp_path / "adam")
    approx = pv.load(tmp_path / "adam", data=X, obj_optimizer=pv.SOAP())
    assert optimizer_of(approx.refine(15, progressbar=False), tmp_path) == pv.SOAP()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_both_runners_give_the_same_fit():
    options = {"local_rv": SMALL, "dtype": "float64"}
    assert_same_fit(*(fit(45, model=deep(), backend=x, **options) for x in ("jax", "numba")), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("builder", fits.BUILDERS)
def test_it_trains_each_builder_also_with_clipping(builder):
    build, _, options = fits.BUILDERS[builder]
    options = options | {"obj_optimizer": pv.SOAP(), "total_grad_norm_constraint": 20}
    losses = fit(300, model=build(), batch_size=3, **options).hist
    assert np.isfinite(losses).all() and losses[-100:].mean() < losses[:40].mean()


@pytest.mark.slow
def test_it_trains_the_encoder_of_groups_that_need_steps_of_their_own():
    options = {"group": "idx", "batch_size": 9, "local_rv": {"z": pv.guides.Diagonal(hidden=[16])}}
    approx = fit(0, model=worker.grouped(), obj_optimizer=pv.SOAP(), **options)
    before = approx.elbo()["elbo"].mean()
    assert np.isfinite(approx.refine(200, progressbar=False).hist).all()
    assert approx.elbo()["elbo"].mean() > before


def test_frozen_weights_stay():
    first = fit(0, model=deep(), local_rv=SMALL).point_estimates
    last = fit(25, model=deep(), local_rv=SMALL, freeze="decoder.1").point_estimates
    moved = {name for name in first if np.abs(first[name] - last[name]).max() > 1e-6}
    assert first.keys() - moved == {"decoder.1.weight", "decoder.1.bias"}


def test_the_class_is_not_taken_for_an_optimizer():
    with pytest.raises(ValueError, match="obj_optimizer must be like"):
        fit(1, model=deep(), obj_optimizer=pv.SOAP)
