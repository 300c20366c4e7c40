"""Single cells: ``python -m benchmarks.pbmc [fit|scvi|pca|mapping ...]``.

Each method is scored on a held-out fifth of the cells, by the cell types of their neighbours.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

import pm_vae as pv

Cells = anndata.AnnData


def split() -> tuple[Cells, Cells]:
    """Training and test cells, with the 2,000 genes that vary most among the first."""
    folder = Path(os.environ["PM_VAE_DATA"])
    counts = sparse.csr_matrix(sparse.load_npz(folder / "pbmc_facs_counts.npz"), dtype="float32")
    cells = Cells(counts, pd.read_csv(folder / "pbmc_facs_cells.csv").rename(index=str))
    test, train = np.split(np.random.default_rng(0).permutation(len(cells)), [len(cells) // 5])
    logged = np.log1p(1e4 * counts.toarray() / np.asarray(counts.sum(axis=1), "float64"))
    cells.layers["logged"], genes = logged, np.argsort(-logged[train].var(axis=0))[:2000]
    return cells[train, genes].copy(), cells[test, genes].copy()


def accuracy(embed: object, train: Cells, test: Cells) -> float:
    neighbours = KNeighborsClassifier(15).fit(embed(train), train.obs.celltype.to_numpy())
    return neighbours.score(embed(test), test.obs.celltype.to_numpy())


def latents(approx: pv.AmortizedApproximation) -> object:
    return lambda cells: approx.encode(cells)["z_mean"].to_numpy()


def fit(seed: int) -> dict[str, float]:
    (train, test), start = split(), time.perf_counter()
    approx = pv.fit(model=pv.models.count_vae(train), random_seed=seed, progressbar=False)
    return {
        "seconds": time.perf_counter() - start,
        "ELBO": float(approx.elbo(test)["elbo"].mean()),
        "training ELBO": float(approx.elbo()["elbo"].mean()),
        "accuracy": accuracy(latents(approx), train, test),
    }


def scvi(seed: int) -> dict[str, float]:
    import scvi

    (train, test), scvi.settings.seed, start = split(), seed, time.perf_counter()
    scvi.model.SCVI.setup_anndata(train)
    model = scvi.model.SCVI(train, gene_likelihood="nb")
    model.train(enable_progress_bar=False)
    return {
        "seconds": time.perf_counter() - start,
        "ELBO": np.mean([float(model.get_elbo(test)) for _ in range(10)]),
        "training ELBO": float(model.get_elbo()),
        "accuracy": accuracy(model.get_latent_representation, train, test),
    }


def pca(seed: int) -> dict[str, float]:
    train, test = split()
    axes = PCA(10, random_state=seed).fit(train.layers["logged"])
    return {"accuracy": accuracy(lambda cells: axes.transform(cells.layers["logged"]), train, test)}


def _in_batch(cells: Cells, name: str, rng: np.random.Generator) -> Cells:
    """The data has no batches, so each keeps its own fraction of each gene's counts.

    The old batches keep 20 to 100%. The new one, as from another protocol, keeps 2 to 100%.
    """
    fractions = (
        0.02 ** rng.random(cells.n_vars) if name == "c" else rng.uniform(0.2, 1, cells.n_vars)
    )
    kept = rng.binomial(cells.X.toarray().astype(int), fractions)
    return Cells(sparse.csr_matrix(kept), cells.obs.assign(batch=name), cells.var)


def mapping(seed: int) -> dict[str, float]:
    (train, test), rng = split(), np.random.default_rng(seed)
    old = anndata.concat([_in_batch(train[i::2], name, rng) for i, name in enumerate("ab")])
    new, options = _in_batch(test, "c", rng), {"random_seed": seed, "progressbar": False}
    reference = pv.fit(model=pv.models.count_vae(old, batch="batch"), **options)
    mapped = pv.fit(data=new, start=reference, freeze=True, **options)
    together = pv.fit(
        model=pv.models.count_vae(anndata.concat([old, new]), batch="batch"), **options
    )
    mislabelled = Cells(new.X, new.obs.assign(batch="a"), new.var)
    return {
        "mapped": accuracy(latents(mapped), old, new),
        "fitted together": accuracy(latents(together), old, new),
        "taken for an old batch": accuracy(latents(reference), old, mislabelled),
        "largest move of an old cell": np.abs(latents(mapped)(old) - latents(reference)(old)).max(),
    }


def main() -> None:
    methods = {method.__name__: method for method in (fit, scvi, pca, mapping)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(methods))
    for name in parser.parse_args().names:
        found = {}
        for seed in (1, 2, 3):
            # A new process, so that each time includes compiling.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found[seed] = pool.submit(methods[name], seed).result()
        table = pd.DataFrame(found)
        print(name, table.assign(mean=table.mean(axis=1)).round(3), flush=True)


if __name__ == "__main__":
    main()
