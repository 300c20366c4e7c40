"""A fit never ends outside PyMC's conditions on parameters without saying so."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from tests.truth import fit

FLAG = np.arange(200) % 4 == 0


def test_a_forgotten_softmax_is_refused_before_any_step():
    with pm.Model(), pytest.raises(ValueError, match=r"^'obs' breaks.*sum.* at step 0"):
        z = pm.Normal("z", shape=(200, 2))
        pm.Categorical("obs", p=pt.sigmoid(pv.nets.Dense(3)(z)), observed=np.arange(200) % 3)
        fit()


@pytest.mark.parametrize(("n", "last"), [(100, 100), (100_000, 600)], ids=["end", "during"])
def test_walking_out_of_the_range_is_stopped(n, last):
    with pm.Model(), pytest.raises(ValueError, match=r"^'obs' breaks.*mu >= 0") as caught:
        pm.Poisson("obs", 0.5 + pv.param("b", 0.0) * FLAG, observed=2 * ~FLAG)
        fit(n)
    assert 0 < len(caught.value.approx.hist) <= last


def test_a_q_that_reaches_outside_gets_a_warning():
    with pm.Model(), pytest.warns(UserWarning, match=r"^'obs' breaks.*at some draws from q"):
        z = pm.Normal("z", 1, 1, shape=200)
        pm.Poisson("obs", z, observed=np.zeros(200))
        fit(1, local_rv={z: pm.Normal.dist(pv.param("m", 1.0), 1)})


def test_steps_that_are_not_finite_name_the_condition_too():
    with pm.Model(), pytest.raises(pv.NonFiniteError, match=r"'obs' breaks.*sigma > 0"):
        pm.Normal("obs", 0, pv.param("sigma", -1.0), observed=np.ones(200))
        fit(50)


def test_new_rows_that_leave_the_range():
    with pm.Model():
        rate = pv.param("a", 5.0) - 2 * pm.Data("x", np.linspace(0, 1, 9))
        pm.Poisson("obs", rate, observed=pm.Data("y", np.arange(9)))
        approx = fit(0)
    for call in (approx.log_evidence, approx.reconstruct, lambda data: approx.sample(2, data)):
        with pytest.raises(ValueError, match=r"^'obs' breaks.*mu >= 0 on these rows"):
            call({"x": [1.0, 6.0], "y": [0, 0]})
