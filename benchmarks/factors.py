"""Several grouping factors, beside nutpie: ``python -m benchmarks.factors [NAME ...]``.

Each run is a new process with nothing compiled, and is timed from the call. A run that falls short
of a bulk effective size of 400 in some global value has its time for drawing scaled up to that.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pm_vae as pv
from benchmarks import mixed_models
from benchmarks.mixed_models import index, linear, read
from benchmarks.timing import by_nutpie, in_new_process

_WANTED = 400
# Times the diagonal run's time, after which the low-rank one is stopped.
_PATIENCE = 2.5


def _crossed(d: pd.DataFrame, factors: list[str], is_binary: bool) -> None:
    mean = linear(5, d.service)
    for dim in factors:
        idx = index(d[dim], f"{dim}_level")
        effects = pm.HalfNormal(f"sd_{dim}") * pm.Normal(f"z_{dim}", dims=f"{dim}_level")
        mean += effects[idx]
    if is_binary:
        pm.Bernoulli("y", logit_p=mean, observed=d.y > 3)
    else:
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d.y)


def _insteval(is_binary: bool) -> None:
    _crossed(read("insteval"), ["s", "d", "dept"], is_binary)


def _ratings(count: int, n_people: int, n_items: int) -> None:
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"person": rng.integers(n_people, size=count)})
    d["item"], d["service"] = rng.integers(n_items, size=count), rng.integers(2, size=count)
    mean = rng.normal(3, 0.3, n_people)[d.person] + rng.normal(0, 0.5, n_items)[d.item]
    _crossed(d.assign(y=rng.normal(mean - 0.1 * d.service)), ["person", "item"], False)


BESIDE_NUTPIE: dict[str, Callable[[], None]] = {
    "insteval": partial(_insteval, is_binary=False),
    "insteval_binary": partial(_insteval, is_binary=True),
    "chem97": mixed_models.chem97,
    "grouseticks": mixed_models.grouseticks,
}
MODELS = BESIDE_NUTPIE | {
    "million": partial(_ratings, 1_000_000, 20_000, 2000),
    "tenth_of_the_ratings": partial(_ratings, 100_000, 20_000, 2000),
    "tenth_of_everything": partial(_ratings, 100_000, 2000, 200),
}


def _described(title: str, posterior: xr.Dataset | None, seconds: float, drawing: float) -> str:
    if posterior is None:
        return f"{title}: stopped after {seconds:.0f} s"
    shared = posterior[[x for x in posterior if not str(x).startswith("z") and x[-2:] != "__"]]
    size = min(float(x.min()) for x in az.ess(shared).data_vars.values())
    needed = seconds + drawing * max(0, _WANTED / size - 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    scales = [x for x in shared if str(x).startswith("s")]
    means = ", ".join(f"{x} {shared[x].mean():.4f} ± {shared[x].std():.4f}" for x in scales)
    return (
        f"{title}: {seconds:.1f} s, {peak:.1f} GB, effective size {size:.0f}, "
        f"{needed:.1f} s to {_WANTED}\n  {means}"
    )


def run(name: str, sampler: str, seed: int, draws: int) -> None:
    with pm.Model() as model:
        MODELS[name]()
    if sampler == "nutpie":
        for adaptation, seconds, drawing, posterior in by_nutpie(model, seed, _PATIENCE):
            print(_described(f"{name}, {adaptation}", posterior, seconds, drawing), flush=True)
        return
    start = time.perf_counter()
    idata = pv.sample(draws, model=model, random_seed=seed, progressbar=False)
    seconds, title = time.perf_counter() - start, f"{name}, {idata['calibration'].attrs['method']}"
    print(_described(title, idata["posterior"].to_dataset(), seconds, seconds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--samplers", nargs="*", default=["pm_vae", "nutpie"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--draws", type=int, default=1000, help="for each chain of pv.sample")
    options = parser.parse_args()
    for name in options.names:
        for sampler in options.samplers if name in BESIDE_NUTPIE else ["pm_vae"]:
            in_new_process(run, name, sampler, options.seed, options.draws)


if __name__ == "__main__":
    main()
