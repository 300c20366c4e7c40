"""Default fits without a network, beside maximum likelihood: ``python -m benchmarks.estimates``."""

import argparse
import logging
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from sklearn.datasets import make_blobs
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score

import pm_vae as pv
from tests.test_groups_lme4 import LME4


def timed(seed: int, **options: object) -> tuple[pv.AmortizedApproximation, str]:
    start = time.perf_counter()
    approx = pv.fit(random_seed=seed, progressbar=False, **options)
    return approx, f"{time.perf_counter() - start:.1f} s, {len(approx.hist)} steps"


def mixed(seed: int) -> None:
    for declare, (beta, errors, *_) in LME4.items():
        with pm.Model():
            declare(
                pd.read_csv(Path(os.environ["PM_VAE_DATA"], "mixed", f"{declare.__name__}.csv"))
            )
            approx, cost = timed(seed, group="idx")
        worst = np.max(np.abs(approx.point_estimates["beta"] - beta) / errors)
        print(f"{declare.__name__}: {cost}, worst {worst:.2f} standard errors", flush=True)


def items(seed: int) -> None:
    """The truth is the marginal maximum likelihood that `calibrate` finds."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3000, 1)) * rng.uniform(0.7, 2, 10) + rng.normal(size=10)
    approx, cost = timed(seed, model=pv.models.item_response(rng.logistic(logits) > 0))
    exact = approx.calibrate(progressbar=False)
    worst = max(
        np.max(np.abs(approx.point_estimates[name] - exact.point_estimates[name]) / errors)
        for name, errors in exact.calibration.standard_errors.items()
    )
    print(f"item_response: {cost}, worst {worst:.2f} standard errors", flush=True)


def factors(seed: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 40)) @ rng.normal(size=(40, 100))
    x += rng.normal(size=x.shape) * rng.uniform(0.5, 2, 100)
    approx, cost = timed(seed, model=pv.models.factor_analysis(x, 40))
    found = approx.point_estimates
    cov = found["loadings"].T @ found["loadings"] + np.diag(found["sigma"] ** 2)
    ours = stats.multivariate_normal.logpdf(x, found["mean"], cov).mean()
    start = time.perf_counter()
    theirs = FactorAnalysis(40, svd_method="lapack").fit(x).score(x)
    seconds = time.perf_counter() - start
    print(f"factor_analysis: {cost}, {ours:.3f}; scikit-learn {seconds:.1f} s, {theirs:.3f}")


def blobs(seed: int) -> None:
    x, labels = make_blobs(1000, 10, centers=5, random_state=seed)
    with pm.Model() as written:
        cluster = pm.Categorical("cluster", pm.Dirichlet("shares", np.ones(5)), shape=len(x))
        means = pm.Normal("means", 0, 10, shape=(5, 10))
        pm.Normal("x", means[cluster], pm.HalfNormal("sigma", 5), observed=x)
    built = pv.models.mixture_vae(x, 5, likelihood="normal")
    for name, model in {"hand-written": written, "mixture_vae": built}.items():
        approx, cost = timed(seed, model=model)
        found = approx.encode()["cluster_probs"].to_numpy().argmax(axis=1)
        print(f"{name}: {cost}, Rand index {adjusted_rand_score(labels, found):.3f}", flush=True)


WORK = {work.__name__: work for work in (mixed, items, factors, blobs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORK))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)
    for name in options.names:
        for seed in range(1, options.seeds + 1):
            WORK[name](seed)


if __name__ == "__main__":
    main()
