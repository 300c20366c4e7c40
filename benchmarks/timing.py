"""Alternating runs, and their ratios."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar
from unittest import mock

import numpy as np
import pymc as pm
import xarray as xr

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """The function's result, from a process that has compiled nothing yet."""
    with tempfile.TemporaryDirectory() as empty:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={empty}", "JAX_COMPILATION_CACHE_DIR": empty}
        with (
            mock.patch.dict(os.environ, caches),
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            return pool.submit(function, *arguments).result()


def nutpie(model: pm.Model, adaptation: str, seed: int, draws: int = 1000) -> xr.DataTree:
    """Two chains on two cores, with nutpie's own tuning. It needs PyMC 6."""
    return pm.sample(
        draws,
        model=model,
        chains=2,
        cores=2,
        nuts_sampler="nutpie",
        nuts={"adaptation": adaptation},
        random_seed=seed,
        quiet=True,
    )


def alternate(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, np.ndarray]:
    """Seconds for each run in each round, after one round that is not counted."""
    seconds = {name: np.zeros(rounds + 1) for name in runs}
    for i in range(rounds + 1):
        for name in list(runs)[:: -1 if i % 2 else 1]:
            time.sleep(0.1)  # lets the last library's threads stop spinning
            start = time.perf_counter()
            runs[name]()
            seconds[name][i] = time.perf_counter() - start
    return {name: values[1:] for name, values in seconds.items()}


def report(title: str, times: dict[str, np.ndarray], unit: str) -> None:
    """Medians, and the first entry's ratio to each other one within a round, with quartiles."""
    first, ours = next(iter(times.items()))
    print(title)
    for name, values in times.items():
        low, middle, high = np.percentile(ours / values, [25, 50, 75])
        ratio = f"{first} / this = {middle:.2f} ({low:.2f} to {high:.2f})" if name != first else ""
        print(f"  {name:<16}{np.median(values):>10.4g} {unit}   {ratio}", flush=True)
