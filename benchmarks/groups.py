"""What one very large group, and a million observations, cost: ``python -m benchmarks.groups``."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import pm_vae as pv
from benchmarks import trial
from benchmarks.timing import alternate, report

EPOCHS = 10


def sizes(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(5, 16, count)


def fit(sizes: np.ndarray, **options: int) -> pv.AmortizedApproximation:
    model = trial.model(trial.visits(sizes))
    return pv.fit(model=model, group="idx", random_seed=1, progressbar=False, **options)


def million() -> str:
    start = time.perf_counter()
    approx = fit(sizes(100_000))
    seconds = time.perf_counter() - start
    approx.elbo()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"the default fit takes {seconds:.0f} s; with each group's ELBO, {peak:.2f} GB at most"


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print("A million observations:", pool.submit(million).result())
    usual = sizes(20_000)
    fits = {"with one of 5,000": np.r_[usual, 5000], "without": usual}
    fits = {name: fit(x, epochs=EPOCHS) for name, x in fits.items()}
    runs = {name: partial(x.refine, EPOCHS * 157, False) for name, x in fits.items()}
    report("epoch", {name: x / EPOCHS for name, x in alternate(runs, 5).items()}, "s")


if __name__ == "__main__":
    main()
