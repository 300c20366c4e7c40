"""Options of a fit, its runners, and what happens between its steps."""

import _thread
import re
import signal
import threading

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.variational.callbacks import CheckParametersConvergence, Tracker
from pytensor.graph.op import Op

import pm_vae as pv
from tests.truth import Hierarchy, assert_same_fit, fit, gradients, small_vae


@pytest.mark.slow
def test_runners_agree_on_loss_and_gradient(linear):
    with pm.Model() as model:
        z = pm.Normal("z", pm.Normal("centre"), 1, shape=(200, 2))
        pm.Bernoulli("obs", logit_p=pv.nets.MLP([4, 5])(z), observed=linear.x > 0)
    # With plain gradient steps, equal weights mean equal gradients.
    options = {"model": model, "obj_optimizer": pm.sgd(learning_rate=1e-3)}
    numba = fit(5, backend="numba", **options)
    assert_same_fit(numba, fit(5, dtype="float64", **options), 1e-10)
    single = fit(5, **options)
    assert_same_fit(numba, single, 1e-5)
    np.testing.assert_allclose(numba.elbo()["elbo"], single.elbo()["elbo"], rtol=1e-4)


def test_gradient_matches_the_closed_form(linear):
    approx = fit(0, **linear.with_q(0.3, 1.4))
    found = gradients(approx, pv.ELBO(4), 100)
    np.testing.assert_allclose(found["shift"].mean(axis=0), -0.3 / linear.sd**2, rtol=0.03)
    assert found["widen"].mean() == pytest.approx(2 * (1 / 1.4 - 1.4), rel=0.03)


class Twice(Op):
    __props__ = ()

    def make_node(self, x):
        return pytensor.graph.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, storage):
        storage[0][0] = 2 * inputs[0]

    def pullback(self, inputs, outputs, cotangents):
        return [2 * cotangents[0]]

    L_op = pullback


@pytest.mark.slow
def test_an_op_that_jax_lacks_is_named_and_runs_on_numba():
    with pm.Model():
        pm.Normal("obs", Twice()(pv.param("half", [0.0])), observed=[3.0, 5.0])
        with pytest.raises(ValueError, match=r'Twice.*backend="numba"'):
            fit(5, backend="jax")
        approx = fit(600)
    assert "numba" in repr(approx)
    assert approx.point_estimates["half"] == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_same_seed_same_fit_and_a_result_owns_its_weights(linear):
    options = {"model": small_vae(linear.x), "data": linear.x}
    first = fit(30, **options)
    before = first.elbo()
    other = fit(30, **options, random_seed=2)
    assert not np.allclose(first.hist, other.hist)
    assert first.elbo().identical(before)
    with options["model"]:
        method = pv.AmortizedADVI(data=linear.x, random_seed=1)
        assert_same_fit(first, pm.fit(30, method=method, progressbar=False))
    assert len(method.fit(5, progressbar=False).hist) == 35


def test_plain_shared_variable_trains_only_when_listed():
    listed, other = pytensor.shared(0.0, name="listed"), pytensor.shared(1.0, name="other")
    with pm.Model():
        pm.Normal("obs", listed + other, observed=[3.0, 5.0])
        approx = fit(800, more_obj_params=[listed])
    assert approx.point_estimates == {"listed": pytest.approx(3, abs=0.01)}
    assert (listed.get_value(), other.get_value()) == (approx.point_estimates["listed"], 1)


def test_constrained_point_estimates_reach_maximum_likelihood(rng):
    y, kind = rng.normal(1000, 30, 300), rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    with pm.Model():
        pm.Normal("y", pv.param("mu", 0.0), pv.param("sigma", 1.0, "positive"), observed=y)
        pm.Categorical("kind", pv.param("p", np.ones(3) / 3, "simplex"), observed=kind)
        found = fit().point_estimates
    assert found["mu"] == pytest.approx(y.mean(), abs=0.5)
    assert found["sigma"] == pytest.approx(y.std(), rel=0.01)
    np.testing.assert_allclose(found["p"], np.bincount(kind) / 300, atol=0.005)


@pytest.mark.parametrize("optimizer", [pm.adamax, pm.adagrad_window, pm.nesterov_momentum])
def test_pymc_optimizers(optimizer):
    with pm.Model():
        pm.Normal("obs", pv.param("mu", 0.0), observed=[1.0, 2.0])
        approx = fit(600, obj_optimizer=optimizer(learning_rate=0.02))
    assert approx.point_estimates["mu"] == pytest.approx(1.5, abs=0.02)


def test_callbacks_see_every_step_and_can_stop():
    def stop(approx, losses, i):
        assert len(losses) == i
        if i == 7:
            raise StopIteration

    tracker = Tracker(loss=lambda approx, losses, i: losses[-1])
    approx = fit(100, model=Hierarchy().model(), callbacks=[tracker, stop])
    assert len(approx.hist) == 7
    np.testing.assert_array_equal(tracker["loss"], approx.hist)


def test_pymc_convergence_check_stops_the_fit():
    with pm.Model():
        pm.Normal("obs", pv.param("mu", 0.0), observed=[1.0, 2.0])
        approx = fit(50_000, callbacks=[CheckParametersConvergence(tolerance=1e-3)])
    assert len(approx.hist) < 5000
    assert approx.point_estimates["mu"] == pytest.approx(1.5, abs=0.02)


def test_early_stopping_keeps_the_best_state(digits):
    model = pv.models.vae(digits.x_train[:40], 4)
    approx = fit(4000, model=model, validation=digits.x_test, patience=3)
    scores = approx.elbo_trace["validation_elbo"].values
    assert len(approx.hist) < 4000 and scores.argmax() == len(scores) - 4
    assert approx.elbo(digits.x_test)["elbo"].mean() == pytest.approx(scores.max())


