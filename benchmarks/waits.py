"""Whole waits, each in a new process: ``python -m benchmarks.waits start quality evidence``."""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np
import pymc as pm

import pm_vae as pv
from benchmarks.peers.in_numpyro import Peer
from benchmarks.timing import report
from benchmarks.workloads import binarize, work


def _dense_model() -> pm.Model:
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((2, 784)))
        z = pm.Normal("z", 0, 1, shape=(x.shape[0], 20))
        pm.Bernoulli("obs", logit_p=pv.nets.MLP([400, 784])(z), observed=x)
    return model


def _fresh_weights() -> dict[str, np.ndarray]:
    rng, weights = np.random.default_rng(0), {}
    sizes = {"enc.0": (784, 400), "enc.1": (400, 40), "dec.0": (20, 400), "dec.1": (400, 784)}
    for name, size in sizes.items():
        weights[f"{name}.weight"] = rng.uniform(-1, 1, size) * np.sqrt(3 / size[0])
        weights[f"{name}.bias"] = np.zeros(size[1])
    return weights


def measure(name: str, library: str, epochs: int) -> dict[str, float]:
    job, model, ours = work("fresh"), _dense_model(), library == "pm_vae"
    test = binarize(pv.datasets.mnist().x_test.reshape(-1, 784))
    options = {"model": model, "data": pv.Binarized(job.data), "random_seed": 1}
    if name == "evidence":
        approx = job.fit(500)
        peer = None if ours else Peer(job, approx.point_estimates)
    start = time.perf_counter()
    if name == "evidence" and ours:
        score = approx.log_evidence(test, 5000, method="importance")["log_evidence"].mean()
    elif name == "evidence":
        score = peer.evidence_function()(test, 5000).mean()
    elif ours:
        approx = pv.fit(1 if name == "start" else 469 * epochs, progressbar=False, **options)
    else:
        peer = Peer(job, _fresh_weights())
        for _ in range(1 if name == "start" else 50):
            peer.run(1 if name == "start" else 468)
    seconds = time.perf_counter() - start
    if name != "evidence":
        score = approx.elbo(test)["elbo"].mean() if ours else peer.objective(test, 10).mean()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": seconds, "score": float(score), "peak_gb": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["start", "quality", "evidence"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10, help="of pm_vae, for quality")
    parser.add_argument("--only", choices=["pm_vae", "numpyro"], help="run once, in this process")
    options = parser.parse_args()
    for name in options.names:
        if options.only:
            print(json.dumps(measure(name, options.only, options.epochs)))
            continue
        command = [sys.executable, "-m", __spec__.name, name, f"--epochs={options.epochs}"]
        seconds = {"pm_vae": [], "numpyro": []}
        for _ in range(options.rounds):
            for library, times in seconds.items():
                found = json.loads(subprocess.check_output([*command, "--only", library]))
                print(f"  {library}: {found}", flush=True)
                times.append(found["seconds"])
        report(name, {library: np.array(times) for library, times in seconds.items()}, "s")


if __name__ == "__main__":
    main()
