"""Each builder, fitted with no further argument, against a known answer or a simpler model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, optimize, sparse, stats
from scipy.special import expit, log_expit, logsumexp
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score

import pm_vae as pv
from tests.truth import fit


def assert_loads_alone(approx, data, folder):
    approx.save(folder / "fit.npz")
    xr.testing.assert_identical(pv.load(folder / "fit.npz").elbo(data), approx.elbo(data))


# How to draw from a predictor, and the log-density of that draw.
LIKELIHOODS = {
    "bernoulli": lambda eta: stats.bernoulli(expit(2 * eta)),
    "normal": lambda eta: stats.norm(100 + 20 * eta, 10),
    "student_t": lambda eta: stats.t(4, eta, 0.5),
    "poisson": lambda eta: stats.poisson(np.exp(1 + 0.7 * eta)),
    "negative_binomial": lambda eta: stats.nbinom(4, 4 / (4 + np.exp(2 + 0.7 * eta))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_vae_nears_the_true_evidence(name, rng, tmp_path):
    w, nodes = rng.normal(size=8), np.linspace(-5, 5, 201)
    x = LIKELIHOODS[name](rng.normal(size=(1500, 1)) * w).rvs(random_state=rng)
    train, test = x[:1200], x[1200:]
    given = LIKELIHOODS[name](nodes[:, None, None] * w)
    terms = (getattr(given, "logpdf", None) or given.logpmf)(test).sum(axis=-1)
    exact = logsumexp(terms + stats.norm.logpdf(nodes)[:, None], axis=0) + np.log(0.05)
    approx = fit(model=pv.models.vae(train, 2, likelihood=name))
    found = approx.log_evidence(test, 100)["log_evidence"]
    assert found.mean() == pytest.approx(exact.mean(), abs=0.12)
    assert_loads_alone(approx, test, tmp_path)


@pytest.mark.parametrize("logit", [-60, -3, -0.05, 0, 0.2, 8])
def test_continuous_bernoulli_is_a_distribution(logit):
    rv, x = pv.distributions.ContinuousBernoulli.dist(logit), np.linspace(0, 1, 4001)
    density = np.exp(pm.logp(rv, x).eval(mode="FAST_COMPILE"))
    expected = np.exp(logit * x) / integrate.simpson(np.exp(logit * x), x=x)
    np.testing.assert_allclose(density, expected, rtol=1e-5)
    rv = pv.distributions.ContinuousBernoulli.dist(logit, shape=2000)
    cdf = integrate.cumulative_trapezoid(expected, x, initial=0)
    draws = pm.draw(rv, random_seed=1, mode="FAST_COMPILE")
    assert stats.kstest(draws, lambda v: np.interp(v, x, cdf)).pvalue > 0.01


@pytest.mark.exhaustive
@pytest.mark.slow
def test_vae_for_grey_pixels_and_with_a_fixed_scale():
    x = pv.datasets.digits().x_train / 255
    for options in ({"likelihood": "continuous_bernoulli"}, {"likelihood": "normal", "sigma": 0.2}):
        approx = fit(model=pv.models.vae(x, **options))
        assert "sigma" not in approx.point_estimates
        assert np.mean((approx.reconstruct(n_samples=10)["obs"] - x) ** 2) < 0.45 * x.var(0).mean()


@pytest.mark.slow
def test_conditional_vae_follows_its_covariate(rng, tmp_path):
    age = rng.uniform(20, 80, 800)
    x = rng.normal(age[:, None] * [0.1, -0.1, 0], 0.5)
    approx = fit(model=pv.models.vae(x, 1, likelihood="normal", covariates=age))
    drawn = approx.generate(500, {"covariates": [30.0]})["obs"]
    np.testing.assert_allclose(drawn.mean("row"), [3, -3, 0], atol=0.2)
    assert_loads_alone(approx, {"x": x[:5], "covariates": age[:5]}, tmp_path)


def independent_pixels(digits):
    p = digits.x_train.mean(axis=0).clip(1e-3, 1 - 1e-3)
    return stats.bernoulli.logpmf(digits.x_test * 1, p).sum(axis=(1, 2)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda x: pv.models.conv_vae(x, 4, channels=[8, 16]),
        pytest.param(
            lambda x: pv.models.vae(x, 4, hidden=[16], weight_sigma=2), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["convolutional", "weight priors"],
)
def test_image_models_beat_independent_pixels(build, digits, tmp_path):
    approx = fit(model=build(digits.x_train))
    assert approx.elbo(digits.x_test)["elbo"].mean() > independent_pixels(digits) + 2
    assert approx.generate(3)["obs"].dims == ("row", "height", "width")
    assert_loads_alone(approx, digits.x_test, tmp_path)


@pytest.mark.slow
def test_mixture_vae_finds_clusters(rng, tmp_path):
    labels = rng.integers(3, size=900)
    x = rng.normal(2 * rng.normal(size=(3, 10))[labels])
    approx = fit(model=pv.models.mixture_vae(x, 3, 2, likelihood="normal"))
    assert adjusted_rand_score(labels, approx.encode()["cluster_probs"].values.argmax(1)) > 0.9
    assert_loads_alone(approx, x[:5], tmp_path)


@pytest.mark.slow
def test_factor_analysis_matches_scikit_learn_in_any_units(rng, tmp_path):
    x = rng.normal(size=(600, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.6, (600, 6))
    units = np.array([1, 1e-3, 1e6, 1, 10, 1])
    frame = pd.DataFrame((x + 5) * units, columns=list("abcdef"))
    approx = fit(model=pv.models.factor_analysis(frame, 2))
    best = FactorAnalysis(2, tol=1e-6, svd_method="lapack").fit(x).score(x) - np.log(units).sum()
    assert approx.log_evidence(n_samples=100)["log_evidence"].mean() == pytest.approx(
        best, abs=0.02
    )
    assert_loads_alone(approx, frame.iloc[:5, ::-1], tmp_path)


@pytest.mark.slow
def test_item_response_recovers_marginal_maximum_likelihood(rng, tmp_path):
    logit = np.linspace(0.8, 1.8, 6) * rng.normal(size=(2000, 1)) + np.linspace(1, -1, 6)
    x = rng.random(logit.shape) < expit(logit)
    nodes, weights = np.polynomial.hermite_e.hermegauss(41)
    patterns, counts = np.unique(x, axis=0, return_counts=True)

    def loss(theta):
        eta = theta[:6] * nodes[:, None, None] + theta[6:]
        terms = log_expit((2 * patterns - 1) * eta).sum(axis=-1)
        return -counts @ logsumexp(terms, axis=0, b=weights[:, None])

    best = optimize.minimize(loss, np.ones(12)).x
    approx = fit(model=pv.models.item_response(x), objective=pv.IWAE(20))
    found = [approx.point_estimates[name] for name in ("discrimination", "intercept")]
    np.testing.assert_allclose(np.concatenate(found), best, atol=0.03)
    assert_loads_alone(approx, x[:5], tmp_path)


@pytest.mark.slow
def test_topic_model_recovers_topics(rng, tmp_path):
    topics = rng.dirichlet(np.full(30, 0.2), 3)
    x = rng.multinomial(rng.integers(40, 90, 500), rng.dirichlet([0.2] * 3, 500) @ topics)
    approx = fit(model=pv.models.topic_model(sparse.csr_matrix(x), 3))
    distance = np.abs(topics[:, None] - approx.point_estimates["topics"]).sum(axis=-1) / 2
    assert distance.min(axis=1).max() < 0.07
    np.testing.assert_allclose(approx.encode()["theta_mean"].sum("topic"), 1, 1e-5)
    assert_loads_alone(approx, x[:5], tmp_path)


@pytest.mark.slow
def test_count_vae_separates_types_from_batch_and_depth(rng, tmp_path):
    kind, batch, depth = (
        rng.integers(2, size=600),
        rng.integers(2, size=600),
        rng.uniform(4, 7, 600),
    )
    rates = np.exp(rng.normal(size=(2, 40))[kind] + rng.normal(size=(2, 40))[batch])
    x = rng.poisson(np.exp(depth)[:, None] * rates / rates.sum(axis=1, keepdims=True))
    labels = np.array(["day 1", "day 2"])[batch]
    approx = fit(model=pv.models.count_vae(x, 2, batch=labels))
    z = np.c_[approx.encode()["z_mean"], np.ones(600)]
    explained = [1 - np.linalg.lstsq(z, y)[1][0] / (600 * y.var()) for y in (kind, batch, depth)]
    assert explained[0] > 0.85 and max(explained[1:]) < 0.25
    assert_loads_alone(approx, {"x": x[:5], "batch": labels[:5]}, tmp_path)
    with pytest.raises(ValueError, match="'batch' has 'day 3' in row 0"):
        approx.encode({"x": x[:1], "batch": ["day 3"]})


@pytest.mark.slow
def test_conv_vae_draws_the_image_that_its_covariates_ask_for(rng, tmp_path):
    side = rng.choice(["left", "right"], 300)
    chance = np.where((side == "left")[:, None, None] == (np.arange(6) < 3), 0.9, 0.1)
    images = np.where(rng.random((300, 6, 6)) < 0.05, np.nan, rng.random((300, 6, 6)) < chance)
    covariates = pd.DataFrame({"side": side, "age": rng.normal(50, 9, 300)})
    approx = fit(2000, model=pv.models.conv_vae(images, 2, channels=[4], covariates=covariates))
    drawn = approx.generate(300, {"covariates": covariates[side == "left"][:1]})["obs"]
    np.testing.assert_allclose(drawn.mean(["row", "height"]), [0.9] * 3 + [0.1] * 3, atol=0.06)
    assert_loads_alone(approx, {"x": images[:5], "covariates": covariates[:5]}, tmp_path)


def test_a_column_with_a_spike_is_named(rng):
    frame = pd.DataFrame({"size": rng.normal(size=200), "same": 3, "river": rng.random(200) < 0.1})
    with pytest.warns(UserWarning, match="the columns 'river' of 'x'.*tabular_vae"):
        pv.models.vae(frame, likelihood="student_t")
