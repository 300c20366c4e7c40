import gc
import os
import tempfile
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import pm_vae as pv
from tests.truth import LinearGaussian, fit

# The workers inherit this. Their BLAS threads would otherwise spin on each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
    # Shrinking a fit would take many minutes.
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Many tests compile the same programs. Workers and subprocesses inherit this run's cache.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = tempfile.TemporaryDirectory(prefix="pm_vae_jax_")
    config.add_cleanup(folder.cleanup)
    for name, value in (
        ("jax_compilation_cache_dir", folder.name),
        ("jax_persistent_cache_min_compile_time_secs", 0),
    ):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_collection_finish():
    # Workers that share cores lose much of their time to XLA's waiting threads.
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count] or cores)
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def no_figure_is_left():
    yield
    plt.close("all")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def linear():
    return LinearGaussian()


@pytest.fixture(scope="session")
def linear_fit(linear):
    """A trained automatic encoder. Tests must not change it."""
    return fit(3000, model=linear.model())


@pytest.fixture(scope="session")
def digits():
    images = pv.datasets.digits()
    return images._replace(x_train=images.x_train > 127, x_test=images.x_test > 127)


@pytest.fixture(scope="session")
def digits_fit(digits):
    return fit(model=pv.models.vae(digits.x_train, 4), validation=digits.x_test)


@pytest.fixture
def real_data(monkeypatch):
    """The folder of the full data sets, which docs/benchmarks.md describes."""
    folder = Path(os.environ.get("PM_VAE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "mnist.npz").exists():
        reason = f"{folder} does not hold the full data sets. Set PM_VAE_DATA."
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    monkeypatch.setenv("PM_VAE_DATA", str(folder))
    return folder
