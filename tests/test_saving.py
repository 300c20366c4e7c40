"""Files, checkpoints and resuming."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pm_vae as pv
from pm_vae._saving import archive, contents
from tests.saved import fits, kinds
from tests.truth import Hierarchy, LinearGaussian, assert_same_fit, fit, small_vae

X = LinearGaussian().x
SAVED = Path(__file__).parent / "saved"


def python(code, *arguments):
    command = [
        sys.executable,
        "-c",
        f"from tests.test_saving import *\n{code}",
        *map(str, arguments),
    ]
    return subprocess.run(command, cwd=SAVED.parents[1], capture_output=True, text=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fit.npz"
    approx = fit(50, model=small_vae(X), data=X, obj_optimizer=pm.adam(learning_rate=0.01))
    approx.save(path)
    return approx, path


def test_a_loaded_fit_is_whole(saved):
    approx, path = saved
    loaded = pv.load(path, small_vae(X))
    assert_same_fit(approx, loaded)
    xr.testing.assert_identical(loaded.elbo_trace, approx.elbo_trace)
    xr.testing.assert_identical(loaded.encode(X), approx.encode())
    with pytest.raises(ValueError, match="without its training data"):
        loaded.refine(1)
    with np.load(path, allow_pickle=False) as file:
        assert json.loads(file["header"].tobytes())["format_version"] == 3
        assert all(file[name].dtype != object for name in file)


@pytest.mark.slow
def test_fifty_steps_and_fifty_in_a_new_process_equal_a_hundred(saved, tmp_path):
    code = "pv.load(sys.argv[1], small_vae(X), data=X).refine(50).save(sys.argv[2])"
    done = python(code, saved[1], tmp_path / "more.npz")
    assert done.returncode == 0, done.stderr
    whole = fit(100, model=small_vae(X), data=X, obj_optimizer=pm.adam(learning_rate=0.01))
    assert_same_fit(pv.load(tmp_path / "more.npz", small_vae(X)), whole)


def test_another_model_is_named(saved):
    with pytest.raises(ValueError, match="pass it as model="):
        pv.load(saved[1])
    for sizes, activation, message in [
        ([9, 5], "relu", r"'mlp.0.weight' has shape \(2, 9\) in the model and \(2, 8\)"),
        ([8, 5], "tanh", "'obs' is not the one that was saved"),
    ]:
        with pm.Model() as model:
            x = pm.Data("x", X)
            out = pv.nets.MLP(sizes, activation)(pm.Normal("z", shape=(200, 2)))
            pm.Normal("obs", out, pv.param("sigma", 1.0, "positive"), observed=x)
        with pytest.raises(ValueError, match=message):
            pv.load(saved[1], model)


def test_a_written_q_is_passed_again(linear, tmp_path):
    approx = fit(5, **linear.with_q(0.3))
    approx.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="same local_rv"):
        pv.load(tmp_path / "fit", linear.model())
    assert_same_fit(pv.load(tmp_path / "fit", **linear.with_q()), approx)


def test_truncated_foreign_and_newer_files(saved, tmp_path):
    (tmp_path / "short").write_bytes(saved[1].read_bytes()[:-200])
    (tmp_path / "text").write_text("a,b\n1,2\n")
    np.savez(tmp_path / "other.npz", x=X)
    for name in ("short", "text", "other.npz"):
        with pytest.raises(ValueError, match="not a complete file"):
            pv.load(tmp_path / name)
    archive.write(tmp_path / "newer", {"format": "pm_vae", "format_version": 4})
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        pv.load(tmp_path / "newer")


def scheduled(checkpoint=None, **options):
    objective = pv.ELBO(beta=pv.Warmup(70))
    options = {"data": X, "validation": 0.2, "patience": 50, **options}
    return fit(90, model=small_vae(X), objective=objective, checkpoint=checkpoint, **options)


KILLED_WHILE_WRITING = """
import itertools, os, time
calls, ticks, write = itertools.count(), itertools.count(0, 1000), np.savez
time.monotonic = lambda: next(ticks) ** 2  # so that a checkpoint is due at every pause
def dying(file, *args, **kwargs):
    if next(calls) == 2:
        file.write(b"PK half a file"), file.flush(), os._exit(9)
    write(file, *args, **kwargs)
