"""Rows whose posterior has several modes, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pm_vae as pv
from pm_vae._integrate.concavity import is_log_concave
from pm_vae._problem import read

QUIET = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.slow
def test_each_sign_of_a_square_root_gets_its_weight(rng):
    y, z = rng.normal(2, 0.3, 60) ** 2, np.linspace(-4, 4, 3201)
    with pm.Model():
        pm.Normal("y", pm.Normal("z", 0.6, pm.HalfNormal("tau", 3), shape=60) ** 2, 0.1, observed=y)
        idata = pv.sample(**QUIET)
    tau = np.linspace(1, 4, 121)
    prior, each = stats.norm.pdf(z, 0.6, tau[:, None]), stats.norm.pdf(y[:, None], z**2, 0.1)
    rows = prior @ each.T * 0.0025
    joint = np.log(rows).sum(axis=1) + stats.halfnorm.logpdf(tau, 0, 3)
    weights = special.softmax(joint)
    positive = weights @ (prior @ (each * (z > 0)).T * 0.0025 / rows)
    np.testing.assert_allclose(
        (idata.posterior["z"] > 0).mean(("chain", "draw")), positive, atol=0.05
    )
    assert idata.posterior["tau"].mean() == pytest.approx(weights @ tau, abs=0.02)
    found = float(idata["calibration"]["log_marginal_likelihood"])
    assert found == pytest.approx(special.logsumexp(joint) + np.log(0.025), abs=0.1)


@pytest.mark.slow
def test_a_group_with_outliers_is_found_from_its_own_readings(rng):
    """Each mode is a narrow Gaussian, and no slope leads from one to another."""
    lab, u = np.repeat(np.arange(200), 5), np.linspace(-60, 60, 12_001)
    y = rng.normal(rng.normal(0, 15, 200)[lab], 0.5)
    y[-10:] = [0, 0.2, 23, 23.3, 22.8, -31, -30.6, 2, 2.4, 50]

    def contaminated(y, mean):
        return np.log(0.9 * stats.norm.pdf(y, mean, 0.5) + 0.1 * stats.norm.pdf(y, 0, 40))

    with pm.Model():
        mean = pm.Normal("u", pm.Normal("centre", 0, 0.01), 15, shape=200)[lab]
        parts = [pm.Normal.dist(mean, 0.5), pm.Normal.dist(0, 40)]
        pm.Mixture("y", [0.9, 0.1], parts, observed=y)
        draws = pv.sample(**QUIET).posterior["u"].values.reshape(-1, 200)
    for group in (198, 199):
        exact = special.softmax(contaminated(y[lab == group, None], u).sum(axis=0) - u**2 / 450)
        for edge in (-15, 10):
            assert np.mean(draws[:, group] < edge) == pytest.approx(exact[u < edge].sum(), abs=0.04)


@pytest.mark.parametrize(
    ("observe", "is_concave"),
    [
        (lambda z, y: pm.Bernoulli("y", logit_p=pm.HalfNormal("s") * z + 1, observed=y), True),
        (lambda z, y: pm.Poisson("y", 3 * pm.math.exp(z), observed=y), True),
        (lambda z, y: pm.Normal("y", z / pm.HalfNormal("s"), observed=y), True),
        (lambda z, y: pm.Normal("y", z**2, observed=y), False),
        (lambda z, y: pm.Normal("y", pm.math.switch(z > 0, z, -z), observed=y), False),
        (lambda z, y: pm.Normal("y", 0, pm.math.exp(z), observed=y), False),
        (lambda z, y: pm.StudentT("y", nu=3, mu=z, observed=y), False),
        (lambda z, y: pm.Potential("y", pm.math.cos(z - pm.Data("seen", y))), False),
    ],
)
def test_only_a_generalized_linear_model_is_spared_the_search(observe, is_concave):
    with pm.Model() as model:
        observe(pm.Normal("z", shape=9), np.arange(9) % 2)
    structure = read.read_structure(read.Source(model))
    assert structure.locals and is_log_concave(structure) == is_concave
