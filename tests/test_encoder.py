"""`approx.encoder()`, the encoder as a function of JAX alone."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pm_vae as pv
from tests import mixed
from tests.truth import fit

ELSEWHERE = """
import sys, jax, numpy as np
encode = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
np.savez(sys.argv[3], **encode.call(np.load(sys.argv[2])))
assert not {"pm_vae", "pymc", "pytensor"} & set(sys.modules)
"""


def test_another_process_runs_it_on_any_number_of_rows(digits, digits_fit, tmp_path):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8, 8"), "float32")
    exported = jax.export.export(jax.jit(digits_fit.encoder()))(rows)
    paths = [tmp_path / name for name in ("encoder", "rows.npy", "found.npz")]
    paths[0].write_bytes(exported.serialize())
    np.save(paths[1], digits.x_train[:37].astype("float32"))
    subprocess.run([sys.executable, "-c", ELSEWHERE, *paths], check=True)
    found, expected = np.load(paths[2]), digits_fit.encode(digits.x_train[:37])
    assert set(found) == {"z_mean", "z_sd"}
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


@pytest.mark.slow
def test_transformed_and_discrete_variables_are_on_their_own_scale(rng):
    t = rng.normal(size=100)
    with pm.Model():
        kind = pm.Categorical("kind", [0.3, 0.7], shape=100)
        rate = pm.LogNormal("rate", kind + pm.Normal("b") * pm.Data("t", t), 0.5)
        pm.Poisson("y", rate, observed=pm.Data("counts", rng.poisson(3, 100)))
        approx = fit(300)
    rows = {"t": t[:5], "counts": np.array([1, 2, 3, 4, 5])}
    found, expected = jax.jit(approx.encoder())(rows), approx.encode(rows, n_samples=20_000)
    assert set(found) == set(expected)
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=0.1, atol=0.01)
    with pytest.raises(ValueError, match="Pass a dict"):
        approx.encoder()(t)


def test_a_cell_that_it_cannot_read_gives_no_plausible_answer(linear, linear_fit):
    rows = linear.x[:3].copy()
    rows[1, 2] = np.nan
    found = linear_fit.encoder()(rows)["z_mean"]
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="Reshape it"):
        linear_fit.encoder()(rows[0])


@pytest.mark.slow
def test_large_numbers_ask_for_float64(rng):
    x = 1.7e9 + rng.normal(size=(50, 3))
    approx = fit(5, model=pv.models.factor_analysis(x))
    with pytest.raises(ValueError, match="enable_x64"):
        approx.encoder()(x)
    with jax.enable_x64():
        found = approx.encoder()(x)["z_mean"]
    np.testing.assert_allclose(found, approx.encode()["z_mean"], atol=1e-6)


def test_groups_are_refused():
    approx = fit(0, model=mixed.model(mixed.visits([3] * 5), 5), group="idx")
    with pytest.raises(ValueError, match=r"groups.*approx\.encode\(\)"):
        approx.encoder()


def test_a_frame_is_read_by_its_labels(rng):
    frame = pd.DataFrame(rng.normal(size=(20, 3)), columns=list("abc"))
    encode = fit(0, model=pv.models.factor_analysis(frame, 1)).encoder()
    np.testing.assert_array_equal(
        *(encode(x)["z_mean"] for x in (frame.to_numpy(), frame.iloc[:, ::-1]))
    )
