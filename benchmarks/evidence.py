"""`log_evidence` behind deep decoders: ``python -m benchmarks.evidence [NAME ...]``.

Each model is trained once into ``--folder``. Each way of scoring it then runs in a new process, and
is timed from the call, with its compiling.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pymc as pm

import pm_vae as pv
from benchmarks import likelihoods, pbmc
from benchmarks.timing import in_new_process
from pm_vae._anneal import annealing, weights
from pm_vae._api.approximation import fit_of
from pm_vae._results.climbing import Climber
from pm_vae._results.diagnosis.sandwich import sandwich

# The long run takes this many times the steps of a first annealing run, on so many rows.
_LONGER, _ROWS_OF_THE_LONG_RUN = 100, {"burda": 32, "grey": 64, "cells": 4}


def _burda() -> tuple[dict, np.ndarray]:
    images = pv.datasets.mnist()
    options = {"data": pv.Binarized(images.x_train.reshape(-1, 784)), "batch_size": 256}
    test = np.random.default_rng(0).binomial(1, images.x_test.reshape(-1, 784)[::10] / 255)
    return likelihoods.burda(0) | options | {"epochs": 20}, test


def _grey() -> tuple[dict, np.ndarray]:
    """Images of 14 × 14 pixels with Gaussian noise, whose posteriors are sharp."""
    images = pv.datasets.mnist()
    train, test = (
        x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) / 255
        for x in (images.x_train[::10], images.x_test[::10])
    )
    with pm.Model() as model:
        x = pm.Data("x", train)
        mean = pv.nets.MLP([128, 196])(pm.Normal("z", shape=(x.shape[0], 16)))
        pm.Normal("obs", mean, pv.param("sigma", 0.2, "positive"), observed=x)
    return {"model": model}, test


def _cells() -> tuple[dict, object]:
    train, test = pbmc.split()
    return {"model": pv.models.count_vae(train)}, test


MODELS: dict[str, Callable[[], tuple[dict, object]]] = {
    "burda": _burda,
    "grey": _grey,
    "cells": _cells,
}


def train(name: str, path: Path) -> None:
    pv.fit(**MODELS[name]()[0], random_seed=1, progressbar=False).save(path)


def _loaded(name: str, path: Path, n_rows: int) -> tuple[pv.AmortizedApproximation, object]:
    options, test = MODELS[name]()
    guides = {"local_rv": options["local_rv"]} if "local_rv" in options else {}
    return pv.load(path, options["model"], **guides), test[:n_rows]


def score(name: str, path: Path, n_rows: int, method: str) -> np.ndarray:
    approx, test = _loaded(name, path, n_rows)
    start = time.perf_counter()
    found = approx.log_evidence(test, 5000 if method == "importance" else 1000, method=method)
    seconds, rungs = time.perf_counter() - start, np.bincount(found["rung"], minlength=4)[1:]
    print(
        f"{name}, {method}: {found['log_evidence'].mean():.3f} in {seconds:.1f} s, "
        f"mcse {found['mcse'].mean():.2f}, rows by rung {rungs}, "
        f"{found['reliable'].mean():.0%} reliable",
        flush=True,
    )
    return np.array([found["log_evidence"], found["mcse"]])


def long_run(name: str, path: Path) -> np.ndarray:
    approx, test = _loaded(name, path, _ROWS_OF_THE_LONG_RUN[name])
    fit = fit_of(approx)
    rows, effort = fit.rows(test), Climber(fit, frozenset(), 2).effort
    climber = Climber(fit, rows.missing, 2, replace(effort, runs=0))
    (climb,) = climber(rows, np.arange(len(rows)))
    given = (climb.densities, climb.found.q, climb.angles, effort.chains, _LONGER * effort.steps)
    found = weights.of_chains(annealing.annealed(*given).log_weights)
    bounds = sandwich(fit, fit.rows(_loaded(name, path, 100)[1]), 3)
    if not isinstance(bounds, str):
        print(f"{name}, sandwich: {bounds.width:.3f} ± {bounds.error:.3f}", flush=True)
    return np.array([found.log_integral, found.error])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    for name in options.names:
        path = options.folder / f"evidence_{name}.npz"
        if not path.exists():
            in_new_process(train, name, path)
        found = {
            x: in_new_process(score, name, path, options.rows, x) for x in ("importance", "auto")
        }
        truth, own_error = in_new_process(long_run, name, path)
        for method, (evidence, error) in found.items():
            off, error = evidence[: len(truth)] - truth, np.hypot(error[: len(truth)], own_error)
            print(
                f"{name}, {method} less the long run: {off.mean():+.3f} ± "
                f"{off.std() / len(off) ** 0.5:.3f}, "
                f"{np.mean(abs(off) < 2 * error):.0%} within two errors",
                flush=True,
            )


if __name__ == "__main__":
    main()
