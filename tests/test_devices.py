"""Several CPU devices in one process, and two processes on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pm_vae as pv
from pm_vae._saving import contents
from tests import worker
from tests.truth import assert_same_fit

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def single():
    return worker.run(), worker.run_grouped(), worker.run_rotated()


def assert_same_as_on_one_device(path, single):
    assert_same_fit(pv.load(path, worker.model()), single[0], 1e-4)
    assert_same_fit(pv.load(f"{path}_grouped", worker.grouped()), single[1], 1e-4)
    assert_same_fit(pv.load(f"{path}_rotated", worker.model()), single[2], 1e-4)


@pytest.fixture
def start():
    started = []

    def start(*arguments, n_devices=1, module="tests.worker", folder=ROOT):
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"JAX_NUM_CPU_DEVICES": str(n_devices), "JAX_PLATFORMS": "cpu"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_three_devices_equal_one(single, start, tmp_path):
    finish(start(tmp_path / "fit", n_devices=3))
    assert_same_as_on_one_device(tmp_path / "fit", single)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_two_processes_equal_one_though_one_is_killed_on_the_way(single, start, tmp_path):
    path, port = tmp_path / "fit", free_port()
    survivor, victim = start(path, port, 0), start(path, port, 1, 20)
    victim.communicate(timeout=300)
    assert victim.returncode == 9
    survivor.communicate(timeout=worker.HEARTBEAT_SECONDS + 50)
    assert survivor.returncode != 0
    assert 0 < contents.read(path).state.step <= 20

    port = free_port()
    outputs = [finish(process) for process in [start(path, port, rank) for rank in (0, 1)]]
    assert ["ELBO per row" in output for output in outputs] == [True, False]
    assert_same_as_on_one_device(path, single)


@pytest.mark.slow
def test_the_script_in_the_manual_fits_a_file_on_two_processes(digits, start, tmp_path):
    page = (ROOT / "docs" / "scaling.md").read_text("utf-8")
    (tmp_path / "train.py").write_text(re.search(r"python train\.py\n(.*?)```", page, re.DOTALL)[1])
    np.save(tmp_path / "rows.npy", digits.x_train)
    address = f"127.0.0.1:{free_port()}"
    for process in [start(address, 2, rank, module="train", folder=tmp_path) for rank in (0, 1)]:
        finish(process)
    model = pv.models.vae(np.load(tmp_path / "rows.npy", mmap_mode="r"), latent=4)
    alone = pv.fit(epochs=20, model=model, random_seed=1, progressbar=False)
    np.testing.assert_allclose(pv.load(tmp_path / "fit.npz").hist, alone.hist, rtol=0.01)
