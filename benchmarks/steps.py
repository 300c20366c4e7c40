"""Time per training step: ``python -m benchmarks.steps dense fresh iwae irt conv``."""

import argparse
import contextlib
import importlib
import io
from functools import partial

import numpy as np

from benchmarks.timing import alternate, report
from benchmarks.workloads import Work, binarize, work

STEPS = {"dense": 2000, "fresh": 2000, "iwae": 10, "irt": 10_000, "conv": 20}


def check_objectives(job: Work, approx, peers) -> None:
    """Every library must give the same objective at the same weights, within sampling error."""
    x = job.data[: job.batch_size]
    x, repeats = binarize(x) if job.fresh else x, 10 if job.network == "conv" else 40
    if job.n_draws > 1:
        scores = [
            approx.log_evidence(x, job.n_draws, method="importance", random_seed=i)
            for i in range(repeats)
        ]
        ours = np.array([score["log_evidence"].mean() for score in scores])
    else:
        ours = np.array([approx.elbo(x, 1, random_seed=i)["elbo"].mean() for i in range(repeats)])
    for name, peer in peers.items():
        theirs = peer.objective(x, repeats)
        error = np.sqrt((ours.var() + theirs.var()) / repeats)
        print(f"  objective {ours.mean():.3f}, in {name} {theirs.mean():.3f} (± {error:.3f})")
        if abs(ours.mean() - theirs.mean()) > 5 * error:
            raise SystemExit(f"{name} does not compute the same objective.")


def matrix_products(n: int) -> None:
    """The eleven products of a dense step, in NumPy's BLAS."""
    layers = [(784, 400), (400, 40), (20, 400), (400, 784)]
    arrays = [[np.ones(s, "float32") for s in ((128, a), (a, b), (128, b))] for a, b in layers]
    for _ in range(n):
        for i, (x, w, y) in enumerate(arrays):
            _ = x @ w, x.T @ y, i and y @ w.T


def quietly(run, *args):
    with contextlib.redirect_stdout(io.StringIO()):
        run(*args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=STEPS)
    parser.add_argument("--peers", nargs="*", default=["numpyro", "torch", "pyro"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for name in options.names:
        job, n = work(name), STEPS[name]
        approx = job.fit(n)
        # The Pyro peer is written for the ELBO only.
        chosen = [p for p in options.peers if not (name == "iwae" and p == "pyro")]
        modules = {p: importlib.import_module(f"benchmarks.peers.in_{p}") for p in chosen}
        peers = {p: module.Peer(job, approx.point_estimates) for p, module in modules.items()}
        check_objectives(job, approx, peers)
        counts = {p: n if p == "numpyro" else min(n, 100) for p in peers} | {"pm_vae": n}
        if name == "conv" and "numpyro" in peers:
            counts["numpyro"] = 3
        runs = {"pm_vae": partial(quietly, approx.refine, n, True)}
        runs |= {p: partial(peer.run, counts[p]) for p, peer in peers.items()}
        if name == "dense":
            runs["products alone"] = partial(matrix_products, n)
        seconds = alternate(runs, options.rounds)
        report(name, {p: 1000 * x / counts.get(p, n) for p, x in seconds.items()}, "ms")


if __name__ == "__main__":
    main()
