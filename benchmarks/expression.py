"""Planted changes and planted batches in PBMC: ``python -m benchmarks.expression [NAME ...]``."""

import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import pm_vae as pv

GENES = 500
# In a type of cell, a gene with fewer counts in all has no mean to compare with.
FEWEST_COUNTS = 50
# The defaults were chosen on the first.
MIXES = {
    "lymphocytes": ["CD56+ NK", "CD19+ B", "CD8+ Cytotoxic T"],
    "others": ["CD34+", "CD14+ Monocyte", "CD4+/CD45RO+ Memory"],
}


def cells(kinds: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The counts of the most expressed genes, and each cell's position in `kinds`."""
    folder = Path(os.environ["PM_VAE_DATA"])
    kind = pd.Index(kinds).get_indexer(pd.read_csv(folder / "pbmc_facs_cells.csv").celltype)
    counts = sparse.load_npz(folder / "pbmc_facs_counts.npz").tocsr()[kind >= 0]
    genes = np.argsort(-np.asarray(counts.sum(axis=0)).ravel())[:GENES]
    return counts[:, genes].toarray().astype(int), kind[kind >= 0]


def fitted(counts: np.ndarray, seed: int, **options: object) -> pv.AmortizedApproximation:
    return pv.fit(model=pv.models.count_vae(counts, **options), random_seed=seed, progressbar=False)


def shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=1, keepdims=True)


def changes(kinds: list[str], seed: int) -> dict[str, float]:
    """Halves of the first type. Each of 40 genes keeps a half to a quarter of its counts in one."""
    (counts, kind), rng = cells(kinds), np.random.default_rng(seed)
    halves = np.array_split(rng.permutation(np.flatnonzero(kind == 0)), 2)
    genes = rng.choice(np.flatnonzero(counts[kind == 0].mean(axis=0) > 1), 40, replace=False)
    planted, truth = counts.copy(), np.zeros(GENES)
    truth[genes] = rng.uniform(1, 2, len(genes)) * np.resize([1, -1], len(genes))
    for half, sign in zip(halves, (1, -1)):
        planted[half] = rng.binomial(counts[half], np.minimum(2 ** (sign * truth), 1))
    approx = fitted(planted, seed)
    found = pv.cells.differential_expression(approx, *halves)
    is_called, errors = found.probability > 0.5, found.log2_fold_change[genes] / truth[genes] - 1
    others = np.array_split(rng.permutation(np.flatnonzero(kind == 1)), 2)
    unchanged = pv.cells.differential_expression(approx, *others)
    return {
        "found": is_called[genes].mean(),
        "false discoveries": np.mean(truth[is_called] == 0),
        "mean error of size": errors.mean(),
        "sizes within 20%": np.mean(np.abs(errors) < 0.2),
        "calls between random halves": np.sum(unchanged.probability > 0.5),
    }


def _moved(
    counts: np.ndarray, clean: np.ndarray, kind: np.ndarray, is_first: np.ndarray, seed: int
) -> float:
    """In the worst type, the share of genes whose mean is over 0.5 in log2 from the clean one."""
    approx = fitted(counts, seed, batch=is_first)
    found = pv.cells.normalized_expression(approx, total=1, like=is_first).to_numpy()
    worst = 0.0
    for own in (kind == k for k in np.unique(kind)):
        genes = clean[own].sum(axis=0) >= FEWEST_COUNTS
        ratios = found[own].mean(axis=0)[genes] / shares(clean)[own].mean(axis=0)[genes]
        worst = max(worst, np.mean(np.abs(np.log2(ratios)) > 0.5))
    return worst


def batches(kinds: list[str], seed: int) -> dict[str, float]:
    """The first batch has 10% of one type and 90% of another. The second may lose up to 80%."""
    (clean, kind), rng = cells(kinds), np.random.default_rng(seed)
    is_first = rng.random(len(kind)) < np.array([0.1, 0.9, 0.5])[kind]
    thinned = np.where(is_first[:, None], clean, rng.binomial(clean, rng.uniform(0.2, 1, GENES)))
    genes = clean[kind == 0].sum(axis=0) >= FEWEST_COUNTS
    now, before = (shares(x)[kind == 0].mean(axis=0)[genes] for x in (thinned, clean))
    return {
        "moved without an effect": _moved(clean, clean, kind, is_first, seed),
        "off with an effect, in the counts": np.mean(np.abs(np.log2(now / before)) > 0.5),
        "off with an effect, after like=": _moved(thinned, clean, kind, is_first, seed),
    }


def main() -> None:
    methods = {method.__name__: method for method in (changes, batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(methods))
    parser.add_argument("--mixes", nargs="*", default=list(MIXES))
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2])
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)
    for name in options.names:
        for mix in options.mixes:
            found = pd.DataFrame([methods[name](MIXES[mix], seed) for seed in options.seeds])
            print(name, mix, found.mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
