"""Chains in each row: ``python -m benchmarks.sequences kalman chorales steps``."""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
from scipy import optimize

import pm_vae as pv
from benchmarks.timing import alternate, report

TRUTH = {"rho": 0.9, "sigma": 0.5, "noise": 1.0}
N_SERIES = 500
AHEAD = 10
LOWEST_NOTE = 21
LATENT = 64


def simulated(rng: np.random.Generator, n_steps: int) -> np.ndarray:
    z = rng.normal(size=(N_SERIES, n_steps))
    for step in range(1, n_steps):
        z[:, step] = TRUTH["rho"] * z[:, step - 1] + TRUTH["sigma"] * z[:, step]
    return rng.normal(z, TRUTH["noise"])


def filtered(y: np.ndarray, rho: float, sigma: float, noise: float) -> np.ndarray:
    """Each series' log-likelihood, by a Kalman filter."""
    mean, variance, total = np.zeros(len(y)), np.ones(len(y)), np.zeros(len(y))
    for x in y.T:
        is_seen, spread = ~np.isnan(x), variance + noise**2
        error = np.where(is_seen, x - mean, 0)
        total -= is_seen * (np.log(2 * np.pi * spread) + error**2 / spread) / 2
        gain = is_seen * variance / spread
        mean, variance = rho * (mean + gain * error), rho**2 * (1 - gain) * variance + sigma**2
    return total


def maximum_likelihood(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimates and their standard errors."""

    def loss(values: np.ndarray) -> float:
        return -filtered(y, *values).sum()

    best = optimize.minimize(loss, list(TRUTH.values()), method="Nelder-Mead", tol=1e-7).x
    curvature = optimize.approx_fprime(best, lambda x: optimize.approx_fprime(x, loss, 1e-4), 1e-4)
    return best, np.sqrt(np.diag(np.linalg.inv(curvature)))


def noisy_ar(y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        held = pv.Data("y", y, ("person", "week"))
        rho, sigma = pv.param("rho", [0.5]), pv.param("sigma", 1.0, "positive")
        z = pm.AR("z", rho, sigma, init_dist=pm.Normal.dist(), dims=("person", "week"))
        noise = pv.param("noise", 0.5, "positive")
        pm.Normal("obs", z, noise, observed=held, dims=("person", "week"))
    return model


def kalman() -> None:
    for seed in (1, 2, 3):
        rng = np.random.default_rng(seed)
        lengths = np.r_[5, 500, np.round(5 * 100 ** rng.random(N_SERIES - 2))].astype(int)
        whole = simulated(rng, 500 + AHEAD)
        y = np.where(np.arange(500) < lengths[:, None], whole[:, :500], np.nan)
        start = time.perf_counter()
        best, errors = maximum_likelihood(y)
        by_filter, start = time.perf_counter() - start, time.perf_counter()
        approx = pv.fit(model=noisy_ar(y), random_seed=seed, progressbar=False)
        seconds = time.perf_counter() - start
        found = np.hstack([approx.point_estimates[name] for name in TRUTH])
        evidence = approx.log_evidence().log_evidence.to_numpy()
        draws = approx.forecast(None, AHEAD).obs
        low, high = draws.quantile([0.05, 0.95], "draw").to_numpy()
        later = np.take_along_axis(whole, lengths[:, None] + np.arange(AHEAD), axis=1)
        print(
            f"seed {seed}: {seconds:.0f} s, and {by_filter:.1f} s by the filter; "
            f"{np.abs((found - best) / errors).max():.2f} standard errors; evidence off by "
            f"{np.abs(evidence - filtered(y, *found)).max():.1e}, and by "
            f"{np.abs(evidence - filtered(y, *best)).max():.3f} from that at the maximum; "
            f"90% forecasts cover {np.mean((low < later) & (later < high)):.3f}",
            flush=True,
        )


def piano_rolls(split: str) -> list[np.ndarray]:
    path = Path(os.environ["PM_VAE_DATA"], "jsb_chorales.json")
    rolls = []
    for chords in json.loads(path.read_text())[split]:
        rolls.append(np.zeros((len(chords), 88)))
        for step, notes in enumerate(chords):
            rolls[-1][step, np.array(notes, int) - LOWEST_NOTE] = 1
    return rolls


def chorales() -> None:
    """The settings were chosen on the validation chorales."""
    start = time.perf_counter()
    approx = pv.fit(
        8000,
        model=pv.models.sequence_vae(piano_rolls("train"), LATENT, dropout=0.2),
        obj_optimizer=pv.SOAP(0.015, weight_decay=0.08),
        objective=pv.ELBO(beta=pv.Warmup(6000, start=0.2)),
        batch_size=16,
        random_seed=1,
        progressbar=False,
    )
    print(f"{time.perf_counter() - start:.0f} s", flush=True)
    for split in ("train", "valid", "test"):
        rolls = piano_rolls(split)
        bound = -float(approx.elbo(rolls, 20).elbo.sum()) / sum(map(len, rolls))
        print(f"{split}: bound {bound:.3f}", flush=True)
    evidence = approx.log_evidence(rolls, 500, method="importance").log_evidence
    print(f"test: {-float(evidence.sum()) / sum(map(len, rolls)):.3f} by importance sampling")


def steps() -> None:
    """Both libraries take 16 chorales of 48 steps, with Adam."""
    from benchmarks.peers.markov_in_numpyro import Peer

    rolls = np.array([x[:48] for x in piano_rolls("train") if len(x) >= 48])
    options = {"batch_size": 16, "obj_optimizer": pv.Adam(), "objective": pv.ELBO()}
    model = pv.models.sequence_vae(rolls, LATENT)
    approx = pv.fit(50, model=model, random_seed=1, progressbar=False, **options)
    peer = Peer(rolls, LATENT, 16)
    runs = {"pm_vae": partial(approx.refine, 100, False), "numpyro": partial(peer.run, 100)}
    report("a step", {name: 10 * x for name, x in alternate(runs, 5).items()}, "ms")


def main() -> None:
    tasks = {"kalman": kalman, "chorales": chorales, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=tasks)
    for name in parser.parse_args().names:
        tasks[name]()


if __name__ == "__main__":
    main()
