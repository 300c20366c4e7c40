"""The default fit beside the best fixed length: ``python -m benchmarks.stopping [NAME ...]``.

Each fit is scored by the evidence of test rows. The fixed lengths are a factor of three apart.
"""

import argparse
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from sklearn import datasets
from sklearn.covariance import LedoitWolf
from sklearn.feature_extraction.text import CountVectorizer

import pm_vae as pv
from benchmarks import pbmc

TEST_ROWS = 200


class Task(NamedTuple):
    model: Callable[[], pm.Model]
    test: object
    # The test rows' mean log-likelihood under independent columns, and under a shrunk Gaussian.
    independent: float
    lengths: tuple[int, ...]
    gaussian: float = np.nan


def normal(x: np.ndarray, n_rows: int, lengths: tuple[int, ...]) -> Task:
    x = np.random.default_rng(0).permutation(x)
    train, test = x[:n_rows], x[n_rows : n_rows + TEST_ROWS]
    mean, sd = train.mean(axis=0), train.std(axis=0)
    shrunk = LedoitWolf().fit((train - mean) / sd).score((test - mean) / sd) - np.log(sd).sum()
    independent = stats.norm(mean, sd).logpdf(test).sum(axis=1).mean()
    return Task(
        lambda: pv.models.vae(train, likelihood="normal"), test, independent, lengths, shrunk
    )


def binary(train: np.ndarray, test: np.ndarray, latent: int, lengths: tuple[int, ...]) -> Task:
    train, test = (x.reshape(len(x), -1) > 127 for x in (train, test[:TEST_ROWS]))
    p = (train.sum(axis=0) + 0.5) / (len(train) + 1)
    independent = stats.bernoulli.logpmf(test, p).sum(axis=1).mean()
    return Task(lambda: pv.models.vae(train, latent), test, independent, lengths)


def wine() -> Task:
    return normal(datasets.load_wine().data, 100, (150, 450, 1350, 4050))


def cancer() -> Task:
    return normal(datasets.load_breast_cancer().data, 200, (150, 450, 1350, 4050))


def digits() -> Task:
    images = pv.datasets.digits()
    return binary(images.x_train, images.x_test, 10, (450, 1350, 4050, 12150))


def sheet() -> Task:
    """A curved sheet in ten columns, with little noise."""
    rng = np.random.default_rng(0)
    sheet = datasets.make_s_curve(1200, random_state=0)[0]
    x = np.tanh(sheet @ rng.normal(0, 0.7, (3, 10))) + rng.normal(0, 0.03, (1200, 10))
    return normal(x, 1000, (4050, 12150, 36450))


def moons() -> Task:
    return normal(
        datasets.make_moons(1200, noise=0.05, random_state=0)[0], 1000, (4050, 12150, 36450)
    )


def diabetes() -> Task:
    """Its measurements and its outcome, without the patient's sex."""
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return normal(np.c_[np.delete(x, 1, axis=1), y], 242, (150, 450, 1350, 4050))


def factors() -> Task:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 6)) @ rng.normal(size=(6, 40)) + rng.normal(size=(700, 40))
    return normal(x, 500, (150, 450, 1350, 4050))


def news() -> Task:
    path = Path(os.environ["PM_VAE_DATA"], "bbc_news_corpus.tsv")
    tokens = pd.read_csv(path, sep="\t", header=None)[0].sample(frac=1, random_state=0)
    words = CountVectorizer(analyzer=str.split, max_features=500).fit_transform(tokens).toarray()
    test, train = words[:TEST_ROWS], words[TEST_ROWS:]
    independent = stats.poisson.logpmf(test, train.mean(axis=0)).sum(axis=1).mean()
    model = lambda: pv.models.vae(train, likelihood="poisson")  # noqa: E731
    return Task(model, test, independent, (450, 1350, 4050))


def cells() -> Task:
    """The 500 most variable genes. Independent columns are the model before its first step."""
    train, test = (x[:, :500].copy() for x in pbmc.split())
    counts, held = train.X.toarray(), test.X.toarray()[:TEST_ROWS]
    means = held.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    expected = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    sizes = np.geomspace(0.01, 1000, 26)
    fits = [stats.nbinom.logpmf(counts, r, r / (r + expected)).sum(axis=0) for r in sizes]
    best = sizes[np.argmax(fits, axis=0)]
    independent = stats.nbinom.logpmf(held, best, best / (best + means)).sum(axis=1).mean()
    model = lambda: pv.models.count_vae(train)  # noqa: E731
    return Task(model, test[:TEST_ROWS].copy(), independent, (450, 1350, 4050))


def chords() -> Task:
    """The notes that sound at each step of Bach's chorales."""
    pieces = json.loads(Path(os.environ["PM_VAE_DATA"], "jsb_chorales.json").read_text())
    train, test = (
        np.array([np.isin(np.arange(21, 109), chord) for piece in pieces[part] for chord in piece])
        for part in ("train", "test")
    )
    test = np.random.default_rng(0).permutation(test)
    return binary(255 * train, 255 * test, 10, (1350, 4050, 12150))


def mnist() -> Task:
    images = pv.datasets.mnist()
    return binary(images.x_train, images.x_test, 20, (5000, 15000, 45000))


# The rule's numbers were chosen on the first five.
TASKS = {
    task.__name__: task
    for task in (
        wine,
        cancer,
        digits,
        sheet,
        moons,
        diabetes,
        factors,
        news,
        cells,
        chords,
        mnist,
    )
}


def run(task: Task, n: int | None, seed: int) -> tuple[float, float, int]:
    """The evidence, the seconds of the fit with compiling, and its steps."""
    start = time.perf_counter()
    approx = pv.fit(n, model=task.model(), random_seed=seed, progressbar=False)
    seconds = time.perf_counter() - start
    return float(approx.log_evidence(task.test)["log_evidence"].mean()), seconds, len(approx.hist)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)
    seeds = range(1, options.seeds + 1)
    for name in options.names:
        task = TASKS[name]()
        # The first fit of a process also pays for imports.
        pv.fit(1, model=task.model(), progressbar=False)
        runs = {n: np.array([run(task, n, seed) for seed in seeds]) for n in (None, *task.lengths)}
        best = max(task.lengths, key=lambda n: runs[n][:, 0].mean())
        ours, fixed = runs[None].mean(axis=0), runs[best].mean(axis=0)
        allowed = max(0.2, 0.02 * (fixed[0] - task.independent))
        print(
            f"{name}: independent {task.independent:.2f}, Gaussian {task.gaussian:.2f}; "
            f"default {ours[0]:.2f} {runs[None][:, 0].round(2)} in {ours[1]:.1f} s, "
            f"{runs[None][:, 2].astype(int)} steps; best fixed {fixed[0]:.2f} in {fixed[1]:.1f} s, "
            f"{best} steps; short by {fixed[0] - ours[0]:.2f} of {allowed:.2f}, "
            f"time ratio {ours[1] / fixed[1]:.2f}; "
            f"all {[round(float(runs[n][:, 0].mean()), 2) for n in task.lengths]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
