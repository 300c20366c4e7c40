"""Forked children answer or raise, and never hang. This file is also the process that forks."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from pm_vae._runners.choose import make_runner
from tests.truth import Hierarchy, fit

TRUTH = Hierarchy()
# What the children inherit.
INHERITED = {}
ROUTES = {
    "fit": lambda approx: fit(5, model=TRUTH.model()),
    "devices": lambda approx: fit(5, model=TRUTH.model(), devices=1),
    "sample": lambda approx: pv.sample(model=TRUTH.model(), progressbar=False),
    "load": lambda approx: pv.load(INHERITED["path"], TRUTH.model()).elbo(),
    "compiled": lambda approx: approx.elbo(),
    "not compiled": lambda approx: approx.log_evidence(),
    "draws": lambda approx: approx.sample(5, calibrate=False),
    "refine": lambda approx: approx.refine(5, progressbar=False),
    "calibrate": lambda approx: approx.calibrate(progressbar=False),
    "diagnose": lambda approx: approx.diagnose(),
}


def take(route, approx=None):
    ROUTES[route](INHERITED["approx"] if approx is None else approx)


def steps():
    return len(fit(5, model=TRUTH.model()).hist)


def doubled_by_numba(value):
    x = pt.dscalar()
    return make_runner("numba", None, None).function([x], [2 * x])([value])[0]


def in_child(function, *args):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, args).get(120)


def fork_before_and_after_a_fit(folder):
    assert in_child(steps) == 5
    approx = fit(5, model=TRUTH.model())
    approx.elbo()
    INHERITED.update(approx=approx, path=Path(folder, "fit"))
    approx.save(INHERITED["path"])
    for args in [*((route,) for route in ROUTES), ("compiled", approx), ("refine", approx)]:
        with pytest.raises(RuntimeError, match='"spawn"'):
            in_child(take, *args)
    assert in_child(doubled_by_numba, 3) == 6
    with approx.model:
        idata = pm.sample(300, tune=300, chains=2, cores=2, mp_ctx="fork", random_seed=1)
    assert idata.posterior["mu"].mean() == pytest.approx(TRUTH.mean, abs=0.5 * TRUTH.sd)
    assert len(approx.refine(5, progressbar=False).hist) == 10


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_every_route_in_a_forked_child(tmp_path):
    command, root = [sys.executable, "-m", "tests.test_forks", tmp_path], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    fork_before_and_after_a_fit(sys.argv[1])