np.savez = dying
scheduled(sys.argv[1])
"""


@pytest.mark.slow
def test_a_run_killed_during_a_write_resumes_bit_for_bit(tmp_path):
    path = tmp_path / "checkpoint.npz"
    done = python(KILLED_WHILE_WRITING, path)
    assert done.returncode == 9, done.stderr
    assert 0 < contents.read(path).state.step < 70
    resumed, whole = scheduled(path), scheduled()
    assert_same_fit(resumed, whole)
    xr.testing.assert_identical(resumed.elbo_trace, whole.elbo_trace)
    assert list(tmp_path.iterdir()) == [path]

    before = path.read_bytes()
    with pytest.raises(ValueError, match="differs in its data"):
        scheduled(path, data=X + 1)
    assert path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("generation", [5, 6])
@pytest.mark.parametrize("kind", ["builder", "written"])
def test_files_of_format_1_open_under_either_pymc(generation, kind):
    """Each was written once, under that PyMC. They must never be written again."""
    path = SAVED / f"format1_pymc{generation}_{kind}.npz"
    options = {"data": X} if kind == "builder" else {"model": Hierarchy(20).model()}
    assert_as_recorded(pv.load(path, **options), path)


def assert_as_recorded(approx, path):
    expected = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(approx.hist, expected["hist"], rtol=1e-4)
    np.testing.assert_allclose(approx.elbo()["elbo"][:5], expected["elbo"], rtol=1e-4)
    refined = approx.refine(5, progressbar=False)
    np.testing.assert_array_equal(refined.hist[:-5], approx.hist[: len(expected["hist"])])
    # The first new loss is taken before any update, so it still shows the saved weights.
    assert refined.hist[-5] == pytest.approx(expected["next_hist"][0], rel=1e-4)
    assert np.isfinite(refined.hist).all()


@pytest.mark.parametrize("version", [1, *(pytest.param(v, marks=pytest.mark.slow) for v in (2, 3))])
@pytest.mark.parametrize("builder", fits.BUILDERS)
def test_a_released_file_of_each_builder_opens_and_trains_on(version, builder):
    path = SAVED / f"format{version}_{builder}.npz"
    assert_as_recorded(pv.load(path, data=fits.BUILDERS[builder][1]), path)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *((v, x) for v in (1, 2) for x in fits.CHECKPOINTS),
        *((2, x) for x in fits.LATER_CHECKPOINTS),
        *(
            pytest.param(3, x, marks=pytest.mark.slow)
            for x in fits.CHECKPOINTS | fits.LATER_CHECKPOINTS
        ),
    ],
)
def test_a_released_checkpoint_goes_on_from_where_it_stopped(version, name, tmp_path):
    path, steps = SAVED / f"format{version}_checkpoint_{name}.npz", []
    resumed = fits.run_checkpoint(
        name, shutil.copy(path, tmp_path), callbacks=[lambda approx, losses, i: steps.append(i)]
    )
    assert steps == list(range(18, 41))
    expected = json.loads(path.with_suffix(".json").read_text())["hist"]
    np.testing.assert_allclose(resumed.hist[:17], expected[:17], rtol=1e-4)
    # Step 18 estimates the loss at the saved weights. Later ones may follow another path.
    assert resumed.hist[17] == pytest.approx(expected[17], rel=0.01)
    assert len(resumed.hist) == 40 and np.isfinite(resumed.hist).all()


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        *((2, x) for x in kinds.KINDS),
        *(pytest.param(3, x, marks=pytest.mark.slow) for x in kinds.KINDS),
        *((3, x) for x in kinds.LATER_KINDS),
    ],
)
def test_a_released_file_of_each_kind_opens_whole(version, kind):
    path = SAVED / f"format{version}_{kind}.npz"
    expected = json.loads(path.with_suffix(".json").read_text())
    found = kinds.answers(pv.load(path, **(kinds.KINDS | kinds.LATER_KINDS)[kind][1]()))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-9, err_msg=name)


def test_a_released_table_opens_beside_the_model_that_its_call_makes_now(tmp_path):
    path = shutil.copy(SAVED / "format2_tabular_vae.npz", tmp_path)
    model, expected = pv.models.tabular_vae(kinds.TABLE, 2, hidden=[4]), pv.load(path)
    resumed = pv.fit(20, model=model, checkpoint=path, **kinds.COMMON)
    for approx in (resumed, pv.load(path, model), fit(0, model=model, start=expected)):
        np.testing.assert_equal(approx.point_estimates, expected.point_estimates)


@pytest.mark.slow
def test_options_that_a_resuming_call_leaves_out_come_from_the_checkpoint(tmp_path):
    def interrupt(approx, losses, i):
        if i == 17:
            raise KeyboardInterrupt

    options = {
        "obj_optimizer": pv.Adam(learning_rate=0.02),
        "objective": pv.IWAE(3),
        "batch_size": 16,
        "validation": 0.2,
        "local_rv": {"z": pv.guides.FullRank(hidden=[4])},
        "random_seed": 5,
        "data": X,
    }
    path = tmp_path / "fit.npz"
    fit(40, model=small_vae(X), checkpoint=path, callbacks=[interrupt], **options)
    resumed = pv.fit(model=small_vae(X), data=X, checkpoint=path, progressbar=False)
    assert_same_fit(resumed, fit(40, model=small_vae(X), **options))
