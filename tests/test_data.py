"""Data as people hold it gives the fit of clean data, or an error that says what to do."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import sparse

import pm_vae as pv
from pm_vae._runners.jax_runner import JaxRunner
from tests.truth import assert_same_fit, fit, small_vae

COUNTS = np.random.default_rng(0).poisson([1, 30, 200], (20, 3)).clip(0, 255).astype(float)
FRAME = pd.DataFrame(COUNTS, [f"s{i}" for i in range(20)], ["a", "b", "c"])
FORMS = {
    "uint8": COUNTS.astype("uint8"),
    "big-endian": COUNTS.astype(">i4"),
    "float16, Fortran order": np.asfortranarray(COUNTS, "float16"),
    "masked": np.ma.masked_array(COUNTS.astype(int)),
    "lists": COUNTS.tolist(),
    "nullable": FRAME.astype({"a": "Int64", "b": "Float32", "c": object}),
    "xarray": xr.DataArray(FRAME),
    "sparse": sparse.coo_matrix(COUNTS),
}


def fit_counts(data):
    return fit(6, model=small_vae(COUNTS, "poisson"), data=data, batch_size=8)


@pytest.fixture(scope="module")
def clean():
    return fit_counts(COUNTS)


@pytest.fixture
def nothing_compiles(monkeypatch):
    monkeypatch.setattr(JaxRunner, "loop", lambda *args: pytest.fail("compiled"))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_fit(clean, form):
    assert_same_fit(fit_counts(FORMS[form]), clean)
    np.testing.assert_array_equal(clean.elbo(FORMS[form])["elbo"], clean.elbo()["elbo"])


def test_sparse_rows_are_never_all_dense():
    x = sparse.eye_array(2_000_000, 20_000, format="csr")  # 320 GB if dense
    model = pv.models.count_vae(x, 2, hidden=[2])
    assert model["x"].get_value().shape == (2, 20_000)


def test_labels_become_coords_and_new_columns_are_aligned():
    approx = fit_counts(FRAME)
    assert approx.encode()["row"].values.tolist() == list(FRAME.index)
    assert approx.decode({"z": [[0, 0]]}).to_array().coords["obs_dim_1"].values.tolist() == list(
        "abc"
    )
    xr.testing.assert_identical(approx.encode(FRAME[["c", "a", "b"]]), approx.encode())
    for frame, message in [
        (FRAME[["a", "b"]], "lacks 'c'"),
        (FRAME.assign(d=1), "has the unknown 'd'"),
        (FRAME.assign(b="many"), "'b' hold text"),
    ]:
        with pytest.raises(ValueError, match=message):
            approx.encode(frame)


def changed(value):
    x = COUNTS.copy()
    x[4, 1] = value
    return x


@pytest.mark.parametrize(
    ("likelihood", "data", "message"),
    [
        ("bernoulli", np.full((5, 3), 0.4), r"'obs' needs 0 or 1.*row 0.* 0.4\. .*pv.Binarized"),
        ("bernoulli", np.full((5, 3), 255, "uint8"), r"'obs' needs 0 or 1.* has 255"),
        ("poisson", changed(2.5), r"'obs' needs whole.*row 4, column 1 has 2.5\. Pass raw counts"),
        ("poisson", changed(-1).astype(int), r"'obs' needs whole.*row 4, column 1 has -1"),
        ("normal", changed(np.inf), r"'x' must be finite.*row 4, column 1 has inf"),
        ("normal", COUNTS[:0], "'x' has no rows"),
        ("normal", COUNTS[:, :2], r"'x' has shape \(2,\), but the model expects \(3,\)"),
        ("normal", {"y": COUNTS}, "'y' is not a per-row input"),
        ("normal", [[1, 2, 3], [1]], "differ in length"),
    ],
)
def test_bad_data_is_named_before_compiling(likelihood, data, message, nothing_compiles):
    with pytest.raises(ValueError, match=message):
        fit(1, model=small_vae(COUNTS, likelihood), data=data)


def test_grey_pixels_in_pm_data_are_caught_before_the_cast(nothing_compiles):
    with pm.Model():
        pm.Bernoulli("obs", pm.Beta("p", 1, 1), observed=pm.Data("x", [0.0, 0.9, 1.0]))
        with pytest.raises(ValueError, match=r"row 1 has 0\.9"):
            fit(1)


def test_inputs_of_unequal_length(nothing_compiles):
    with pm.Model():
        pm.Normal("obs", pm.Normal("b") * pm.Data("age", np.ones(3)), observed=np.ones(3))
        with pytest.raises(ValueError, match="differ in their number of rows"):
            fit(1, data={"age": np.ones(4), "obs": np.ones(5)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "likelihood"),
    [
        (np.c_[1e6 * COUNTS, np.full(20, 7), np.zeros(20)], "normal"),
        (np.r_[COUNTS, np.zeros((3, 3))], "negative_binomial"),
        (COUNTS[:1], "poisson"),
    ],
    ids=["large and constant columns", "rows of zeros", "one row"],
)
def test_awkward_data_simply_works(x, likelihood):
    approx = fit(model=pv.models.vae(x, 2, likelihood=likelihood), batch_size=500)
    assert np.isfinite(approx.hist).all()
    means = approx.reconstruct()["obs"].mean("row")
    np.testing.assert_allclose(means, x.mean(axis=0), rtol=0.2, atol=0.2)


def test_binarized_draws_afresh_for_each_batch():
    with pm.Model():
        pm.Bernoulli(
            "obs", pv.param("p", [0.5] * 3, "unit"), observed=pm.Data("x", np.ones((2, 3)))
        )
        approx = fit(3000, data=pv.Binarized(np.array([[51, 128, 230]] * 4, "uint8")))
    np.testing.assert_allclose(approx.point_estimates["p"], [0.2, 0.5, 0.9], atol=0.03)


def test_fitting_leaves_data_model_and_settings_as_they_were():
    import jax

    def state():
        graph = pytensor.dprint(model.basic_RVs, file="str")
        return graph, list(model.named_vars), pytensor.config.floatX, dict(jax.config.values)

    data = changed(np.nan)
    data.flags.writeable = False
    with pytensor.config.change_flags(floatX="float32"):
        model = small_vae(COUNTS, "poisson")
        before = state()
        approx = fit(5, model=model, data=data)
        approx.impute(n_samples=5)
        assert state() == before
    np.testing.assert_array_equal(model["x"].get_value(), np.zeros((2, 3)))