def test_a_validation_share_is_held_out(linear):
    approx = fit(epochs=3, model=linear.model(), validation=0.25, batch_size=50)
    assert approx.elbo_trace["validation_step"].values.tolist() == [3, 6, 9]
    np.testing.assert_allclose(approx.hist, -150 * approx.elbo_trace["elbo"], rtol=1e-5)


def test_ctrl_c_returns_the_fit_so_far(linear, request):
    # A shell starts its background jobs deaf to Ctrl-C.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def press_soon(approx, losses, i):
        if i == 3:
            threading.Timer(0.05, _thread.interrupt_main).start()

    approx = fit(10**6, model=linear.model(), callbacks=[press_soon])
    done = len(approx.hist)
    assert 3 <= done < 10**6 and np.isfinite(approx.hist).all()
    assert len(approx.refine(5, progressbar=False).hist) == done + 5


def test_progress_bar_is_shown_unless_turned_off(linear, capsys):
    approx = fit(20, model=linear.model())
    assert capsys.readouterr().out == ""
    approx.refine(20)
    assert "Epoch 20/20" in capsys.readouterr().out
    approx.refine(1)
    assert "Step 41/41" in capsys.readouterr().out


def test_progress_bar_shows_both_elbos_per_row_whatever_the_objective(linear, capsys):
    options = {"objective": pv.ELBO(beta=5), "validation": 0.2, "progressbar": True}
    trace = fit(100, model=linear.model(), **options).elbo_trace
    shown = re.findall(r"ELBO per row (\S+), validation (\S+)", capsys.readouterr().out)[-1]
    expected = [trace["elbo"][-10:].mean(), trace["validation_elbo"][-1]]
    np.testing.assert_allclose(np.array(shown, float), expected, rtol=1e-4)


@pytest.mark.slow
def test_progress_bar_shows_no_validation_score_of_an_older_state(linear, capsys, tmp_path):
    fit(20, model=linear.model(), validation=linear.x[:9]).save(tmp_path / "fit")
    pv.load(tmp_path / "fit", model=linear.model(), data=linear.x).refine(20)
    shown = capsys.readouterr().out
    assert "ELBO per row" in shown and "validation" not in shown


def test_later_calls_compile_nothing(linear, caplog):
    import jax

    approx = fit(20, model=linear.model())
    approx.encode(), approx.elbo()
    with jax.log_compiles():
        for n in (1, 3, 700):
            rows = np.resize(linear.x, (n, 5))
            approx.refine(n, progressbar=False), approx.encode(rows), approx.elbo(rows)
        assert "Compiling" not in caplog.text
        approx.reconstruct()
    assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 5, "epochs": 2}, "n and epochs"),
        ({"n": -1}, "n must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"backend": "torch"}, "backend must be"),
        ({"objective": "elbo"}, "objective must be"),
        ({"objective": pv.IWAE(2), "obj_n_mc": 3}, "obj_n_mc and objective"),
        ({"obj_optimizer": 0.1}, "obj_optimizer must be"),
        ({"validation": 1.5}, "validation must be"),
        ({"patience": 3}, "patience needs"),
        ({"random_seed": "a"}, "random_seed must be"),
        ({"local_rv": ["w"]}, "'w' in local_rv is not a free variable"),
        ({"local_rv": {"z": (np.zeros(3), np.zeros(3))}}, "q of 'z' has shape"),
        ({"more_obj_params": [pt.scalar()]}, "more_obj_params takes"),
        ({"devices": 99}, "devices=99"),
        ({"start": {"z": 0}}, "start has 'z'"),
    ],
)
def test_nonsensical_options_are_named(linear, options, message):
    with pytest.raises(ValueError, match=message):
        fit(model=linear.model(), **options)


def test_clipping_limits_the_norm_of_the_whole_gradient():
    def first_step(**options):
        with pm.Model():
            pm.Normal("obs", pm.math.stack([pv.param("a", 0.0), pv.param("b", 0.0)]), observed=y)
            approx = fit(1, obj_optimizer=pm.sgd(learning_rate=0.1), **options)
        return [approx.point_estimates[name] for name in "ab"]

    y = np.tile([3.0, 4.0], (10, 1))  # the gradient is (30, 40)
    np.testing.assert_allclose(first_step(total_grad_norm_constraint=5), [0.3, 0.4], rtol=1e-5)
    np.testing.assert_allclose(first_step(total_grad_norm_constraint=51), [3, 4], rtol=1e-5)


def test_start_is_on_the_variables_own_scale_and_overrules_initval():
    with pm.Model():
        mu, sigma = pm.Normal("mu", initval=-4.0), pm.HalfNormal("sigma", initval=2.0)
        pm.Normal("obs", mu + pm.Normal("other", initval=7.0), sigma, observed=np.ones(3))
        draws = (
            fit(0, start={mu: 5.0, "sigma": 30.0}).sample(400, calibrate=False).posterior.median()
        )
    found = [float(draws[name]) for name in ("mu", "sigma", "other")]
    np.testing.assert_allclose(found, [5, 30, 7], rtol=0.02)


def test_update_model_puts_back_this_fits_estimates():
    with pm.Model():
        sigma = pv.param("sigma", 1.0, "positive")
        pm.Normal("obs", 0, sigma, observed=pm.Data("y", [-2.0, 2.0]))
        first = fit(600)
        fit(600, data=[-5.0, 5.0])
    assert sigma.eval(mode="FAST_COMPILE") == pytest.approx(5, abs=0.02)
    first.update_model()
    assert sigma.eval(mode="FAST_COMPILE") == pytest.approx(2, abs=0.01)
