"""Alternating runs, and their ratios."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple, TypeVar
from unittest import mock

import numpy as np
import nutpie
import pymc as pm
import xarray as xr

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """The function's result, from a process that has compiled nothing yet."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(["JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR"], empty)
        caches["PYTENSOR_FLAGS"] = f"base_compiledir={empty}"
        with (
            mock.patch.dict(os.environ, caches),
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            return pool.submit(function, *arguments).result()


class NutpieRun(NamedTuple):
    adaptation: str
    # Seconds with compiling, and those of them that went into drawing after the warm-up.
    seconds: float
    drawing: float
    # None if it was stopped.
    posterior: xr.Dataset | None


def by_nutpie(model: pm.Model, seed: int, patience: float) -> Iterator[NutpieRun]:
    """Two chains of 1,000 draws on two cores, with each adaptation. It needs PyMC 6.

    The low-rank run is stopped after `patience` times the diagonal one's time.
    """
    start = time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    compiling, limit = time.perf_counter() - start, None
    for adaptation in ("diag", "low_rank"):
        start = time.perf_counter()
        options = {"adaptation": adaptation, "seed": seed, "progress_bar": False, "blocking": False}
        sampler = nutpie.sample(compiled, draws=1000, chains=2, cores=2, **options)
        try:
            idata = sampler.wait(timeout=limit)
        except TimeoutError:
            yield NutpieRun(adaptation, compiling + time.perf_counter() - start, 0, None)
            sampler.cancel()
            return
        sampling = time.perf_counter() - start
        kept, tuning = (idata[x]["n_steps"].sum() for x in ("sample_stats", "warmup_sample_stats"))
        drawing, limit = sampling * float(kept / (kept + tuning)), patience * sampling
        yield NutpieRun(adaptation, compiling + sampling, drawing, idata["posterior"].to_dataset())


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
