"""A fit that finds its own length."""

import logging

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.decomposition import FactorAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score

import pm_vae as pv
from pm_vae._api.approximation import fit_of
from pm_vae._data.order import BlockOrder, Order
from pm_vae._variational.course import held_out
from tests.truth import fit


@pytest.fixture(scope="module")
def cancer():
    x = np.random.default_rng(0).permutation(load_breast_cancer().data)
    return x[:200], x[200:]


@pytest.fixture(scope="module")
def cancer_fit(cancer):
    return fit(model=pv.models.vae(cancer[0], likelihood="normal"))


def small_network(x):
    with pm.Model() as model:
        rows = pm.Data("x", x)
        z = pm.Normal("z", shape=(rows.shape[0], 2))
        pm.Normal("obs", pv.nets.MLP([32, x.shape[1]])(z), 0.5, observed=rows)
    return model


def two_groups():
    x = np.random.default_rng(0).normal([-3, 3], 1, (100, 2)).ravel()
    with pm.Model() as model:
        pm.NormalMixture(
            "x", pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 5, shape=2), 1, observed=x
        )
    return model


def test_few_rows_are_not_memorized(cancer, cancer_fit):
    train, test = cancer
    held = cancer_fit.log_evidence(test)["log_evidence"].values
    linear = FactorAnalysis(10).fit((train - train.mean(0)) / train.std(0))
    linear_score = linear.score((test - train.mean(0)) / train.std(0)) - np.log(train.std(0)).sum()
    assert (
        held.mean()
        > linear_score
        > stats.norm(train.mean(0), train.std(0)).logpdf(test).sum(1).mean()
    )
    threshold = np.quantile(cancer_fit.log_evidence()["log_evidence"], 0.05)
    assert np.mean(held < threshold) < 0.25


def test_outlying_rows_cost_no_more_than_under_a_shrunk_gaussian(cancer, cancer_fit):
    train, test = cancer
    mean, sd = train.mean(0), train.std(0)
    shrunk = LedoitWolf().fit((train - mean) / sd).score((test - mean) / sd) - np.log(sd).sum()
    assert cancer_fit.log_evidence(test)["log_evidence"].mean() > shrunk


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["normal", "poisson"])
def test_a_short_fit_generates_rows_as_wide_as_the_data(likelihood, rng):
    signal = rng.normal(size=(500, 5)) @ rng.normal(size=(5, 40))
    x = rng.normal(signal) if likelihood == "normal" else rng.poisson(np.exp(2 + 0.25 * signal))
    generated = fit(model=pv.models.vae(x, likelihood=likelihood)).generate(5000)["obs"].values
    ratios = generated.std(axis=0) / x.std(axis=0)
    assert np.median(ratios) == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(ratios, 1, atol=0.2)


def test_it_says_why_it_stopped_and_covers_every_row(cancer, cancer_fit):
    assert "Stopped by itself, since the evidence of 40 held-out rows" in repr(cancer_fit)
    assert "200 rows" in repr(cancer_fit)
    own, passed = (cancer_fit.encode(x)["z_mean"] for x in (None, cancer[0]))
    np.testing.assert_array_equal(own, passed)
    report = cancer_fit.diagnose(cancer[1])
    assert "refine" not in str(report)
    assert "stopped by itself" in report.notes["not_converged"]


@pytest.mark.slow
def test_held_out_rows_train_only_once_the_length_is_known(rng, caplog):
    x = rng.normal(size=(100, 3))
    with caplog.at_level(logging.INFO, "pymc"):
        first = fit(model=small_network(x), progressbar=True)
    assert f"The fit stopped after {len(first.hist):,} steps, since" in caplog.text
    whole = fit_of(first)
    held, cooling = held_out(whole), whole.cycle.start
    # Swapping two held-out rows keeps the columns' scales, so only their use could show.
    x[held[:2]] = x[held[1::-1]]
    second = fit(model=small_network(x))
    np.testing.assert_allclose(second.hist[:64], first.hist[:64], rtol=1e-4)
    assert fit_of(second).cycle.start == cooling
    assert not np.allclose(second.hist[cooling:], first.hist[cooling:], rtol=1e-4)


@settings(max_examples=30)
@given(st.sampled_from([Order, BlockOrder]), st.integers(2, 60), st.integers(1, 20), st.data())
def test_an_epoch_has_each_row_that_is_not_left_out_once(kind, n_rows, batch_size, data):
    class Numbers:
        tables = {0: type("Table", (), {"values": np.zeros((1, 1))})}  # noqa: RUF012

        def __len__(self):
            return n_rows

        def raw(self, rows):
            return {0: rows}

    left_out = sorted(data.draw(st.sets(st.integers(0, n_rows - 1), max_size=n_rows - 1)))
    order = kind(Numbers(), batch_size, 1, np.arange(batch_size), np.array(left_out, int))
    steps = np.arange(order.steps_per_epoch)
    rows = order.read(steps)[0].reshape(len(steps), -1)[order.places < order.sizes(steps)[:, None]]
    assert sorted(rows) == sorted(set(range(n_rows)) - set(left_out))


