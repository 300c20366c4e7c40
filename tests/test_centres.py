"""What decode, reconstruct, impute and generate give for each kind of likelihood."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats
from scipy.special import expit, softmax

import pm_vae as pv
from tests.truth import fit

Z = np.array([0.3, 1.0])
POSITIVE = np.linspace(2.1, 2.9, 8)

# The arguments at z, the centre that SciPy gives, and the tolerance: 0.1 where it comes from draws.
CENTRES = {
    "ExGaussian": (lambda z: {"mu": z, "sigma": 1, "nu": 3}, Z + 3, 1e-6),
    "Wald": (lambda z: {"mu": pt.exp(z), "lam": 2, "alpha": 1.5}, np.exp(Z) + 1.5, 1e-6),
    "Rice": (lambda z: {"b": pt.exp(z), "sigma": 2}, stats.rice(np.exp(Z), 0, 2).mean(), 1e-6),
    "SkewStudentT": (
        lambda z: {"a": 4, "b": 2, "mu": z, "sigma": 3},
        stats.jf_skew_t(4, 2, Z, 3).mean(),
        1e-6,
    ),
    "Cauchy": (lambda z: {"alpha": z, "beta": 2}, Z, 1e-6),
    "HalfCauchy": (lambda z: {"beta": pt.exp(z)}, stats.halfcauchy(0, np.exp(Z)).median(), 1e-6),
    "InverseGamma": (
        lambda z: {"alpha": 0.9, "beta": pt.exp(z) / 5},
        stats.invgamma(0.9, 0, np.exp(Z) / 5).median(),
        0.1,
    ),
    "TruncatedNormal": (
        lambda z: {"mu": z, "lower": 1},
        stats.truncnorm(1 - Z, np.inf, Z).mean(),
        0.1,
    ),
    "Censored": (
        lambda z: {"dist": pm.Normal.dist(z), "lower": 1, "upper": None},
        1 + (Z - 1) * stats.norm.cdf(Z - 1) + stats.norm.pdf(Z - 1),
        0.1,
    ),
    "HurdleGamma": (lambda z: {"psi": 0.6, "mu": pt.exp(z), "sigma": 1}, 0.6 * np.exp(Z), 1e-6),
    "Mixture": (
        lambda z: {
            "w": [0.5, 0.5],
            "comp_dists": [pm.ExGaussian.dist(z, 0.2, nu=1), pm.Normal.dist(1)],
        },
        Z / 2 + 1,
        1e-6,
    ),
}


@pytest.mark.parametrize("name", CENTRES)
def test_a_mean_or_else_the_median(name):
    arguments, expected, tolerance = CENTRES[name]
    with pm.Model():
        z, x = pm.Normal("z", shape=8), pm.Data("x", POSITIVE)
        getattr(pm, name)("obs", **arguments(z), observed=x)
        at = pm.Data("at", np.resize(Z, 8))
        approx = fit(0, local_rv={z: pm.Normal.dist(at, 1e-9)})
    np.testing.assert_allclose(approx.decode({"z": Z})["obs"], expected, atol=tolerance)
    found = approx.reconstruct({"x": POSITIVE[:2], "at": Z}, 10)["obs"]
    np.testing.assert_allclose(found, expected, atol=tolerance + 1e-4)


def test_imputing_by_draws_weights_each_draw_of_the_latent():
    def joint(z):
        return stats.norm.pdf(z) * stats.truncnorm.pdf(2.5, -z, np.inf, z)

    mean = integrate.quad(lambda z: joint(z) * stats.truncnorm.mean(-z, np.inf, z), -6, 8)[0]
    with pm.Model():
        z, x = pm.Normal("z", shape=(2, 1)), pm.Data("x", np.ones((2, 2)))
        pm.TruncatedNormal("obs", z, lower=0, observed=x)
        approx = fit(0, data=[[2.5, np.nan], [1, 1]], local_rv={z: pm.Normal.dist(0.5, 1.2)})
    found = approx.impute(n_samples=3000)["obs"].values
    np.testing.assert_allclose(
        found, [[2.5, mean / integrate.quad(joint, -6, 8)[0]], [1, 1]], atol=0.08
    )


def ordinal(z):
    return np.diff(expit(np.array([-np.inf, -1, 1, np.inf]) - np.asarray(z)[..., None]))


SLOPES = np.array([-2.0, 0, 2])
CLASSES = {
    "ordinal": (
        lambda z, x: pm.OrderedLogistic("obs", z * [1, 1], [-1.0, 1.0], observed=x),
        ordinal,
    ),
    "categorical": (
        lambda z, x: pm.Categorical("obs", logit_p=z[..., None] * SLOPES, observed=x),
        lambda z: softmax(np.asarray(z)[..., None] * SLOPES, axis=-1),
    ),
}


@pytest.mark.parametrize("kind", CLASSES)
def test_classes_and_their_probabilities(kind, rng):
    (declare, probabilities), levels = CLASSES[kind], ["low", "mid", "high"]
    frame = pd.DataFrame(rng.choice(levels, (30, 2)), columns=["a", "b"])
    frame.iloc[0] = ["high", None]
    with pm.Model():
        x = pv.Data("x", frame, ("row", "item"), categories=levels)
        z = pm.Normal("z", shape=(x.shape[0], 1))
        declare(z, x)
        approx = fit(0, local_rv={z: pm.Normal.dist(0.5, 1.2)})

    decoded = approx.decode({"z": [[-3.0], [2.0]]})
    assert decoded["obs"].values.tolist() == [[0, 0], [2, 2]]
    np.testing.assert_allclose(decoded["obs_probs"][:, 0], probabilities([-3.0, 2.0]))
    assert decoded["obs_category"].values.tolist() == levels

    grid = np.linspace(-8, 8, 801)
    table, q = probabilities(grid), stats.norm.pdf(grid, 0.5, 1.2)
    found = approx.reconstruct(n_samples=4000)["obs_probs"][1, 0]
    np.testing.assert_allclose(found, q @ table / q.sum(), atol=0.02)
    posterior, filled = stats.norm.pdf(grid) * table[:, 2], approx.impute(n_samples=4000)
    expected = [[0, 0, 1], posterior @ table / posterior.sum()]
    np.testing.assert_allclose(filled["obs_probs"][0], expected, atol=0.02)
    assert filled["obs"][0].values.tolist() == [2, np.argmax(expected[1])]
    np.testing.assert_array_equal(np.array(levels)[filled["obs"][1:]], frame[1:])

    new = approx.generate(3000, mean=True)
    prior = stats.norm.pdf(grid)
    np.testing.assert_allclose(
        new["obs_probs"].mean("row")[0], prior @ table / prior.sum(), atol=0.03
    )
    shown = pv.plots.reconstructions(approx, n=3, shape=(1, 2)).images[0].get_array()
    assert set(np.unique(shown.compressed())) <= {0, 0.5, 1}


def test_a_distribution_that_cannot_be_drawn_is_named():
    with pm.Model():
        z = pm.Normal("z", shape=8)
        pm.CustomDist("obs", z, logp=lambda x, mu: -((x - mu) ** 2), observed=POSITIVE)
        with pytest.raises(ValueError, match=r"^'obs' cannot be drawn.*random="):
            fit(0).decode({"z": Z})


def test_a_decoder_gets_the_cells_and_variables_generated_before(rng):
    with pm.Model():
        x, y = pm.Data("x", rng.normal(size=(20, 4))), pm.Data("y", rng.normal(size=20))
        pm.Normal("next", 2 * x[:, -1], 0.5, observed=y)  # declared before what it reads
        before = pt.concatenate([pm.Normal("z", shape=(20, 1)), x[:, :-1]], axis=1)
        pm.Normal("series", 0.8 * before, 0.6, observed=x)
        new = fit(0).generate(5000)
    lags = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    np.testing.assert_allclose(np.cov(new["series"].T), 0.8**lags, atol=0.06)
    assert np.std(new["next"] - 2 * new["series"][:, -1]) == pytest.approx(0.5, abs=0.02)


def test_a_decoder_that_reads_later_cells_gets_a_warning(rng):
    with pm.Model():
        x = pm.Data("x", rng.normal(size=(20, 3)))
        pm.Normal("obs", x[:, ::-1] / 2 + pm.Normal("z", shape=(20, 1)), observed=x)
        with pytest.warns(UserWarning, match="'obs' reads 'x'.*conditional"):
            fit(0).generate(5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_counts_are_generated_given_a_total_and_an_empty_cell_has_none(rng):
    counts = rng.poisson(3, (30, 12)) * (np.arange(30) > 0)[:, None]
    approx = fit(0, model=pv.models.count_vae(counts, 2, hidden=[4]))
    np.testing.assert_allclose(approx.reconstruct()["obs"].sum("gene"), counts.sum(1), atol=1e-3)
    assert approx.generate(4, counts[1:2], mean=True)["obs"].sum() == pytest.approx(
        4 * counts[1].sum()
    )
    words = fit(0, model=pv.models.topic_model(counts[1:], 2)).generate(4, counts[1:2])["obs"]
    assert (words.sum("word") == counts[1].sum()).all()


def test_a_hurdle_over_a_tiny_rate_has_its_mean_at_once():
    with pm.Model():
        mu = pt.exp(pm.Normal("z", shape=3))
        pm.HurdleNegativeBinomial("obs", 0.6, mu=mu, alpha=2, observed=[0, 1, 1])
        found = fit(0).decode({"z": [-9.0, 1.0]})["obs"]
    mean = np.exp([-9.0, 1.0])
    np.testing.assert_allclose(found, 0.6 * mean / stats.nbinom.sf(0, 2, 2 / (2 + mean)), rtol=1e-6)


def test_draws_too_wild_for_a_mean_give_the_median():
    with pm.Model():
        tail = pm.Pareto.dist(0.7, pt.exp(pm.Normal("z", shape=8) - 5))
        pm.Truncated("obs", tail, lower=2, observed=POSITIVE)
        with pytest.warns(UserWarning, match="'obs' has tails too heavy"):
            found = fit(0).decode({"z": np.zeros(8)})["obs"]
    np.testing.assert_allclose(found, stats.pareto(0.7, scale=2).median(), rtol=0.15)


def test_classes_behind_a_custom_distribution():
    def classes(p, size):
        return pm.Categorical.dist(p, size=size)

    with pm.Model():
        p = pv.param("p", [0.4, 0.1, 0.5], "simplex")
        pm.CustomDist("obs", p, dist=classes, signature="(k)->()", observed=[0, 2, 2])
        found = fit(0).reconstruct()
    assert found["obs"].values.tolist() == [2, 2, 2]
    np.testing.assert_allclose(found["obs_probs"][0], [0.4, 0.1, 0.5], rtol=1e-5)


@pytest.mark.parametrize("name", ["Binomial", "ZeroInflatedBinomial"])
def test_each_row_may_have_its_own_number_of_trials(name):
    with pm.Model():
        options = {"psi": 0.5} if name != "Binomial" else {}
        n, p = pm.Data("n", [3, 50]), pv.param("p", 0.4, "unit")
        getattr(pm, name)("obs", n=n, p=p, **options, observed=pm.Data("y", [1, 20]))
        drawn = fit(0).generate(4000, {"n": [50]})["obs"]
    assert drawn.mean() == pytest.approx(20 * options.get("psi", 1), abs=0.5)
