"""How often 90% intervals hold the truth: ``python -m benchmarks.coverage``.

Each data set is drawn from the model's prior, under which a right posterior covers 90%.
"""

import argparse
import warnings
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pymc as pm

import pm_vae as pv

GROUPS, SIZE = 30, 4


def once(seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    idx, x = np.repeat(np.arange(GROUPS), SIZE), rng.normal(size=GROUPS * SIZE)
    truth = {"a": rng.normal(0.5, 0.5), "b": rng.normal(0, 0.5), "tau": rng.lognormal(-0.3, 0.4)}
    truth["u"] = rng.normal(0, truth["tau"], GROUPS)
    y = rng.poisson(np.exp(truth["a"] + truth["b"] * x + truth["u"][idx]))
    with pm.Model(), warnings.catch_warnings(record=True) as caught:
        u = pm.Normal("u", 0, pm.LogNormal("tau", -0.3, 0.4), shape=GROUPS)
        mean = pm.Normal("a", 0.5, 0.5) + pm.Normal("b", 0, 0.5) * x + u[idx]
        pm.Poisson("y", pm.math.exp(mean), observed=y)
        draws = pv.sample(random_seed=seed, progressbar=False).posterior
    found = {"warned": float(any(x.category is UserWarning for x in caught))}
    for name, value in truth.items():
        low, high = np.quantile(draws[name][0], [0.05, 0.95], axis=0)
        found[name] = np.mean((low < value) & (value < high))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    # Compiled code piles up in a process, so each takes only some.
    with get_context("spawn").Pool(2, maxtasksperchild=25) as pool:
        found = pool.map(once, range(parser.parse_args().sets), chunksize=1)
    print(pd.DataFrame(found).mean().round(3))


if __name__ == "__main__":
    main()
