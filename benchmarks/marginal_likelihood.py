"""How often two errors cover the exact value: ``python -m benchmarks.marginal_likelihood``."""

import argparse
import os
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pm_vae as pv

# By the covariate, in closed form.
PINE = {"density": -310.1283, "adjusted_density": -301.7046}


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["PM_VAE_DATA"]) / "evidence" / f"{name}.csv")


def pine(column: str) -> pm.Model:
    """The strength of radiata pine, with conjugate priors."""
    d = read("radiata_pine")
    with pm.Model() as model:
        t = pm.Gamma("t", 3, 180_000)
        b = pm.Normal("b", [3000, 185], tau=t * np.array([0.06, 6]))
        x = (d[column] - d[column].mean()).to_numpy()
        pm.Normal("y", b[0] + b[1] * x, tau=t, observed=d.strength.to_numpy())
    return model


def once(column: str, seed: int) -> tuple[float, float]:
    checks = pv.sample(10, model=pine(column), random_seed=seed, progressbar=False)["calibration"]
    error = float(checks["log_marginal_likelihood"]) - PINE[column]
    return error, float(checks["log_marginal_likelihood_error"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    with get_context("spawn").Pool(2) as pool:
        found = pool.map(partial(once, "density"), range(parser.parse_args().seeds))
    errors, stated = np.transpose(found)
    covered = np.sum(np.abs(errors) < 2 * stated)
    print(f"{covered} of {len(found)} covered; sd {errors.std():.4f}, stated {stated.mean():.4f}")


if __name__ == "__main__":
    main()
