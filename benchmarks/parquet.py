"""Memory and time of an epoch from Parquet: ``python -m benchmarks.parquet FOLDER``.

It writes 2 GB there: rows of 64 numbers in float32, as Parquet and as a memory map. Linux only.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import pm_vae as pv
from benchmarks.large_data import watch_memory

WIDTH, GROUP = 64, 50_000


def write(stem: Path, n_rows: int) -> None:
    rng, names = np.random.default_rng(0), [f"x{j}" for j in range(WIDTH)]
    loadings = rng.normal(size=(5, WIDTH))
    stored = np.lib.format.open_memmap(stem.with_suffix(".npy"), "w+", "float32", (n_rows, WIDTH))
    schema = pa.schema(dict.fromkeys(names, pa.float32()))
    with pq.ParquetWriter(stem.with_suffix(".parquet"), schema) as writer:
        for first in range(0, n_rows, GROUP):
            rows = stored[first : first + GROUP]
            rows[:] = rng.normal(rng.normal(size=(GROUP, 5)) @ loadings)
            writer.write_table(pa.table(list(np.array(rows.T, order="C")), schema=schema))
    stored.flush()


def measure(path: Path) -> dict[str, float]:
    """The first epoch includes all reading, decoding and compiling."""
    seen, start = watch_memory(), time.perf_counter()
    data = np.load(path, mmap_mode="r") if path.suffix == ".npy" else path
    model = pv.models.vae(data, likelihood="normal")
    approx = pv.fit(epochs=1, model=model, random_seed=1, progressbar=False)
    middle = time.perf_counter()
    approx.refine(len(approx.hist), progressbar=False)
    seconds = {"first epoch": middle - start, "second": time.perf_counter() - middle}
    return {name: round(x, 2) for name, x in (seconds | {"GB": max(seen)}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for n_rows in (300_000, 3_000_000):
        write(folder / "rows", n_rows)
        for path in (folder / "rows.parquet", folder / "rows.npy"):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(n_rows, path.suffix, pool.submit(measure, path).result(), flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
