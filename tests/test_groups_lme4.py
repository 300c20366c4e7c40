"""Maximum likelihood for real mixed models, against lme4 1.1-31."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from tests.truth import fit


def _design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns]).astype(float)


def _scalar_effects(labels, x):
    codes, groups = pd.factorize(labels)
    u = pm.Normal("u", 0, pv.param("sd", 1.0, "positive"), shape=len(groups))
    return x @ pv.param("beta", np.zeros(x.shape[1])) + u[pm.Data("idx", codes)]


def _intercepts_and_slopes(labels, x, y):
    codes, groups = pd.factorize(labels)
    sd, rho = pv.param("sd", np.ones(2), "positive"), pt.tanh(pv.param("rho", 0.0))
    chol = sd[:, None] * pt.stack([[1, 0], [rho, pt.sqrt(1 - rho**2)]])
    u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(len(groups), 2))[pm.Data("idx", codes)]
    mean = x @ pv.param("beta", np.zeros(x.shape[1])) + u[:, 0] + u[:, 1] * x[:, 1]
    pm.Normal("y", mean, pv.param("sigma", 1.0, "positive"), observed=y.to_numpy())


def toenail(d):
    treated = d.treatment == "terbinafine"
    eta = _scalar_effects(d.patientID, _design(treated, d.time, treated * d.time))
    pm.Bernoulli("y", logit_p=eta, observed=(d.outcome != "none or mild").to_numpy())


def epil(d):
    treated = d.trt == "progabide"
    eta = _scalar_effects(d.subject, _design(d.lbase, treated, d.lage, d.V4, d.lbase * treated))
    pm.Poisson("y", pm.math.exp(eta), observed=d.y.to_numpy())


def sleepstudy(d):
    _intercepts_and_slopes(d.Subject, _design(d.Days), d.Reaction)


def chem97(d):
    _intercepts_and_slopes(d.school, _design(d.gcsecnt, d.gender == "F"), d.score)


# Coefficients, their standard errors, the effects' sds and correlation, and the log-likelihood.
LME4 = {
    toenail: ([-1.618, -0.161, -0.391, -0.137], [0.434, 0.584, 0.044, 0.068], 4.007, 0, -625.397),
    epil: (
        [1.833, 0.883, -0.334, 0.481, -0.160, 0.339],
        [0.106, 0.131, 0.148, 0.347, 0.055, 0.203],
        0.502,
        0,
        None,
    ),
    sleepstudy: ([251.405, 10.467], [6.632, 1.502], [23.78, 5.717], 0.081, -875.970),
    chem97: (
        [5.9705, 2.6352, -0.745],
        [0.0307, 0.0201, 0.0301],
        [1.046, 0.4125],
        -0.495,
        -70439.49,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("declare", LME4)
def test_point_estimates_are_those_of_lme4(declare, real_data):
    beta, errors, sd, rho, log_likelihood = LME4[declare]
    with pm.Model():
        declare(pd.read_csv(real_data / "mixed" / f"{declare.__name__}.csv"))
        approx = fit(group="idx", objective=pv.IWAE(20))
    found = approx.point_estimates
    np.testing.assert_array_less(np.abs(found["beta"] - beta) / errors, 0.3)
    np.testing.assert_allclose(found["sd"], sd, rtol=0.03)
    assert np.tanh(found.get("rho", 0)) == pytest.approx(rho, abs=0.03)
    if log_likelihood is not None:
        total = approx.log_evidence(n_samples=4000)["log_evidence"].values.sum()
        assert total == pytest.approx(log_likelihood, abs=0.7)
