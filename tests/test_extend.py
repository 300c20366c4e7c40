"""The objective and the guides of the manual, against quadrature and closed forms."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pm_vae as pv
from tests.test_docs import ROOT, blocks
from tests.test_objectives import NODES, WEIGHTS, Switches
from tests.truth import assert_evidence, assert_mean, assert_same_fit, fit, frozen, gradients, slope

DEFINITIONS, MANUAL = blocks(ROOT / "docs" / "extending.md")[:3], {"__name__": __name__}
exec("\n".join(DEFINITIONS), MANUAL)
Renyi, HeavyTailed, LogisticGuide = (MANUAL[x] for x in ("Renyi", "HeavyTailed", "LogisticGuide"))


def test_each_takes_under_thirty_lines():
    assert max(len(block.splitlines()) for block in DEFINITIONS) < 30


def test_renyi_value_and_gradient():
    def exact(theta):
        z = theta[0] + theta[1] * NODES
        w = stats.norm.logpdf(1, z, 0.8) + stats.norm.logpdf(z) - stats.norm.logpdf(z, *theta)
        return (WEIGHTS @ np.logaddexp.outer(0.4 * w, 0.4 * w) @ WEIGHTS - np.log(2)) / 0.4

    start, objective = [-0.3, 0.9], Renyi(0.6, 2)
    with pm.Model():
        theta = pv.param("theta", start)
        pm.Normal("obs", pm.Normal("z", shape=128), 0.8, observed=np.ones(128))
        q = {"z": pm.Normal.dist(theta[0], theta[1])}
        approx = frozen(400, local_rv=q, objective=objective)
    assert_mean(-approx.hist / 128, exact(start))
    assert_mean(gradients(approx, objective, 400)["theta"], slope(exact, start))


def test_an_own_objective_trains_the_q_of_a_summed_out_variable_and_refuses_a_drawn_one(rng):
    y = rng.normal(2 * rng.integers(2, size=100))
    with pm.Model():
        pm.Normal("obs", 2 * pm.Bernoulli("z", 0.5, shape=100), observed=y)
        probs = fit(800, objective=Renyi()).encode()["z_probs"]
    np.testing.assert_allclose(probs, 1 / (1 + np.exp(2 - 2 * y)), atol=0.03)
    with pytest.raises(ValueError, match="Renyi gives no gradient for the discrete 'z'"):
        fit(1, **Switches(7).options(), objective=Renyi())


@pytest.mark.slow
@pytest.mark.parametrize("guide", [HeavyTailed(), LogisticGuide()], ids=["dist", "family"])
def test_an_own_guide_gives_the_evidence_and_loads_when_passed_again(linear, guide, tmp_path):
    own = {"local_rv": {"z": guide}, "objective": Renyi(0.3, 2)}
    approx = fit(400, model=linear.model(), **own)
    assert_evidence(approx, linear.evidence[:20], linear.x[:20])
    approx.save(path := tmp_path / "fit")
    with pytest.raises(ValueError, match=r"q of 'z' was written in Python"):
        pv.load(path, linear.model())

    without = pv.load(path, linear.model(), own["local_rv"])
    assert "Renyi" in repr(without) and without.kl_forms == {"z": "monte_carlo"}
    with pytest.raises(ValueError, match="objective held Python code"):
        without.refine(1)
    without.save(path)
    loaded = pv.load(path, linear.model(), **own)
    assert_same_fit(loaded.refine(3, False), approx.refine(3, False))


def test_a_family_trains_its_own_weights_and_may_give_one_density_for_the_row(linear):
    class Shifted(pv.extend.Family):
        constraints = ("location", "positive")

        def __init__(self):
            self.shift = pv.param("shift", [3.0, 3.0])

        def draw(self, params, noise):
            return params[0] + self.shift + params[1] * noise("normal"), None

        def log_density(self, base, params):
            return pm.logp(pm.Normal.dist(params[0] + self.shift, params[1]), base).sum(axis=-1)

    class Guide(pv.extend.Guide):
        def build(self, encoder):
            return Shifted(), [encoder.loc, encoder.scale]

    approx = fit(1500, model=linear.model(), local_rv={"z": Guide}, objective=pv.ELBO(stl=True))
    assert approx.elbo()["elbo"].mean() == pytest.approx(linear.evidence.mean(), abs=0.02)
    assert next(x for x in approx.params if x.name == "shift").get_value().max() < 2.9


def test_a_checkpoint_notices_the_options_of_an_own_objective(linear, tmp_path):
    fit(2, model=linear.model(), objective=Renyi(0.3), checkpoint=tmp_path / "a")
    with pytest.raises(ValueError, match="differs in its objective"):
        fit(2, model=linear.model(), objective=Renyi(0.4), checkpoint=tmp_path / "a")


class Empty(pv.extend.Guide):
    pass


class Positive(pv.extend.Guide):
    def build(self, encoder):
        return pm.Gamma.dist(encoder.scale, 1)


@dataclass
class Summed(pv.extend.Objective):
    n_samples: int = 1

    def bound(self, terms):
        return terms.log_weights.sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_rv": {"z": Empty()}}, "Empty does not say what q is"),
        ({"local_rv": {"z": Positive()}}, r"Positive.build must return the q of 'z' over all real"),
        ({"objective": Summed()}, r"Summed.bound must return .* one value for each row"),
        ({"objective": Renyi(n_samples=0)}, "n_samples must be"),
        (
            {"local_rv": {"z": LogisticGuide()}, "objective": pv.IWAE(dreg=True)},
            "dreg=True cannot be used with the q of 'z'",
        ),
        (
            {"local_rv": {"z": pv.guides.Diagonal(network=lambda h: h - h.mean(axis=0))}},
            r"rows of 'local_rv\[z\]' depend on each other",
        ),
    ],
)
def test_a_broken_protocol_is_named(linear, options, message):
    with pytest.raises(ValueError, match=message):
        fit(1, model=linear.model(), **options)