@pytest.mark.slow
@pytest.mark.parametrize("declare", [lambda: small_network(np.eye(4).repeat(20, 0)), two_groups])
def test_it_resumes_exactly_from_any_stage(declare, tmp_path):
    whole, path = fit(model=declare()), tmp_path / "fit"
    length = len(whole.hist)
    for stop in (64, 256, length * 2 // 3, length - 20):

        def interrupt(approx, losses, i, stop=stop):
            if i == stop:
                raise KeyboardInterrupt

        assert len(fit(model=declare(), checkpoint=path, callbacks=[interrupt]).hist) == stop
    with pytest.raises(ValueError, match="number of steps"):
        fit(length, model=declare(), checkpoint=path)
    resumed = fit(model=declare(), checkpoint=path)
    np.testing.assert_array_equal(resumed.hist, whole.hist)
    assert repr(pv.load(path, declare())) == repr(whole)
    assert len(resumed.refine(10, progressbar=False).hist) == length + 10
    assert "Stopped by itself" not in repr(resumed)


@pytest.mark.parametrize("optimizer", [None, pm.adam(learning_rate=0.02)])
def test_a_regression_ends_at_maximum_likelihood(optimizer, rng):
    x = np.c_[np.ones(3000), rng.normal(size=(3000, 4)) @ (np.eye(4) + 0.8)]
    y = rng.logistic(x @ [0.5, 1, -1, 0, 0.3]) > 0
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ pv.param("b", np.zeros(5)), observed=y)
        approx = fit(obj_optimizer=optimizer)
    exact = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-8).fit(x, y)
    p = exact.predict_proba(x)[:, 1]
    errors = np.sqrt(np.diag(np.linalg.inv(x.T * (p * (1 - p)) @ x)))
    np.testing.assert_array_less(np.abs(approx.point_estimates["b"] - exact.coef_[0]), 0.3 * errors)
    assert "no more than its noise" in repr(approx)


def test_a_warm_up_of_beta_is_waited_for(rng):
    objective = pv.ELBO(beta=pv.Warmup(1500))
    assert len(fit(model=small_network(rng.normal(size=(60, 3))), objective=objective).hist) > 1500


@pytest.mark.slow
@pytest.mark.parametrize("holes", [0, 0.2])
def test_many_factors_reach_maximum_likelihood(holes, rng):
    x = rng.normal(size=(600, 10)) @ rng.normal(size=(10, 30)) + rng.normal(size=(600, 30))
    seen = rng.random(x.shape) >= holes
    approx = fit(model=pv.models.factor_analysis(np.where(seen, x, np.nan), 10))
    found, peer = approx.point_estimates, FactorAnalysis(10, svd_method="lapack").fit(x)

    def by_row(mean, cov):
        parts = (
            stats.multivariate_normal(mean[s], cov[s][:, s]).logpdf(r[s]) for r, s in zip(x, seen)
        )
        return np.array(list(parts))

    ours = by_row(
        found["mean"], found["loadings"].T @ found["loadings"] + np.diag(found["sigma"] ** 2)
    )
    assert ours.mean() > by_row(peer.mean_, peer.get_covariance()).mean() - 0.01
    np.testing.assert_allclose(approx.log_evidence(n_samples=100)["log_evidence"], ours, atol=1e-3)


def summed_out(x):
    with pm.Model() as model:
        means = pm.Normal("means", 0, 10, shape=(5, x.shape[1]))
        parts = [pm.MvNormal.dist(means[k], np.eye(x.shape[1])) for k in range(5)]
        pm.Mixture("x", pm.Dirichlet("shares", np.ones(5)), parts, observed=x)
    return model


def with_labels(x):
    with pm.Model() as model:
        cluster = pm.Categorical("cluster", np.full(5, 0.2), shape=len(x))
        means = pv.param("means", np.zeros((5, x.shape[1])))
        pm.Normal("x", means[cluster], pv.param("sigma", 1.0, "positive"), observed=x)
    return model


def with_a_network(x):
    return pv.models.mixture_vae(x, 5, 2, likelihood="normal")


@pytest.mark.slow
@pytest.mark.parametrize("declare", [summed_out, with_labels, with_a_network])
def test_clean_blobs_are_recovered(declare):
    x, labels = make_blobs(500, 6, centers=5, random_state=3)
    approx = fit(model=declare(x))
    if declare is summed_out:
        means = approx.mean.eval()[:30].reshape(5, 6)
        found = ((x[:, None] - means) ** 2).sum(axis=2).argmin(axis=1)
    else:
        found = approx.encode()["cluster_probs"].values.argmax(axis=1)
    assert adjusted_rand_score(labels, found) > 0.99


@pytest.mark.slow
def test_a_small_cluster_is_found_beside_a_wide_one(rng):
    means, labels = np.array([0, 10, 14]), rng.choice(3, 2000, p=[0.9, 0.07, 0.03])
    x = rng.normal(means[labels], np.array([2, 0.7, 0.7])[labels])
    with pm.Model():
        mu, sigma = pm.Normal("mu", 0, 10, shape=3), pm.HalfNormal("sigma", 3, shape=3)
        pm.NormalMixture("x", pm.Dirichlet("w", np.ones(3)), mu, sigma, observed=x)
        found = fit().sample(200, calibrate=False).posterior["mu"].mean(("chain", "draw"))
    np.testing.assert_allclose(np.sort(found), means, atol=0.3)


@pytest.mark.slow
def test_more_training_is_never_advised_to_a_fit_that_overfits(cancer):
    train, test = ((x - cancer[0].mean(0)) / cancer[0].std(0) for x in cancer)
    with pm.Model():
        x = pm.Data("x", train)
        mean = pv.nets.MLP([128, 30])(pm.Normal("z", shape=(x.shape[0], 4)))
        pm.Normal("obs", mean, pv.param("sigma", np.ones(30), "positive"), observed=x)
        approx = fit(3000)
    blind, informed = approx.diagnose(), approx.diagnose(test)
    assert "overfitted" in informed.warnings
    assert "refine" not in f"{blind}{informed}"
    assert "Leave out n and epochs" in blind.notes["not_converged"]
