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

import pm_vae as pv
from benchmarks import mixed_models
from benchmarks.mixed_models import index, linear, read
from benchmarks.timing import in_new_process, nutpie

_WANTED = 400
_DRAWS = 1000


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


def _ratings(n_people: int, n_items: int, is_binary: bool) -> None:
    """Each person rates about 50 items."""
    rng, count = np.random.default_rng(0), 50 * n_people
    d = pd.DataFrame({"person": rng.integers(n_people, size=count)})
    d["item"], d["service"] = rng.integers(n_items, size=count), rng.integers(2, size=count)
    mean = rng.normal(3, 0.3, n_people)[d.person] + rng.normal(0, 0.5, n_items)[d.item]
    _crossed(d.assign(y=rng.normal(mean - 0.1 * d.service)), ["person", "item"], is_binary)


BESIDE_NUTPIE: dict[str, Callable[[], None]] = {
    "insteval": partial(_insteval, is_binary=False),
    "insteval_binary": partial(_insteval, is_binary=True),
    "chem97": mixed_models.chem97,
    "grouseticks": mixed_models.grouseticks,
}
MODELS = BESIDE_NUTPIE | {
    "hundred_thousand": partial(_ratings, 2000, 200, is_binary=False),
    "million": partial(_ratings, 20_000, 2000, is_binary=False),
    "million_binary": partial(_ratings, 20_000, 2000, is_binary=True),
}


def run(name: str, sampler: str, seed: int) -> str:
    with pm.Model() as model:
        MODELS[name]()
    start, drawing = time.perf_counter(), 0.0
    if sampler == "pm_vae":
        idata = pv.sample(model=model, random_seed=seed, progressbar=False)
        sampler = f"pm_vae, {idata['calibration'].attrs['method']}"
    else:
        idata = nutpie(model, sampler, seed, _DRAWS)
    seconds = time.perf_counter() - start
    posterior = idata["posterior"].to_dataset()
    if "pm_vae" not in sampler:
        tuned = posterior.attrs["tuning_steps"] or 400
        # Tuning takes longer steps than drawing, so this share is an upper bound.
        drawing = posterior.attrs["sampling_time"] * _DRAWS / (_DRAWS + tuned)
    shared = posterior[[x for x in posterior if not str(x).startswith("z")]]
    size = min(float(x.min()) for x in az.ess(shared).data_vars.values())
    needed = seconds + (drawing or seconds) * max(0, _WANTED / size - 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    scales = [x for x in shared if str(x).startswith("s")]
    means = ", ".join(f"{x} {shared[x].mean():.4f} ± {shared[x].std():.4f}" for x in scales)
    return (
        f"{name}, {sampler}: {seconds:.1f} s, {peak:.1f} GB, effective size {size:.0f}, "
        f"{needed:.1f} s to {_WANTED}\n  {means}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--samplers", nargs="*", default=["pm_vae", "diag", "low_rank"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.names:
        for sampler in options.samplers if name in BESIDE_NUTPIE else ["pm_vae"]:
            print(in_new_process(run, name, sampler, options.seed), flush=True)


if __name__ == "__main__":
    main()
