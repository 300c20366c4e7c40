"""Terms at values that q did not draw, against PyMC's own logp and its derivatives."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

from pm_vae._api.approximation import fit_of
from pm_vae._graph.interpret import Interpreter
from pm_vae._q.draws import Plan, given
from pm_vae._q.terms import Terms, total
from tests.truth import fit, slope


def at(approx, values, n_draws=1):
    """The terms, a placeholder for each free variable, and an interpreter at `values`."""
    whole = fit_of(approx)
    free = {site: site.value.type() for site in whole.structure.latents}
    draws = given(whole.program, Plan(whole.n_train, n_draws), free)
    known = {p.variable: whole.weights[p.name] for p in whole.program.parameters}
    known |= {draws.inputs[i]: x for i, x in whole.rows(None).dataset.read(slice(None)).items()}
    known |= {var: values[site.name] for site, var in free.items()}
    return Terms(draws), {site.name: var for site, var in free.items()}, Interpreter(known)


def test_the_joint_density_and_its_gradient_at_any_values(rng):
    with pm.Model() as model:
        tau, mu = pm.HalfNormal("tau", 2), pm.StudentT("mu", 4, shape=3)
        z = pm.Gamma("z", 3, tau, shape=6)
        w = pm.Dirichlet("w", np.ones(3) * 2, shape=(6, 3))
        pm.Poisson("obs", z[:, None] * w * pm.math.exp(mu), observed=rng.poisson(2, (6, 3)))
        pm.Potential("pull", -(z**2) / 9)
    values = {"tau": np.array(0.7), "mu": rng.normal(size=3), "z": rng.gamma(2, size=6)}
    values["w"] = rng.dirichlet(np.ones(3), 6)
    terms, free, interpreter = at(fit(0, model=model), values)
    joint = total(x.sum() for x in (*terms.prior.values(), *terms.likelihood.values()))

    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    logp = plain.compile_logp(mode="FAST_COMPILE")
    assert interpreter.value(joint) == pytest.approx(logp(values))
    for name in ("tau", "mu", "z"):
        expected = slope(lambda x, name=name: logp(values | {name: x}), values[name])
        found = interpreter.value(pytensor.grad(joint, free[name]))
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_importance_weights_at_any_values_are_the_evidence_where_q_is_exact(linear, rng):
    terms, _, interpreter = at(fit(0, **linear.with_q()), {"z": rng.normal(size=(600, 2))}, 3)
    np.testing.assert_allclose(interpreter.value(terms.log_weights).T, [linear.evidence] * 3)


def test_log_q_of_a_transformed_variable_at_any_value(rng):
    z = rng.uniform(-1, 3, 5)
    with pm.Model():
        pm.Normal("obs", pm.Uniform("z", -1, 3, shape=5), observed=np.ones(5))
        terms, _, interpreter = at(fit(0, local_rv={"z": (0.2, 0.0)}), {"z": z})
    u = (z + 1) / 4
    log_q = stats.norm.logpdf(np.log(u / (1 - u)), 0.2, np.log(2)) - np.log(4 * u * (1 - u))
    np.testing.assert_allclose(interpreter.value(terms.local_kl["z"]).ravel(), log_q + np.log(4))
