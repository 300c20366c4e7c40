"""A linear mixed model in long format, whose answers have closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

BETA, SIGMA = np.array([1.0, -0.5]), 0.4
CHOL = np.array([[1.0, 0.0], [0.3, 0.5]])


def visits(sizes, seed=0):
    """Shuffled observations of groups of these sizes."""
    rng = np.random.default_rng(seed)
    idx = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    t = rng.uniform(0, 3, len(idx))
    effects = BETA + rng.normal(size=(len(sizes), 2)) @ CHOL.T
    y = effects[idx, 0] + effects[idx, 1] * t + SIGMA * rng.normal(size=len(idx))
    return pd.DataFrame({"idx": idx, "t": t, "y": y})


def exact(frame, labels=None):
    """For each group: the mean and covariance of its effects, and its log evidence."""
    prior, found = CHOL @ CHOL.T, []
    for label in np.unique(frame.idx) if labels is None else labels:
        own = frame[(frame.idx == label) & frame.y.notna()]
        x, y = np.c_[np.ones(len(own)), own.t], own.y.to_numpy()
        cov = np.linalg.inv(np.linalg.inv(prior) + x.T @ x / SIGMA**2)
        marginal = x @ prior @ x.T + SIGMA**2 * np.eye(len(own))
        evidence = stats.multivariate_normal.logpdf(y, x @ BETA, marginal) if len(own) else 0.0
        found.append((cov @ x.T @ (y - x @ BETA) / SIGMA**2, cov, evidence))
    return [np.array(part) for part in zip(*found)]


def model(frame, n_groups, beta=lambda: BETA):
    """Not centred, so that the effects are a Deterministic."""
    coords = {"patient": [f"p{i:03}" for i in range(n_groups)], "effect": ["level", "slope"]}
    with pm.Model(coords=coords | {"visit": frame.index}) as declared:
        idx, t = (pm.Data(name, frame[name].to_numpy(), dims="visit") for name in ("idx", "t"))
        z = pm.Normal("z", dims=("patient", "effect"))
        u = pm.Deterministic("u", z @ CHOL.T, dims=("patient", "effect"))
        both = (beta() + u)[idx]
        mean = pm.Deterministic("mean", both[:, 0] + both[:, 1] * t, dims="visit")
        pm.Normal("y", mean, SIGMA, observed=frame.y.to_numpy(), dims="visit")
    return declared
