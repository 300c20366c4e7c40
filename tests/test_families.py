"""One contract for every q: a normalized density, its moments, and unbiased gradients."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp

import pm_vae as pv
from tests.truth import LinearGaussian, assert_mean, fit, gradients, slope

N = 500
CHOL = np.array([[1, 0], [0.6, 0.5]])


def normal(shape=()):
    return pm.Normal("z", 0, 2, shape=(N, *shape))


# The prior; the parameters of q; q in PyMC; and q in SciPy.
WRITTEN = {
    "Normal": (normal, [0.5, 0.7], pm.Normal.dist, stats.norm),
    "MvNormal": (
        lambda: normal((2,)),
        [0.5, 0.7],
        lambda m, s: pm.MvNormal.dist(m * np.ones(2), chol=s * CHOL),
        lambda m, s: stats.multivariate_normal([m, m], s**2 * CHOL @ CHOL.T),
    ),
    "Laplace": (normal, [0.5, 0.7], pm.Laplace.dist, stats.laplace),
    "StudentT": (
        normal,
        [9.0, 0.5, 0.7],
        lambda nu, m, s: pm.StudentT.dist(nu, mu=m, sigma=s),
        stats.t,
    ),
    "LogNormal": (
        lambda: pm.Exponential("z", 0.5, shape=N),
        [0.1, 0.4],
        pm.LogNormal.dist,
        lambda m, s: stats.lognorm(s, scale=np.exp(m)),
    ),
    "Gamma": (
        lambda: pm.Exponential("z", 0.5, shape=N),
        [0.6, 1.5],
        pm.Gamma.dist,
        lambda a, b: stats.gamma(a, scale=1 / b),
    ),
    "Beta": (lambda: pm.Uniform("z", shape=N), [0.7, 3.0], pm.Beta.dist, stats.beta),
    "Dirichlet": (
        lambda: pm.Dirichlet("z", np.ones(3), shape=(N, 3)),
        [0.7, 3.0, 1.5],
        lambda *a: pm.Dirichlet.dist(pt.stack(a)),
        lambda *a: stats.dirichlet(a),
    ),
    "Bernoulli": (
        lambda: pm.Bernoulli("z", 0.5, shape=N),
        [0.3],
        pm.Bernoulli.dist,
        stats.bernoulli,
    ),
    "Categorical": (
        lambda: pm.Categorical("z", np.ones(3) / 3, shape=N),
        [0.2, 0.5],
        lambda a, b: pm.Categorical.dist(pt.stack([a, b, 1 - a - b])),
        lambda a, b: stats.rv_discrete(values=([0, 1, 2], [a, b, 1 - a - b])),
    ),
}


def moments(q):
    if hasattr(q, "cov_object"):
        return q.mean, np.diag(q.cov)
    return q.mean(), q.var()


def exact_elbo(name, values):
    """With one observation of 1 from Normal(z, 1) for each dimension, all from SciPy's moments."""
    q = WRITTEN[name][3](*values)
    mean, variance = moments(q)
    log_prior = {
        "LogNormal": np.log(0.5) - 0.5 * mean,
        "Gamma": np.log(0.5) - 0.5 * mean,
        "Beta": 0,
        "Dirichlet": np.log(2),
        "Bernoulli": -np.log(2),
        "Categorical": -np.log(3),
    }.get(name, stats.norm.logpdf(mean, 0, 2) - variance / 8)
    return np.sum(stats.norm.logpdf(1, mean) - variance / 2) + np.sum(log_prior) + q.entropy()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in ("StudentT", "Beta") else name
        for name in WRITTEN
    ],
)
def test_written_family(name):
    prior, values, make_q, scipy_q = WRITTEN[name]
    with pm.Model():
        z = prior()
        pm.Normal("obs", z, 1, observed=np.ones(z.type.shape))
        theta = pv.param("theta", values)
        approx = fit(0, local_rv={z: make_q(*(theta[i] for i in range(len(values))))}, batch_size=N)
    assert_mean(approx.elbo(n_samples=90)["elbo"], exact_elbo(name, values))

    encoded, (mean, variance) = approx.encode(), moments(scipy_q(*values))
    assert_mean(approx.sample(20, calibrate=False).posterior["z"].values.reshape(20 * N, -1), mean)
    if "z_probs" in encoded:
        np.testing.assert_allclose(np.ravel(encoded["z_probs"][0])[: len(values)], values, 1e-5)
    else:
        np.testing.assert_allclose(encoded["z_mean"][0], mean, 1e-5)
        np.testing.assert_allclose(encoded["z_sd"][0] ** 2, variance, 1e-5)

    expected = slope(lambda x: exact_elbo(name, x), values)
    for objective in (pv.ELBO(), pv.ELBO(stl=True)):
        assert_mean(gradients(approx, objective, 200)["theta"], expected)


@pytest.mark.parametrize(
    "guide",
    [
        pv.guides.Diagonal(),
        pv.guides.FullRank(),
        pytest.param(pv.guides.LowRank(1), marks=pytest.mark.slow),
        pv.guides.IAF(),
    ],
)
def test_automatic_family(guide):
    truth = LinearGaussian(correlated=True)
    approx = fit(2500, model=truth.model(), local_rv={"z": guide})
    gap = truth.evidence.mean() - approx.elbo(n_samples=100, kl="monte_carlo")["elbo"].mean()
    if isinstance(guide, pv.guides.Diagonal):
        precision = np.linalg.inv(truth.cov)
        least = 0.5 * np.log(np.prod(np.diag(precision)) / np.linalg.det(precision))
        assert gap == pytest.approx(least, abs=0.04)
        return
    assert 0 < gap < 0.04
    assert np.abs(approx.log_evidence()["log_evidence"] - truth.evidence).mean() < 0.01
    np.testing.assert_allclose(approx.encode()["z_sd"].mean("row"), truth.sd, rtol=0.05)


