"""log p(x) = ELBO + KL(q ‖ posterior), and what is built on it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logsumexp

import pm_vae as pv
from tests.truth import Hierarchy, LinearGaussian, assert_mean, fit


def assert_identity(approx, exact, kl):
    assert_mean(approx.elbo(n_samples=2000)["elbo"] + kl - exact, 0)
    found = approx.log_evidence(n_samples=4000)
    assert_mean(found["gap"] - kl, 0, 2e-3)
    np.testing.assert_array_less(np.abs(found["log_evidence"] - exact), 5 * found["mcse"] + 1e-5)
    return found


@pytest.mark.parametrize(("shift", "widen"), [(0.02, 1.05), (0.7, 2.5)])
def test_identity_for_linear_gaussian(linear, shift, widen):
    approx = fit(0, **linear.with_q(shift, widen))
    found = assert_identity(approx, linear.evidence, linear.kl(shift, widen))
    errors = (found["log_evidence"] - linear.evidence) / found["mcse"]
    assert errors.std() == pytest.approx(1, abs=0.2)
    assert (found["pareto_k"] < 0.7).all()


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.95, 0.2])
def test_identity_for_gamma_poisson(factor):
    y = np.arange(30)
    with pm.Model():
        x = pm.Data("x", y)
        pm.Poisson("obs", pm.Gamma("z", 2, 0.5, shape=x.shape), observed=x)
        approx = fit(0, local_rv={"z": pm.Gamma.dist(factor * (2 + x), factor * 1.5)})
    qs = [stats.gamma(factor * (2 + n), scale=1 / (factor * 1.5)) for n in y]
    kl = [-q.entropy() - q.expect(stats.gamma(2 + n, scale=1 / 1.5).logpdf) for n, q in zip(y, qs)]
    assert_identity(approx, stats.nbinom.logpmf(y, 2, 1 / 3), np.array(kl))


@pytest.mark.parametrize("sharpness", [1.1, -0.5])
def test_identity_for_finite_mixture(sharpness):
    y, means = np.linspace(-3, 3, 20), np.array([-1.0, 0, 2])
    joint = stats.norm.logpdf(y[:, None], means) - np.log(3)
    with pm.Model():
        z = pm.Categorical("z", np.ones(3) / 3, shape=20)
        pm.Normal("obs", pt.as_tensor(means)[z], observed=y)
        approx = fit(0, local_rv={z: pm.Categorical.dist(logit_p=sharpness * joint)})
    kl = stats.entropy(np.exp(sharpness * joint), np.exp(joint), axis=1)
    found = assert_identity(approx, logsumexp(joint, axis=1), kl)
    np.testing.assert_allclose(found["gap"], kl, atol=1e-4)


def test_pareto_k_flags_a_q_that_is_too_narrow(linear):
    k = fit(0, **linear.with_q(0.0, 0.15)).log_evidence(method="importance")["pareto_k"]
    assert (k > 0.7).mean() > 0.5


@pytest.mark.slow
def test_evidence_with_a_global_variable_is_the_predictive_density():
    model = Hierarchy(5).model()
    approx = fit(500, model=model, local_rv={"z": pm.Normal.dist(model["y"], 0.7)})
    mu, new = (
        approx.sample(20_000, var_names="mu", calibrate=False).posterior["mu"].values,
        np.array([2.0, 3, 4]),
    )
    exact = stats.norm.logpdf(new, mu.mean(), np.sqrt(1.25 + mu.var()))
    np.testing.assert_allclose(approx.log_evidence(new, 5000)["log_evidence"], exact, atol=0.03)


def test_gaps_split_into_their_exact_parts():
    truth = LinearGaussian(40, correlated=True)
    precision = np.linalg.inv(truth.cov)
    best_sd = np.diag(precision) ** -0.5
    model = truth.model()
    q = pm.Normal.dist(truth.mean(model["x"]) + 0.2, 3 * best_sd)
    approx = fit(0, model=model, local_rv={"z": q})
    gaps = approx.gaps(n_samples=3000).mean()
    family = 0.5 * np.log(np.prod(np.diag(precision)) / np.linalg.det(precision))
    encoder = 8 - 2 * np.log(3) + 0.02 * precision.sum()
    assert gaps["approximation_gap"] == pytest.approx(family, abs=0.06)
    assert gaps["amortization_gap"] == pytest.approx(encoder, rel=0.02)
    refined = approx.encode(refine=300)
    assert np.abs(refined["z_mean"] - truth.mean(truth.x)).mean() < 0.04
    np.testing.assert_allclose(refined["z_sd"].mean("row"), best_sd, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "has_global"), [(1, False), (3, False), (3, True)])
def test_results_do_not_depend_on_chunks_or_company(size, has_global, rng):
    y = rng.normal(size=(size, size))
    with pm.Model():
        centre = pm.Normal("centre", shape=size) if has_global else 0
        pm.Normal("obs", pm.Normal("z", centre, shape=(size, size)), observed=y)
        approx = fit(0)
    for method in (approx.elbo, approx.log_evidence):
        whole = method(n_samples=size)
        xr.testing.assert_allclose(whole, method(n_samples=size, chunk_size=size))
        xr.testing.assert_allclose(whole, method(n_samples=size, chunk_size=1))
        xr.testing.assert_allclose(
            whole.isel(row=-1, drop=True), method(y[-1:], size).squeeze(drop=True)
        )


def test_latent_usage_finds_the_unused_dimension(rng):
    y = rng.normal(0, np.sqrt(5), 300)
    with pm.Model():
        x = pm.Data("x", y)
        z = pm.Normal("z", shape=(300, 2))
        pm.Normal("obs", 2 * z[:, 0], observed=x)
        q = pm.Normal.dist(x[:, None] * [0.4, 0], [np.sqrt(0.2), 1])
        usage = fit(0, local_rv={z: q}).latent_usage()
    assert usage["z_active"].values.tolist() == [True, False]
    kl = 0.5 * (0.2 + 0.16 * np.mean(y**2) - 1 - np.log(0.2))
    np.testing.assert_allclose(usage["z_kl"], [kl, 0], atol=1e-5)


@pytest.mark.slow
def test_estimator_variance_falls_as_one_over_the_draws(linear):
    found = fit(0, **linear.with_q(0.3, 1.4)).estimator_variance([1, 8], repeats=400)
    for name in ("value_variance", "gradient_variance"):
        np.testing.assert_allclose(found[name][:, 0] / found[name][:, 1], 8, rtol=0.35)
    # The Monte Carlo form's integrand is quadratic in the noise: a e^2 + b e for each dimension.
    each = np.sum(2 * (0.5 * (1.4**2 - 1)) ** 2 + (0.3 * 1.4 / linear.sd) ** 2)
    variance = found["value_variance"].sel(estimator="monte_carlo", n_samples=1)
    assert variance == pytest.approx(each / 128, rel=0.25)


@pytest.mark.slow
def test_pca_reaches_the_eigenvalue_solution_and_compare_finds_its_rank(rng):
    x = rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 8)) + rng.normal(0, 0.5, (1500, 8)) + 5
    train, test = x[:1000], x[1000:]
    fits = {k: fit(model=pv.models.factor_analysis(train, k, noise="isotropic")) for k in (1, 2, 3)}
    values = np.linalg.eigvalsh(np.cov(train.T, bias=True))[::-1]
    for k, approx in fits.items():
        log_det = np.log(values[:k]).sum() + (8 - k) * np.log(values[k:].mean())
        best = -0.5 * (8 * np.log(2 * np.pi) + log_det + 8)
        assert approx.log_evidence(n_samples=100)["log_evidence"].mean() == pytest.approx(
            best, abs=0.02
        )
    table = pv.compare({str(k): approx for k, approx in fits.items()}, test).to_dataframe()
    assert table.index[-1] == "1"
    assert table.loc["1", "difference"] < -10 * table.loc["1", "difference_se"]
    assert table["difference"].iloc[1] > -0.02
    assert table["difference_se"].iloc[1] < 0.2 * table["se"].iloc[1]


@pytest.mark.slow
def test_compare_refuses_what_it_cannot_rank(linear_fit, digits_fit, linear):
    with pytest.raises(ValueError, match="needs held-out rows"):
        pv.compare({"a": linear_fit}, None)
    with pytest.raises(ValueError, match="observe different numbers"):
        pv.compare({"a": linear_fit, "b": digits_fit}, linear.x)


@pytest.mark.parametrize("n_samples", [100, 250])
def test_many_draws_of_a_wide_model_do_not_depend_on_chunks(n_samples, rng):
    # Wide enough that a call holds fewer rows than the data, and so the last call has filler.
    loadings = rng.normal(size=(2, 700)) / 30
    with pm.Model():
        z = pm.Normal("z", shape=(40, 2))
        pm.Normal("obs", z @ loadings, observed=rng.normal(size=(40, 700)))
        approx = fit(0)
    chosen, given = (approx.log_evidence(n_samples=n_samples, chunk_size=n) for n in (None, 40))
    xr.testing.assert_allclose(chosen, given)


@pytest.mark.slow
def test_an_autoregressive_decoder_gives_probabilities_that_sum_to_one(rng):
    runs = np.logical_xor.accumulate(rng.random((600, 4)) < [0.5, 0.1, 0.1, 0.1], axis=1)
    with pm.Model():
        x = pm.Data("x", runs)
        z = pm.Normal("z", shape=(x.shape[0], 1))
        last_two = (x @ (np.eye(4, k=1) + 2 * np.eye(4, k=2))).astype("int32")
        shift = pv.param("shift", np.zeros(4))[last_two]
        pm.Bernoulli("obs", logit_p=pv.param("a", np.full(4, 0.3)) * z + shift, observed=x)
        approx = fit(400)
    patterns = np.array(list(np.ndindex(2, 2, 2, 2)))
    found = np.exp(approx.log_evidence(patterns, 2000)["log_evidence"].to_numpy())
    assert found.sum() == pytest.approx(1, abs=0.01)
    drawn = approx.generate(20_000, random_seed=1)["obs"].to_numpy() @ [8, 4, 2, 1]
    np.testing.assert_allclose(np.bincount(drawn.astype(int)) / 20_000, found, atol=0.012)


def test_the_contexts_of_the_best_mnist_model_hold_only_earlier_pixels():
    from benchmarks.likelihoods import _contexts

    x = pt.matrix()
    # Row i has pixel i alone, so a column's entries say which pixels it reads.
    codes = [code.eval({x: np.eye(784)}, mode="FAST_COMPILE") for code in _contexts(x)]
    for code in codes:
        assert not np.tril(code).any()
        assert sorted(code[code[:, 406] > 0, 406]) == [2**k for k in range(12)]
