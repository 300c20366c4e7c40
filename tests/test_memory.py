"""The memory limit counts control groups, here mock ones, and comes before any work."""

import numpy as np
import pymc as pm
import pytest

import pm_vae as pv
from pm_vae._base import cgroups
from pm_vae._runners.jax_runner import JaxRunner
from tests.truth import fit

MB = 10**6


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes groups from their limit, use and file cache in MB. The process is in `own`."""

    def make(version, own, groups, top="/"):
        folder = tmp_path / "mount"
        system = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        (tmp_path / "mountinfo").write_text(
            "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 21 0:26 {top} {folder} rw shared:4 - {system}\n"
        )
        lines = f"0::{own}\n" if version == 2 else f"5:cpu,cpuacct:/x\n4:memory:{own}\n0::/\n"
        (tmp_path / "cgroup").write_text(lines)
        for name, (limit, used, cache) in groups.items():
            half = cache * MB // 2
            files = {
                "memory.max": limit * MB if limit else "max",
                "memory.current": used * MB,
                "memory.stat": f"anon 7\nshmem 9\nactive_file {half}\ninactive_file {half}",
            }
            if version == 1:
                files = {
                    "memory.limit_in_bytes": limit * MB if limit else 2**63 - 4096,
                    "memory.usage_in_bytes": used * MB,
                    "memory.stat": f"active_file 7\ntotal_active_file {half}\n"
                    f"total_inactive_file {half}",
                }
            (folder / name).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                (folder / name / file).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return make


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("top", "own", "groups", "free"),
    [
        ("/", "/", {"": (500, 450, 250)}, 300),
        ("/docker/a", "/docker/a", {"": (500, 100, 0)}, 400),
        ("/docker/a", "/docker/a/b", {"": (500, 100, 0), "b": (200, 50, 10)}, 160),
        ("/", "/job/step/task", {"job": (900, 800, 20), "job/step/task": (None, 9, 0)}, 120),
        ("/", "/job/step", {"job": (900, 90, 0), "job/step": (99, 9, 0), "other": (1, 0, 0)}, 90),
    ],
)
def test_the_tightest_group_counts_without_its_cache(mount, version, top, own, groups, free):
    mount(version, own, groups, top)
    assert cgroups.free_bytes() == free * MB


def test_a_system_without_groups_has_no_limit(mount):
    assert cgroups.free_bytes() == np.inf


def never(*args):
    pytest.fail("Work began before the refusal.")


@pytest.mark.parametrize(
    ("request_", "part"),
    [
        (lambda: fit(0).calibrate(10**5), "global draws"),
        (lambda: pv.sample(10**5, var_names=["b"]), "global draws"),
        (lambda: pv.sample(10**5, var_names=["b"], n=50, callbacks=[never]), "global draws"),
        (lambda: pv.sample(10**4, var_names=["b"], log_likelihood=True), "log_likelihood"),
    ],
)
def test_refusals_come_before_any_work(mount, monkeypatch, rng, request_, part):
    mount(2, "/", {"": (300, 100, 0)})
    monkeypatch.setattr(JaxRunner, "function", never)
    x = rng.normal(size=(3000, 10))
    with pm.Model(), pytest.raises(ValueError, match=f"0.2 GB are free.*{part}.*fewer draws"):
        pm.Normal("y", pm.Data("x", x) @ pm.Normal("b", shape=10), observed=x[:, 0])
        request_()
