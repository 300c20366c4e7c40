"""Each warning is provoked once, and absent from a sound fit."""

import numpy as np
import pymc as pm
import pytest

import pm_vae as pv
from tests.truth import Hierarchy, LinearGaussian, fit, frozen


@pytest.mark.slow
def test_a_sound_fit_has_no_warning(linear_fit):
    report = linear_fit.diagnose(LinearGaussian(500).x[200:])
    assert report.warnings == {}
    assert set(report.notes) == {"not_converged", "overfitted", "collapsed", "unreliable_evidence"}
    assert str(report).startswith("No warnings.")


@pytest.mark.slow
def test_a_sound_fit_with_global_variables_has_a_caveat_but_no_warning():
    report = fit(model=Hierarchy().model()).diagnose()
    assert report.warnings == {} and "global_variables" in report.notes


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "helps"), [(1500, True), (6000, False)])
def test_an_autoencoder_is_told_to_train_on_only_where_that_helps(digits, steps, helps):
    approx = fit(steps, model=pv.models.vae(digits.x_train, 4), validation=digits.x_test)
    warnings = approx.diagnose().warnings
    assert ("not_converged" in warnings) == helps and "collapsed" not in warnings
    before = approx.elbo(digits.x_test, 100)["elbo"].mean()
    approx.refine(steps, progressbar=False)
    assert (approx.elbo(digits.x_test, 100)["elbo"].mean() > before + 0.1) == helps


@pytest.mark.slow
def test_not_converged(linear):
    approx = fit(200, model=linear.model(), obj_optimizer=pm.adam(learning_rate=1e-4))
    assert "approx.refine" in approx.diagnose().warnings["not_converged"]


@pytest.mark.slow
def test_a_global_variable_far_from_its_optimum_shows_though_the_trace_is_flat():
    model = Hierarchy().model()
    approx = frozen(200, model=model, local_rv={"z": pm.Normal.dist(model["y"], 0.45)})
    assert "'mu'" in approx.diagnose().warnings["not_converged"]


@pytest.mark.slow
def test_collapsed(digits):
    approx = fit(800, model=pv.models.vae(digits.x_train, 2), objective=pv.ELBO(beta=50))
    assert "'z'" in approx.diagnose().warnings["collapsed"]


@pytest.mark.slow
def test_overfitted(digits):
    approx = fit(1000, model=pv.models.vae(digits.x_train[:30], 4))
    assert "Leave out n and epochs" in approx.diagnose(digits.x_test).warnings["overfitted"]
    assert "not checked" in approx.diagnose().notes["overfitted"]


def test_a_q_that_is_too_narrow_leaves_the_evidence_reliable(linear):
    approx = frozen(100, **linear.with_q(0.0, 0.15))
    assert not approx.diagnose().warnings
    assert np.isfinite(approx.hist).all()


def test_the_sandwich_shows_modes_that_no_rung_has_found(rng):
    y = rng.normal(rng.normal(0, 3, (20, 12)) ** 2, 0.1)
    with pm.Model():
        z = pm.Normal("z", 0, 3, shape=y.shape)
        pm.Normal("y", z**2, 0.1, observed=y)
        approx = frozen(50, local_rv={"z": pm.Normal.dist(np.full(y.shape, 2.0), 0.3)})
    assert "bounds" in approx.diagnose().warnings["unreliable_evidence"]
