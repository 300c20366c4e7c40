"""Ctrl-C at each stage of `pv.sample`, sent as a real signal."""

import gc
import itertools
import signal
import threading

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from benchmarks import gallery
from pm_vae._api import training
from pm_vae._marginal import nuts, progress, reweighting
from pm_vae._results import integrals, pointwise
from pm_vae._runners import jax_special
from pm_vae._runners.choose import make_runner
from pm_vae._runners.interrupts import listening
from pm_vae._whole.chain import Chain
from tests.truth import Hierarchy

TRUTH = Hierarchy()


@pytest.fixture(autouse=True)
def usual_handler():
    # A shell starts its background jobs deaf to Ctrl-C.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler


def press(*args, **kwargs):
    signal.raise_signal(signal.SIGINT)


def sample(**options):
    return pv.sample(model=TRUTH.model(), random_seed=1, progressbar=False, **options)


def interrupted(**options):
    with pytest.raises(KeyboardInterrupt) as caught:
        sample(**options)
    assert "sys.last_value.approx" in caught.value.__notes__[-1]
    return caught.value.approx


def assert_posterior(idata):
    assert idata.posterior["mu"].mean() == pytest.approx(TRUTH.mean, abs=0.15 * TRUTH.sd)
    assert idata.posterior["mu"].std() == pytest.approx(TRUTH.sd, rel=0.12)


def test_while_the_model_is_read(monkeypatch):
    monkeypatch.setattr(training, "read_problem", press)
    with pytest.raises(KeyboardInterrupt) as caught:
        sample()
    assert not hasattr(caught.value, "approx")


@pytest.mark.parametrize("step", [5, 20])
def test_in_training_and_at_its_last_step(step):
    approx = interrupted(n=20, callbacks=[lambda approx, losses, i: i == step and press()])
    assert len(approx.hist) == step and approx.calibration is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_that_python_drops_in_a_hook_of_the_garbage_collector():
    def collect(approx, losses, i):
        if i == 5:
            gc.callbacks.append(press)
            gc.collect(0)
            gc.callbacks.remove(press)

    assert len(interrupted(n=20, callbacks=[collect]).hist) == 5


def test_in_the_search_for_the_mode(monkeypatch):
    monkeypatch.setattr(progress.Progress, "tick", press)
    approx = interrupted(n=20)
    assert len(approx.hist) == 20 and approx.calibration is None


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["reweighting", "nuts"])
def test_after_the_mode_is_found(stage, monkeypatch):
    calls, sampled = itertools.count(), nuts.sampled

    def pressing(target, *args):
        def density(x):
            if next(calls) == 50:
                # nutpie calls this from a thread of its own.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return target(x)

        return sampled(density, *args)

    monkeypatch.setattr(
        reweighting, "reweighted", press if stage == "reweighting" else lambda *_: None
    )
    monkeypatch.setattr(nuts, "sampled", pressing)
    with pytest.warns(UserWarning, match="interrupted.*no weights have checked"):
        # With `data`, no higher rung takes the model as it is written.
        approx = interrupted(data=TRUTH.y)
    assert next(calls) < 2000
    assert_posterior(approx.sample(1000, var_names=["mu"]))


@pytest.mark.slow
def test_in_the_moves_of_the_sparse_rung(monkeypatch):
    steps, step = itertools.count(), Chain.step

    def pressing(self):
        if next(steps) == 50:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return step(self)

    monkeypatch.setattr(Chain, "step", pressing)
    with pytest.raises(KeyboardInterrupt):
        pv.sample(model=gallery.build("league"), random_seed=1, progressbar=False)
    assert next(steps) < 120


def test_in_the_local_draws(monkeypatch):
    monkeypatch.setattr(integrals, "local_draws", press)
    approx = interrupted()
    assert approx.calibration.warnings == []
    assert_posterior(approx.sample(1000, var_names=["mu"]))


@pytest.mark.slow
def test_in_the_log_likelihood(monkeypatch):
    monkeypatch.setattr(pointwise, "log_likelihood", press)
    with pytest.warns(UserWarning, match="interrupted while it computed the log-likelihood"):
        idata = sample(log_likelihood=True)
    assert_posterior(idata)
    assert "z" in idata.posterior and not hasattr(idata, "log_likelihood")


def test_in_a_call_from_jax_to_scipy(monkeypatch):
    evaluate, x = jax_special._evaluate, pt.dvector()

    def pressed(*args):
        press()
        return evaluate(*args)

    function = make_runner("jax", "float64", None).function([x], [pt.gammainc(2.0, x)])
    monkeypatch.setattr(jax_special, "_evaluate", pressed)
    with pytest.raises(KeyboardInterrupt), listening():
        np.asarray(function([np.ones(3)])[0])


def test_the_handler_of_a_program_stays_in_charge():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with pm.Model():
        pm.Normal("y", pv.param("m", 0.0), observed=np.zeros(3))
        approx = pv.fit(3, callbacks=[press], progressbar=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert len(approx.hist) == len(heard) == 3
