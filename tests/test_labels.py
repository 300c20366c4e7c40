"""Columns and categories are matched by label, whichever library holds them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_vae as pv
from tests.truth import LinearGaussian, assert_same_fit, fit

TRUTH = LinearGaussian(40)
FRAME = pd.DataFrame(TRUTH.x, columns=list("abcde"))
LIBRARIES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
}
strict = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def fits():
    holed = FRAME.mask(np.eye(40, 5) > 0)
    return holed, {
        k: fit(3, model=pv.models.factor_analysis(f(holed))) for k, f in LIBRARIES.items()
    }


@pytest.mark.slow
@strict
@settings(max_examples=15)
@given(*[st.sampled_from(list(LIBRARIES))] * 2, st.permutations(list("abcde")))
def test_any_library_and_any_order(fits, fitted_with, asked_with, order):
    holed, approx = fits[0], fits[1][fitted_with]
    assert_same_fit(approx, fits[1]["pandas"])
    assert approx.encode(LIBRARIES[asked_with](holed[order])).identical(approx.encode())
    with pytest.raises(ValueError, match=f"lacks '{order[0]}'"):
        approx.encode(LIBRARIES[asked_with](holed[order[1:]]))


@strict
@pytest.mark.parametrize(
    ("first", "then"),
    [([0, 1, 2, 3, 4], [3, 0, 4, 1, 2])] * 1 + [([3, 0, 4, 1, 2], [0, 1, 2, 3, 4])],
)
def test_whole_numbers_are_labels_too_also_in_validation_rows(first, then):
    frame = pd.DataFrame(TRUTH.x)
    approx = fit(2, model=TRUTH.model(), data=frame[first], validation=frame[then])
    assert approx.encode(frame[then]).identical(approx.encode())
    assert approx.elbo_trace["validation_elbo"][-1] == pytest.approx(approx.elbo()["elbo"].mean())


@pytest.mark.parametrize("library", LIBRARIES)
def test_labels_that_the_fit_never_saw_get_a_warning(library):
    frame, message = LIBRARIES[library](FRAME), "columns 'a', 'b'.*by position"
    with pytest.warns(UserWarning, match=message):
        approx = fit(0, model=TRUTH.model(), validation=frame)
    with pytest.warns(UserWarning, match=message):
        assert approx.encode(frame).identical(approx.encode())


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_gives_each_input_its_column_and_a_missing_label_drops_out(library):
    frame = pd.DataFrame({"age": [1.0, 2, 3], "job": ["b", None, "a"], "note": list("xyz")})
    with pm.Model():
        job = pv.Data("job", ["a", "b"], "row", categories=["a", "b"])
        pm.Bernoulli("obs", logit_p=pv.param("w", 1.0) * pm.Data("age", [0.0, 0]), observed=job)
        found = fit(0, data=LIBRARIES[library](frame)).elbo()["elbo"]
    np.testing.assert_allclose(found, [-np.log1p(np.exp(-1)), 0, -np.log1p(np.exp(3))], atol=1e-6)


SITE = pd.Series(np.resize([10, 30, 20], 40), dtype="category", name="site")
COVARIATES = {
    "coded": (SITE, 3),
    "text": (np.resize(["n", "s"], 40), 2),
    "mixed": (pd.DataFrame({"site": SITE, "age": np.arange(40.0), "sex": ["f", "m"] * 20}), 6),
    "polars": (
        pl.DataFrame(
            {"age": np.arange(40.0), "sex": pl.Series(["f", "m"] * 20, dtype=pl.Categorical)}
        ),
        3,
    ),
}


@pytest.mark.parametrize("kind", COVARIATES)
def test_a_categorical_covariate_becomes_indicators(kind, tmp_path):
    covariates, width = COVARIATES[kind]
    approx = fit(0, model=pv.models.vae(TRUTH.x > 0, 2, hidden=[4], covariates=covariates))
    assert approx.point_estimates["decoder.0.weight"].shape == (2 + width, 4)
    approx.save(tmp_path / "a")
    reordered = (
        covariates[list(covariates.columns)[::-1]] if np.ndim(covariates) == 2 else covariates
    )
    new = {"x": TRUTH.x > 0, "covariates": reordered}
    assert pv.load(tmp_path / "a").encode(new).identical(approx.encode())


def test_a_column_with_nothing_observed_is_named():
    with pytest.warns(UserWarning, match="'x' has nothing observed in column 'd'"):
        fit(0, model=pv.models.factor_analysis(FRAME.assign(d=np.nan)))


def test_images_that_look_channels_first():
    with pytest.warns(UserWarning, match="'x' is read as images of 3 by 8 with 8 channels"):
        pv.models.conv_vae(np.ones((2, 3, 8, 8)))
    with pytest.warns(UserWarning, match="channels-first"):
        pv.nets.Conv2D(4, 3, padding="same")(np.ones((2, 1, 8, 8)))
