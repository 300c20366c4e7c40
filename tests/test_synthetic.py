"""Synthetic rows of a table keep its links, its ranges and its spread."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import pm_vae as pv
from tests.truth import fit


def staff(n, seed=0):
    rng = np.random.default_rng(seed)
    town, age = rng.integers(12, size=n), rng.integers(18, 66, n)
    columns = {
        "town": [f"t{k}" for k in town],
        "country": [f"c{k // 3}" for k in town],
        "tax": (np.arange(12) * 7 % 12 + 10.5)[town],
        "age": age,
        "band": np.where(age < 30, "young", np.where(age < 50, "middle", "old")),
    }
    return pd.DataFrame(columns)


def assert_valid(rows):
    real = staff(5000)
    for pair in (["town", "country"], ["town", "tax"], ["age", "band"]):
        is_valid = pd.MultiIndex.from_frame(rows[pair]).isin(pd.MultiIndex.from_frame(real[pair]))
        assert is_valid.mean() > 0.99, pair


@pytest.mark.slow
def test_links_survive_generating_and_imputing(tmp_path):
    whole = staff(900)
    holed = whole.mask(np.random.default_rng(1).random(whole.shape) < 0.25)
    approx = fit(300, model=pv.models.tabular_vae(holed, 2, hidden=[8]))
    assert_valid(approx.generate(4000, as_frame=True))
    for filled in approx.impute(n_samples=100, draws=2, as_frame=True):
        assert_valid(filled)
    given = approx.generate(600, {"country": "c1"}, as_frame=True)
    assert_valid(given)
    np.testing.assert_allclose(given.town.value_counts(normalize=True)[:3], 1 / 3, atol=0.1)
    # The town and the age are uniform, and fix the rest.
    evidence = approx.log_evidence(staff(200, 2), 200)["log_evidence"]
    assert evidence.mean() == pytest.approx(-np.log(12 * 48), abs=0.35)
    means = approx.decode(np.eye(2))
    np.testing.assert_allclose(means["real"][:, 0] % 1, 0.5)
    approx.save(tmp_path / "fit")
    assert_valid(pv.load(tmp_path / "fit").generate(500, as_frame=True))


@pytest.mark.slow
def test_columns_that_nearly_repeat_each_other_keep_their_spread(rng):
    size = rng.gamma(3, 1, 1000) + 1
    columns = {f"side {k}": (size * rng.lognormal(0, 0.01, 1000)).round(2) for k in range(3)}
    real = pd.DataFrame(columns).assign(price=(size**3 * rng.lognormal(3, 0.2, 1000)).round())
    new = fit(1200, model=pv.models.tabular_vae(real)).generate(20_000, as_frame=True)
    np.testing.assert_allclose(new.std(), real.std(), rtol=0.1)
    assert np.log(new).corr().min().min() > 0.97
    assert (new.min() >= real.min()).all() and (new.max() <= real.max()).all()


def events(n, seed=0):
    rng = np.random.default_rng(seed)
    days = pd.to_timedelta(rng.integers(0, 700, n), "D")
    columns = {
        "month": rng.integers(1, 13, n),
        "hour": rng.integers(0, 24, n),
        "days": rng.integers(0, 8, n),
        "stars": rng.integers(2, 6, n),
        "dollars": rng.lognormal(9, 1, n).round().astype(int) * (rng.random(n) < 0.7),
        "opened": pd.Timestamp("2021-01-01") + days,
    }
    frame = pd.DataFrame(columns)
    return frame.assign(opened=frame.opened.dt.tz_localize("Europe/Oslo"))


def test_columns_are_what_they_look_like():
    kinds = ["ordered"] * 4 + ["positive", "time"]
    assert pv.models.column_likelihoods(events(600)).tolist() == kinds
    assert pv.models.column_likelihoods(pl.from_pandas(events(600))).tolist() == kinds
    counts = pd.DataFrame({"visits": np.random.default_rng(0).poisson(1.5, 600)})
    assert pv.models.column_likelihoods(counts).tolist() == ["count"]


def test_draws_keep_each_range_and_grid():
    real = events(600)
    model = pv.models.tabular_vae(real, 1, hidden=[], bounds={"days": (0, 9)})
    new = fit(0, model=model).generate(20_000, as_frame=True)
    pd.testing.assert_series_equal(new.dtypes, real.dtypes)
    assert (new.min() >= real.min()).all() and new.days.max() == 9
    assert (new.max() <= real.max()).drop("days").all()
    assert (new.opened == new.opened.dt.normalize()).all()
    assert np.mean(new.dollars == 0) == pytest.approx(np.mean(real.dollars == 0), abs=0.02)


@pytest.mark.slow
def test_dates_are_imputed_and_a_new_rating_is_no_error(tmp_path):
    real = events(400)[["stars", "opened"]]
    real["closed"] = real.opened + pd.to_timedelta(real.stars * 24, "h")
    real.mask(np.eye(400, 3, dtype=bool)).to_parquet(tmp_path / "rows.parquet")
    approx = fit(200, model=pv.models.tabular_vae(tmp_path / "rows.parquet", 2, hidden=[4]))
    new = real[:40].assign(stars=1, closed=np.nan, opened=real.opened.dt.tz_convert("UTC"))
    filled = approx.impute(new, 200, as_frame=True)
    pd.testing.assert_frame_equal(filled.drop(columns="closed"), new.drop(columns="closed"))
    assert (filled.closed - real.closed[:40]).abs().mean() < pd.Timedelta(days=20)
    assert np.isfinite(approx.log_evidence(new, 100)["log_evidence"]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("by_data", [False, True])
def test_a_new_category_is_added_to_an_earlier_fit(by_data):
    whole = staff(900)[["town", "country", "age"]]
    old = whole[whole.town != "t4"]
    before = fit(50, model=pv.models.tabular_vae(old, 2, hidden=[4]))
    rows = {"data": whole} if by_data else {"model": pv.models.tabular_vae(whole, hidden=[4])}
    after = fit(0, start=before, **rows)
    xr.testing.assert_allclose(
        *(x.decode({"z": np.eye(2), "link": [0, 1]})[["real"]] for x in (before, after)), atol=1e-6
    )
    new = after.refine(100, False).generate(3000, as_frame=True)
    assert np.mean(new.town == "t4") == pytest.approx(1 / 12, abs=0.03)
    assert np.mean(new.country[new.town == "t4"] == "c1") > 0.98


@pytest.mark.slow
def test_a_loaded_table_has_its_missing_categories_and_its_intervals(tmp_path, rng):
    rows = pd.DataFrame({"age": pd.cut(rng.uniform(1, 90, 80), [0, 18, 65, 90])})
    rows = rows.assign(home=rng.choice(["owned", "rented"], 80), size=rng.normal(size=80))
    rows = rows.mask(rng.random(rows.shape) < 0.2)
    approx = fit(0, model=pv.models.tabular_vae(rows, 1, hidden=[]))
    approx.save(tmp_path / "fit.npz")
    loaded = pv.load(tmp_path / "fit.npz", data=rows)
    xr.testing.assert_allclose(loaded.encode(), approx.encode())
    assert pv.load(tmp_path / "fit.npz").generate(5, as_frame=True).age.dtype == rows.age.dtype
    with pytest.warns(UserWarning, match="condition on 'size' lies outside the range"):
        approx.generate(2, {"size": 9.0})
    with pytest.raises(ValueError, match=r"'Size'.*one of 'age', 'home', 'size'"):
        approx.generate(2, {"Size": 0.0})


@pytest.mark.slow
def test_draws_keep_to_working_days_and_hours(rng):
    days = pd.Series(rng.choice(pd.bdate_range("2024-01-01", "2024-12-31"), 200))
    rows = pd.DataFrame({"day": days})
    rows["visit"] = days + pd.to_timedelta(rng.integers(9 * 60, 17 * 60, 200), "min")
    approx = fit(0, model=pv.models.tabular_vae(rows, 1, hidden=[]))
    new = approx.generate(2000, as_frame=True)
    assert set(new.day.dt.day_of_week) == set(new.visit.dt.day_of_week) == set(range(5))
    assert set(new.visit.dt.hour) == set(range(9, 17)) and not new.visit.dt.second.any()
    assert new.visit.between(rows.visit.min(), rows.visit.max()).all()
