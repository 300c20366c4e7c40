"""Memory and time per step on a large file: ``python -m benchmarks.large_data FOLDER``.

It writes 9 GB there: MNIST in float32, sorted by class and repeated. Linux only.
"""

import argparse
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import pm_vae as pv
from benchmarks.timing import alternate, report
from benchmarks.workloads import binarize

STEPS = 1024


def images() -> np.ndarray:
    mnist = pv.datasets.mnist()
    return binarize(mnist.x_train[np.argsort(mnist.y_train)].reshape(-1, 784))


def write(path: Path, n_rows: int) -> None:
    x = images()
    stored = np.lib.format.open_memmap(path, "w+", "float32", (n_rows, 784))
    for rows in np.array_split(np.arange(n_rows), 100):
        stored[rows[0] : rows[-1] + 1] = x[rows * len(x) // n_rows]
    stored.flush()


def fit(data) -> pv.AmortizedApproximation:
    model = pv.models.vae(data, 20)
    return pv.fit(STEPS, model=model, obj_optimizer=pv.Adam(), random_seed=1, progressbar=False)


def watch_memory() -> list[float]:
    """A list that gains the GB of anonymous memory, which leaves out the file cache."""
    seen = [0.0]

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            seen.append(int(status.split("RssAnon:")[1].split()[0]) / 1e6)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    return seen


def peak_memory(path: Path) -> dict[str, float]:
    seen = watch_memory()
    approx = fit(np.load(path, mmap_mode="r"))
    fitting = max(seen)
    approx.elbo(n_samples=1)
    return {"fit": round(fitting, 2), "with the ELBO of every row": round(max(seen), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = {n: parser.parse_args().folder / f"{n}.npy" for n in (260_000, 2_600_000)}
    for n_rows, path in paths.items():
        write(path, n_rows)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(f"{path.stat().st_size / 1e9:.2f} GB:", pool.submit(peak_memory, path).result())
    small, large = paths.values()
    fits = {"large file": fit(np.load(large, mmap_mode="r")), "in memory": fit(np.load(small))}
    fits["a tenth, in memory"] = fit(np.load(small)[::10].copy())
    runs = {name: partial(approx.refine, STEPS, False) for name, approx in fits.items()}
    times = {name: 1000 * x / STEPS for name, x in alternate(runs, 5).items()}
    report("step", times, "ms")
    report("ten times the rows", dict(list(times.items())[1:]), "ms")
    for path in paths.values():
        path.unlink()


if __name__ == "__main__":
    main()
