"""A frame that is imputed keeps every observed cell exactly."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_vae as pv
from tests.truth import fit

RNG = np.random.default_rng(0)
TICKS = 638_000_000_000_000_001 + RNG.integers(0, 10**15, 40)
WHOLE = pd.DataFrame(
    {
        "ticks": TICKS,
        "nullable": pd.array(TICKS[::-1], "Int64"),
        "kids": pd.Series([0, 1, 2, "3+"] * 10, dtype=object),
        "price": [Decimal(int(x)) / 100 for x in RNG.integers(500, 9000, 40)],
        "single": RNG.normal(size=40).astype("float32"),
        "flag": pd.Series([True, False] * 20, dtype=object),
        "size": pd.Categorical([1, "S", 2.5, "S"] * 10),
    }
).set_axis(["a", "b"] * 20)
KINDS = {"ticks": "real", "nullable": "real", "kids": "category", "size": "category"}


def holed(seed):
    frame, rng = WHOLE.copy(), np.random.default_rng(seed)
    for name in frame.columns[1:]:
        frame.loc[rng.random(40) < 0.2, name] = None
    return frame


def assert_cells_kept(filled, frame):
    assert filled.index.equals(frame.index) and filled.notna().all().all()
    pd.testing.assert_series_equal(filled.dtypes, frame.dtypes)
    for name, column in frame.items():
        seen = column.notna().to_numpy()
        assert list(map(repr, filled[name][seen])) == list(map(repr, column[seen])), name


@pytest.fixture(scope="module")
def approx():
    frame = holed(0)
    fitted = fit(0, model=pv.models.tabular_vae(frame, 1, likelihoods=KINDS, hidden=[4]))
    frame.iloc[:, 0] = 0  # The fit has its own copy.
    return fitted


@pytest.mark.slow
def test_the_fits_own_rows(approx):
    filled = approx.impute(n_samples=10, as_frame=True)
    for frame in (filled, *approx.impute(n_samples=10, draws=2, as_frame=True)):
        assert_cells_kept(frame, holed(0))
    for frame in (filled, approx.generate(50, as_frame=True)):
        assert set(frame.kids) <= {0, 1, 2, "3+"}


@settings(max_examples=4)
@given(st.integers(1, 99))
def test_new_rows(approx, seed):
    frame = (
        holed(0)
        .sample(frac=0.5, axis=0, random_state=seed)
        .sample(frac=1, axis=1, random_state=seed)
    )
    assert_cells_kept(approx.impute(frame, 10, as_frame=True), frame)


def test_a_condition_is_copied_too(approx):
    rows = approx.generate(3, {"ticks": TICKS[0], "kids": 2}, as_frame=True)
    assert rows.ticks.tolist() == [TICKS[0]] * 3 and rows.kids.tolist() == [2] * 3


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, dict])
def test_covariates_of_a_written_model(form):
    with pm.Model():
        time = pm.Data("ticks", np.zeros(2))
        pm.Normal("y", pv.param("slope", 0.0) * time / 1e18, 1, observed=np.zeros(2))
        approx = fit(0)
    data = form({"ticks": TICKS[:2], "y": np.array([0.1, np.nan])})
    assert approx.impute(data, 10, as_frame=True).to_dict("list") == {
        "ticks": TICKS[:2].tolist(),
        "y": [0.1, 0.0],
    }


@pytest.mark.slow
def test_whole_numbers_with_holes_in_polars():
    frame = pl.DataFrame({"ticks": [None, *TICKS[1:].tolist()], "x": RNG.normal(size=40)})
    approx = fit(0, model=pv.models.tabular_vae(frame, 1, hidden=[4]))
    for data in (None, frame):
        assert approx.impute(data, 10, as_frame=True).ticks[1:].tolist() == TICKS[1:].tolist()
