"""Models whose answers are known without pm_vae, and short ways to fit them."""

import numpy as np
import pymc as pm
from scipy import stats

import pm_vae as pv
from pm_vae._api.approximation import fit_of
from pm_vae._results.diagnosis.variance import estimates


def fit(n=None, **options):
    return pv.fit(n, **{"random_seed": 1, "progressbar": False, **options})


def frozen(n, **options):
    """Steps that leave the weights where they start."""
    return fit(n, obj_optimizer=pm.sgd(learning_rate=0.0), **options)


def rho(sigma):
    return np.log(np.expm1(sigma))


def gradients(approx, objective, count, batch_size=None):
    """`count` estimates of the gradient of the objective per row, by parameter."""
    whole = fit_of(approx)
    size = batch_size or whole.settings.batch_size
    found = [slopes for _, slopes in estimates(whole, objective, whole.split.train, size, count, 0)]
    return {name: -np.array([slopes[name] for slopes in found]) for name in found[0]}


def slope(function, at, step=1e-5):
    at = np.asarray(at, float)
    moves = step * np.eye(at.size).reshape(-1, *at.shape)
    differences = [function(at + move) - function(at - move) for move in moves]
    return np.reshape(differences, at.shape) / (2 * step)


def assert_mean(draws, expected, slack=1e-4):
    """The mean over the first axis is within 4.5 standard errors."""
    draws = np.asarray(draws, float)
    error = draws.std(axis=0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected), 4.5 * error + slack)


class LinearGaussian:
    """x = z W + b + noise. Orthogonal rows of W make the posterior diagonal."""

    sigma = 0.6

    def __init__(self, n=200, correlated=False):
        rng = np.random.default_rng(0)
        self.w = np.linalg.qr(rng.normal(size=(5, 2)))[0].T * [[2.0], [1.0]]
        if correlated:
            self.w = np.array([[1, 0], [0.9, 0.5]]) @ self.w
        self.b = rng.normal(size=5)
        self.x = rng.normal(size=(n, 2)) @ self.w + self.b + self.sigma * rng.normal(size=(n, 5))
        self.cov = np.linalg.inv(np.eye(2) + self.w @ self.w.T / self.sigma**2)
        self.gain = self.w.T @ self.cov / self.sigma**2
        self.sd = np.sqrt(np.diag(self.cov))
        self.marginal_cov = self.w.T @ self.w + self.sigma**2 * np.eye(5)
        self.evidence = stats.multivariate_normal(self.b, self.marginal_cov).logpdf(self.x)

    def mean(self, x):
        return (x - self.b) @ self.gain

    def model(self):
        with pm.Model() as model:
            x = pm.Data("x", self.x)
            z = pm.Normal("z", 0, 1, shape=(x.shape[0], 2))
            pm.Normal("obs", z @ self.w + self.b, self.sigma, observed=x)
        return model

    def with_q(self, shift=0.0, widen=1.0):
        """Options of a fit whose q is the posterior, moved and widened."""
        model = self.model()
        mu = self.mean(model["x"]) + pv.param("shift", np.full(2, shift))
        sigma = self.sd * pv.param("widen", widen)
        return {"model": model, "local_rv": {"z": pm.Normal.dist(mu, sigma)}}

    def kl(self, shift, widen):
        """Of that q from the posterior."""
        return np.sum(0.5 * (widen**2 + (shift / self.sd) ** 2 - 1) - np.log(widen))


class Hierarchy:
    """mu ~ N(0, 2), z ~ N(mu, 1), y ~ N(z, 0.5)."""

    def __init__(self, n=100):
        self.y = np.random.default_rng(0).normal(3, np.sqrt(1.25), n)
        self.sd = (1 / 4 + n / 1.25) ** -0.5
        self.mean = self.y.sum() / 1.25 * self.sd**2

    def model(self):
        with pm.Model(coords={"unit": [f"u{i}" for i in range(len(self.y))]}) as model:
            mu = pm.Normal("mu", 0, 2)
            z = pm.Normal("z", mu, 1, dims="unit")
            pm.Deterministic("effect", z - mu, dims="unit")
            pm.Normal("obs", z, 0.5, observed=pm.Data("y", self.y, dims="unit"), dims="unit")
        return model


def small_vae(x, likelihood="normal"):
    """A model with a network, declared on two rows, for `data=` to fill."""
    with pm.Model() as model:
        held = pm.Data("x", np.zeros((2, np.shape(x)[1])))
        z = pm.Normal("z", 0, 1, shape=(held.shape[0], 2))
        out = pv.nets.MLP([8, np.shape(x)[1]])(z)
        if likelihood == "normal":
            pm.Normal("obs", out, pv.param("sigma", 1.0, "positive"), observed=held)
        elif likelihood == "poisson":
            pm.Poisson("obs", pm.math.exp(out), observed=held)
        else:
            pm.Bernoulli("obs", logit_p=out, observed=held)
    return model


def assert_same_fit(a, b, tolerance=0.0):
    np.testing.assert_allclose(a.hist, b.hist, rtol=tolerance)
    for left, right in zip(a.params, b.params, strict=True):
        np.testing.assert_allclose(left.get_value(), right.get_value(), rtol=0, atol=tolerance)


def assert_evidence(approx, exact, data=None, n_samples=2000):
    """Each row is within five of its own standard errors, and those are small."""
    found = approx.log_evidence(data, n_samples)
    assert found["mcse"].mean() < 0.02
    np.testing.assert_array_less(np.abs(found["log_evidence"] - exact), 5 * found["mcse"] + 0.005)
