"""`pv.sample` beside nutpie, on every value: ``python -m benchmarks.stand_in [NAME ...]``.

Each run is a new process, with an empty cache of compiled code, and is timed from the call.
``--nuts`` makes the references again, from long runs of nutpie.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr

import pm_vae as pv
from benchmarks import gallery
from benchmarks.timing import by_nutpie, in_new_process

REFERENCES = Path(__file__).with_name("gallery_references")
# The parts of a long run, whose spread tells its own error.
_BATCHES = 20


def _statistics(x: np.ndarray) -> np.ndarray:
    """The mean, the sd and both tail quantiles of draws by (draw, value)."""
    return np.array([x.mean(axis=0), x.std(axis=0), *np.quantile(x, [0.025, 0.975], axis=0)])


def _flat(draws: xr.DataArray) -> np.ndarray:
    return draws.to_numpy().reshape(draws.sizes["chain"] * draws.sizes["draw"], -1)


def write_reference(name: str) -> None:
    """For each variable: its statistics, and then their standard errors."""
    model, wanted = gallery.build(name, is_easier=True), gallery.build(name).named_vars
    options = {"chains": 4, "cores": 1, "target_accept": 0.95, "random_seed": 1}
    idata = pm.sample(5000, model=model, nuts_sampler="nutpie", progressbar=False, **options)
    found = {}
    for variable in (x for x in idata.posterior.data_vars if x in wanted):
        x = _flat(idata.posterior[variable])
        parts = np.array([_statistics(part) for part in np.split(x, _BATCHES)])
        found[variable] = np.array([_statistics(x), parts.std(axis=0, ddof=1) / _BATCHES**0.5])
    np.savez_compressed(REFERENCES / name, **{k: x.astype("float32") for k, x in found.items()})
    print(f"{name}: {int(idata.sample_stats['diverging'].sum())} divergences", flush=True)


def errors(name: str, draws: xr.Dataset) -> np.ndarray:
    """The worst mean, sd and tail quantile, in sds, beyond two of the long run's own errors."""
    worst = np.zeros(4)
    with np.load(REFERENCES / f"{name}.npz") as references:
        for variable in (x for x in references if x in draws):
            known, own_error = references[variable]
            varies = known[1] > 1e-9
            beyond = np.abs(_statistics(_flat(draws[variable])) - known) - 2 * own_error
            worst = np.maximum(worst, (beyond[:, varies] / known[1, varies]).max(axis=1))
    return np.array([worst[0], worst[1], worst[2:].max()])


def _described(how: str, seconds: float, found: np.ndarray) -> str:
    return f"{how:<10} {seconds:5.1f} s  {found[0]:.2f} {found[1]:.2f} {found[2]:.2f}"


def run(name: str, sampler: str, seed: int) -> str:
    """The method, its seconds and its errors. For nutpie, those of the faster adaptation."""
    with warnings.catch_warnings(action="ignore"):
        model, start = gallery.build(name), time.perf_counter()
        if sampler == "nutpie":
            runs = [x for x in by_nutpie(model, seed, patience=1) if x.posterior is not None]
            best = min(runs, key=lambda x: x.seconds)
            return _described(best.adaptation, best.seconds, errors(name, best.posterior))
        idata = pv.sample(model=model, random_seed=seed, progressbar=False)
    seconds, checks = time.perf_counter() - start, idata["calibration"].attrs
    how = checks["method"] + (", with a warning" if checks["warnings"] else "")
    return _described(how, seconds, errors(name, idata.posterior))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(gallery.MODELS))
    parser.add_argument("--nuts", action="store_true")
    parser.add_argument("--samplers", nargs="*", default=["pm_vae", "nutpie"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.names:
        if options.nuts:
            write_reference(name)
        else:
            parts = [in_new_process(run, name, x, options.seed) for x in options.samplers]
            print(f"{name:<22}", " | ".join(parts), flush=True)


if __name__ == "__main__":
    main()
