"""``python -m pm_vae``, from the checkout and from installed copies."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from pm_vae.__main__ import _large_digits, _main
from tests.cases import sampled

ROOT = Path(__file__).parents[1]
PICTURES = ["elbo_trace.png", "latent_space.png", "reconstructions.png", "samples.png"]


def held_out_elbo(output):
    return float(re.search(r"Held-out ELBO: (\S+) nats", output)[1])


def check_digits(output, folder):
    images = _large_digits()
    p, x = np.clip(images.x_train.mean(axis=0) / 255, 1e-4, 1), images.x_test / 255
    independent_pixels = (x * np.log(p) + (1 - x) * np.log1p(-p)).sum(axis=(1, 2)).mean()
    assert independent_pixels + 50 < held_out_elbo(output) < 0
    assert sorted(path.name for path in folder.iterdir()) == PICTURES
    assert all(imread(folder / name).std() > 0.02 for name in PICTURES)


def test_the_default_beats_independent_pixels_and_draws(tmp_path, capsys):
    _main(["--out", str(tmp_path / "new folder")])
    check_digits(capsys.readouterr().out, tmp_path / "new folder")


def test_an_output_folder_that_is_a_file_ends_it_at_once(tmp_path, capsys):
    (tmp_path / "taken").write_text("kept")
    with pytest.raises(SystemExit, match="1"):
        _main(["--out", str(tmp_path / "taken")])
    assert "taken" in capsys.readouterr().err and (tmp_path / "taken").read_text() == "kept"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_mnist_reaches_minus_100_in_ten_epochs(real_data, tmp_path, capsys):
    _main(["--data", "mnist", "--out", str(tmp_path)])
    assert -100 <= held_out_elbo(capsys.readouterr().out) < -80


@pytest.mark.slow
@pytest.mark.parametrize("origin", sampled(["wheel", "git"], ["wheel"]))
def test_an_installed_copy_runs_outside_the_checkout(origin, tmp_path):
    def python(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    package, target = f"git+{ROOT.as_uri()}", tmp_path / "installed"
    if origin == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, package)
        (package,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", target, package)
    assert (target / "pm_vae" / "py.typed").exists()
    env = os.environ | {"PYTHONPATH": str(target)}
    assert str(target) in python("-c", "import pm_vae; print(pm_vae.__file__)", env=env)
    check_digits(python("-m", "pm_vae", env=env), tmp_path / "pm_vae_output")
