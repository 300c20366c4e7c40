"""The wait for a posterior of the simulated trial: ``python -m benchmarks.sampling PATIENTS``.

Each run is a new process, and is timed from the call, with its compiling. `glmer` needs R and lme4.
"""

import argparse
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pymc as pm

import pm_vae as pv
from benchmarks import trial
from benchmarks.timing import report

GLMER = """
d <- read.csv(commandArgs(TRUE)[1])
took <- system.time(lme4::glmer(y ~ treated * time + (1 | patient), d, binomial, nAGQ = 25))
cat(took[["elapsed"]])
"""


def glmer(patients: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trial.patients(patients).to_csv(path := Path(folder) / "trial.csv")
        return float(subprocess.check_output(["Rscript", "-e", GLMER, path]))


def run(name: str, patients: int) -> float:
    if name == "glmer":
        return glmer(patients)
    model, start = trial.model(trial.patients(patients)), time.perf_counter()
    options = {"model": model, "random_seed": 1, "progressbar": False}
    if name == "pm_vae":
        draws = pv.sample(**options).posterior
    else:
        draws = pm.sample(1000, tune=400, chains=2, nuts_sampler="nutpie", **options).posterior
    seconds = time.perf_counter() - start
    peak, tau = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, draws["tau"].to_numpy()
    print(
        f"{name}: {seconds:.1f} s, {peak:.2f} GB, tau {tau.mean():.3f} ± {tau.std():.3f}",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patients", type=int)
    parser.add_argument("--peers", nargs="*", default=["nutpie", "glmer"])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    times = {name: np.zeros(options.rounds) for name in ("pm_vae", *options.peers)}
    for i in range(options.rounds):
        for name, seconds in times.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds[i] = pool.submit(run, name, options.patients).result()
    report(f"{options.patients:,} patients", times, "s")


if __name__ == "__main__":
    main()