@pytest.mark.slow
def test_a_flow_bends_where_a_gaussian_cannot():
    gaps = []
    for guide in (pv.guides.FullRank(), pv.guides.IAF()):
        with pm.Model():
            z = pm.Normal("z", shape=(100, 2))
            pm.Normal("obs", z[:, 1] - z[:, 0] ** 2, 0.3, observed=np.zeros(100))
            elbo = fit(2500, local_rv={z: guide}).elbo(n_samples=100)["elbo"].mean()
        exact = stats.norm.expect(lambda a: stats.norm.pdf(a**2, 0, np.sqrt(1.09)))
        gaps.append(np.log(exact) - elbo)
    assert 0 < gaps[1] < 0.25 * gaps[0]


@pytest.mark.parametrize(
    ("prior", "q"),
    [
        (lambda: pm.HalfNormal("z", shape=4), pm.Normal.dist()),
        (lambda: pm.Normal("z", shape=4), pm.Gamma.dist(1, 1)),
        (lambda: pm.Uniform("z", 0, 2, shape=4), pm.Beta.dist(1, 1)),
        (lambda: pm.Categorical("z", [0.5, 0.5], shape=4), pm.Categorical.dist([0.2, 0.3, 0.5])),
    ],
)
def test_a_q_with_another_support_is_refused(prior, q):
    with pm.Model():
        pm.Normal("obs", prior(), observed=np.ones(4))
        with pytest.raises(ValueError, match=r"q of 'z'.*support differs"):
            fit(1, local_rv={"z": q})


def chain():
    y = np.linspace(-3, 3, 50)
    top = pm.Normal("top", shape=50)
    pm.Normal("obs", pm.Normal("z", top, 1), 1, observed=pm.Data("y", y))
    return stats.norm.logpdf(y, 0, np.sqrt(3))


def test_closed_form_is_used_only_where_it_is_valid():
    with pm.Model() as model:
        exact = chain()
        y, top, z = model["y"], model["top"], model["z"]
        down = {top: (y / 3, np.sqrt(2 / 3)), z: ((top + y) / 2, np.sqrt(0.5))}
        up = {z: (2 * y / 3, np.sqrt(2 / 3)), top: (z / 2, np.sqrt(0.5))}
        down, up = ({key: pm.Normal.dist(*x) for key, x in q.items()} for q in (down, up))
        for q, form in ((down, "analytic"), (up, "monte_carlo")):
            approx = fit(0, local_rv=q)
            assert approx.kl_forms == {"top": "analytic", "z": form}
            assert_mean(approx.elbo(n_samples=1000)["elbo"] - exact, 0)
            np.testing.assert_allclose(approx.elbo(kl="monte_carlo")["elbo"], exact, rtol=1e-5)
        with pytest.raises(ValueError, match="KL of 'z' has no valid closed form"):
            fit(1, local_rv=up, objective=pv.ELBO(kl="analytic"))


@pytest.mark.slow
def test_automatic_encoders_follow_a_hierarchy():
    with pm.Model():
        exact = chain()
        elbo = fit(2000).elbo(kl="monte_carlo", n_samples=100)["elbo"]
    assert 0 < exact.mean() - elbo.mean() < 0.02


@pytest.mark.slow
def test_mixture_prior_learns_the_clusters(rng):
    y = rng.normal(np.where(rng.random(400) < 0.3, -3, 2), 0.6)[:, None]
    with pm.Model():
        pm.Normal("obs", pv.priors.mixture("z", 2, shape=(400, 1)), 0.4, observed=y)
        approx = fit(4000)
    w, mu, sigma = (
        approx.point_estimates[f"z_{x}"].ravel() for x in ("weights", "means", "sigmas")
    )
    np.testing.assert_allclose(np.sort(mu), [y[y < 0].mean(), y[y > 0].mean()], atol=0.05)
    exact = logsumexp(stats.norm.logpdf(y, mu, np.hypot(sigma, 0.4)), b=w, axis=1)
    assert np.abs(approx.log_evidence()["log_evidence"] - exact).mean() < 0.01
    assert (approx.generate(2000)["obs"] < 0).mean() == pytest.approx((y < 0).mean(), abs=0.04)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 600])
def test_vamp_prior_is_the_mean_of_q_at_its_inputs(count, rng):
    y, inputs = rng.normal(size=(20, 2)), rng.normal(size=(count, 2))

    def encoder(x):
        return 0.5 * x, pt.ones_like(x)

    with pm.Model():
        x = pm.Data("x", y)
        z = pv.priors.vamp("z", encoder, inputs, shape=x.shape)
        pm.Normal("obs", z, 1, observed=x)
        approx = fit(50, local_rv={z: encoder(x)})
    learned = approx.point_estimates["z_pseudo_inputs"]
    assert not np.allclose(learned, inputs)
    parts = stats.norm.logpdf(y[:, None], 0.5 * learned, np.hypot(np.log1p(np.e), 1)).sum(axis=-1)
    evidence = approx.log_evidence(n_samples=10_000)["log_evidence"]
    np.testing.assert_allclose(evidence, logsumexp(parts, axis=1) - np.log(count), atol=0.05)
