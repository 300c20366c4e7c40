"""Models with a chain in each row, as PyMC's users write them, and their closed forms."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import collect_default_updates
from scipy import stats

import pm_vae as pv


def scanned(step, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return pytensor.scan(step, **options)[0]


def covariance_of_ar(n_steps, rhos, sigma, first=1.0):
    """The first steps, as many as there are coefficients, are independent."""
    order, rows = len(rhos), np.eye(n_steps)
    for lag, rho in enumerate(rhos, start=1):
        rows[order:] -= rho * np.eye(n_steps, k=-lag)[order:]
    root = np.linalg.inv(rows) * np.where(np.arange(n_steps) < order, first, sigma)
    return root @ root.T


def padded(y, lengths):
    is_kept = np.arange(y.shape[1]) < np.asarray(lengths)[:, None]
    return np.where(is_kept.reshape(is_kept.shape + (1,) * (y.ndim - 2)), y, np.nan)


def log_likelihoods(y, covariance, mean=0.0):
    """Of the cells that each series has."""
    found = []
    for row in (y - mean).reshape(len(y), -1):
        seen = np.flatnonzero(~np.isnan(row))
        own = covariance[np.ix_(seen, seen)]
        found.append(stats.multivariate_normal(cov=own).logpdf(row[seen]) if len(seen) else 0.0)
    return np.array(found)


def given(row, covariance, across, prior):
    """The means and sds of some values, given the cells that a series has."""
    seen = np.flatnonzero(~np.isnan(row))
    gain = across[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    return gain @ row[seen], np.sqrt(np.diag(prior - gain @ across[:, seen].T))


def noisy_ar(y, rho=0.9, sigma=0.5, noise=1.0):
    with pm.Model() as model:
        held = pv.Data("y", y, ("person", "week"))
        z = pm.AR(
            "z",
            rho=pv.param("rho", [rho]),
            sigma=pv.param("sigma", sigma, "positive"),
            init_dist=pm.Normal.dist(),
            dims=("person", "week"),
        )
        noise = pv.param("noise", noise, "positive")
        pm.Normal("obs", z, noise, observed=held, dims=("person", "week"))
    return model


def covariance_of_noisy_ar(n_steps, rho=0.9, sigma=0.5, noise=1.0):
    return covariance_of_ar(n_steps, [rho], sigma) + noise**2 * np.eye(n_steps)


def simulated(rng, n_rows, n_steps):
    return rng.multivariate_normal(np.zeros(n_steps), covariance_of_noisy_ar(n_steps), n_rows)


def _walk(shape):
    z = pm.GaussianRandomWalk("z", 0, 0.5, init_dist=pm.Normal.dist(), shape=shape)
    return z, lambda n: covariance_of_ar(n, [1.0], 0.5)


def _second_order(shape):
    z = pm.AR("z", [0.5, 0.3], 0.5, init_dist=pm.Normal.dist(shape=2), shape=shape)
    return z, lambda n: covariance_of_ar(n, [0.5, 0.3], 0.5)


def _first_order(shape, name="z"):
    return pm.AR(name, [0.9], 0.5, init_dist=pm.Normal.dist(), shape=shape)


def _with_a_level(shape):
    level = pm.Normal("level", 0, 2, shape=shape[0])
    return level[:, None] + _first_order(shape), lambda n: 4 + covariance_of_ar(n, [0.9], 0.5)


def _two_chains(shape):
    walk, of_walk = _walk(shape)
    z = walk + _first_order(shape, "cycle")
    return z, lambda n: of_walk(n) + covariance_of_ar(n, [0.9], 0.5)


def _lagged(shape):
    z = _first_order(shape)
    before = pt.concatenate([pt.zeros_like(z[:, :1]), z[:, :-1]], axis=1)

    def covariance(n):
        mixing = np.eye(n) + 0.6 * np.eye(n, k=-1)
        return mixing @ covariance_of_ar(n, [0.9], 0.5) @ mixing.T

    return z + 0.6 * before, covariance


def _by_scan(shape):
    def dist(start, rho, size):
        def step(z, rho):
            following = rho * z + 0.5 * pm.Normal.dist(shape=z.shape)
            return following, collect_default_updates([following])

        return scanned(step, outputs_info=[start], non_sequences=[rho], n_steps=shape[1]).T

    z = pm.CustomDist("z", pm.Normal("start", shape=shape[0]), 0.9, dist=dist, shape=shape)
    return z, lambda n: covariance_of_ar(n + 1, [0.9], 0.5)[1:, 1:]


def _with_a_trend(shape):
    slope = _first_order(shape, "slope")
    z = pv.distributions.MarkovChain(
        "z",
        pt.zeros(shape[0]),
        lambda z, slope: pm.Normal.dist(z + slope, 0.3),
        shape[1],
        sequences=[slope],
    )
    return (
        z,
        lambda n: np.tri(n) @ (covariance_of_ar(n, [0.9], 0.5) + 0.09 * np.eye(n)) @ np.tri(n).T,
    )


def _seasonal(shape):
    sizes = 1 + 0.5 * pt.sin(pt.arange(shape[1]))

    def covariance(n):
        own = 1 + 0.5 * np.sin(np.arange(n))
        return np.outer(own, own) * covariance_of_ar(n, [0.9], 0.5)

    return sizes * _first_order(shape), covariance


# Each gives a signal of some shape, and its covariance at any length.
SIGNALS = {
    "random walk": _walk,
    "second order": _second_order,
    "a level for each series": _with_a_level,
    "two chains": _two_chains,
    "a lagged state": _lagged,
    "scan": _by_scan,
    "local linear trend": _with_a_trend,
    "a function of time": _seasonal,
}


def linear(name, y):
    """The model, and the covariance of its observations at any length."""
    with pm.Model() as model:
        held = pv.Data("y", y)
        signal, covariance = SIGNALS[name]((held.shape[0], y.shape[1]))
        pm.Normal("obs", signal, pv.param("noise", 0.7, "positive"), observed=held)
    return model, lambda n: covariance(n) + 0.49 * np.eye(n)
