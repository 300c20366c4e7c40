"""Cell types by nearest neighbours, in count_vae's latents and in principal components."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

import pm_vae as pv


def main() -> None:
    folder = Path(os.environ["PM_VAE_DATA"])
    counts = sparse.csr_array(sparse.load_npz(folder / "pbmc_facs_counts.npz"))
    types = pd.read_csv(folder / "pbmc_facs_cells.csv")["celltype"].to_numpy()
    test, train = np.split(np.random.default_rng(0).permutation(len(types)), [len(types) // 5])
    logged = np.log1p(1e4 * counts.toarray() / counts.sum(axis=1)[:, None])
    genes = np.argsort(-logged[train].var(axis=0))[:2000]

    def report(name: str, points: np.ndarray) -> None:
        neighbours = KNeighborsClassifier(15).fit(points[train], types[train])
        print(f"{name}: {neighbours.score(points[test], types[test]):.3f}", flush=True)

    for name, x in (("2,000 genes", logged[:, genes]), ("all genes", logged)):
        report(
            f"10 principal components of {name}", PCA(10, random_state=0).fit(x[train]).transform(x)
        )
    counts = counts[:, genes]
    for seed in (1, 2, 3):
        model = pv.models.count_vae(counts[train], 10)
        approx = pv.fit(model=model, random_seed=seed, progressbar=False)
        report(f"count_vae, seed {seed}", approx.encode(counts)["z_mean"].to_numpy())


if __name__ == "__main__":
    main()
