"""Parquet files, folders and Arrow datasets, which must give what their rows give in memory."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pymc as pm
import pytest

import pm_vae as pv
from pm_vae._data import arrow
from tests.truth import fit


@pytest.fixture
def numbers(rng):
    values = rng.normal(size=(300, 1)) + rng.normal(size=(300, 3))
    return pd.DataFrame(values, columns=["a", "b", "c"], index=rng.permutation(300) + 7)


def written(frame, folder, form):
    if form == "folder":
        for number, start in enumerate(range(0, len(frame), 70)):
            frame.iloc[start : start + 70].to_parquet(folder / f"{number}.parquet")
        return folder
    frame.to_parquet(folder / "rows.parquet", row_group_size=64)
    return (
        ds.dataset(folder / "rows.parquet") if form == "dataset" else str(folder / "rows.parquet")
    )


@pytest.mark.parametrize("form", ["file", "folder", "dataset"])
def test_a_fit_is_that_of_a_memory_map(numbers, form, tmp_path):
    np.save(tmp_path / "rows.npy", numbers.to_numpy())
    mapped = fit(30, model=pv.models.factor_analysis(np.load(tmp_path / "rows.npy", mmap_mode="r")))
    (tmp_path / "parts").mkdir()
    source = written(numbers, tmp_path / "parts", form)
    approx = fit(30, model=pv.models.factor_analysis(source), validation=source)
    np.testing.assert_array_equal(approx.hist, mapped.hist)
    expected = approx.encode(numbers[["c", "a", "b"]])["z_mean"]
    approx.save(tmp_path / "fit")
    for found in (
        approx.encode(),
        approx.encode(source),
        pv.load(tmp_path / "fit", data=source).encode(),
        pickle.loads(pickle.dumps(approx)).encode(source),
    ):
        np.testing.assert_allclose(found["z_mean"], expected, atol=1e-6)


def test_columns_feed_a_written_model_and_are_not_decoded_in_each_epoch(
    numbers, tmp_path, monkeypatch
):
    decoded, batches = [], arrow.ArrowFrame.batches

    def counted(frame):
        for batch in batches(frame):
            decoded.append(batch.num_rows * batch.num_columns)
            yield batch

    monkeypatch.setattr(arrow.ArrowFrame, "batches", counted)
    with pm.Model():
        mean = pv.param("slope", 0.0) * pm.Data("a", np.zeros(2))
        pm.Normal("y", mean, 1, observed=pm.Data("b", np.zeros(2)))
        approx = fit(data=written(numbers, tmp_path, "file"))
    exact = numbers.a @ numbers.b / (numbers.a @ numbers.a)
    assert approx.point_estimates["slope"] == pytest.approx(exact, abs=0.3 / np.sqrt(600))
    assert sum(decoded) < 1.5 * 2 * len(numbers)


@pytest.mark.slow
def test_a_table_keeps_its_kinds_and_its_rarest_label(rng, tmp_path):
    n_rows = 40_000
    frame = pd.DataFrame(
        {
            "town": rng.choice(["Bern", "Graz"], n_rows),
            "size": pd.Categorical(rng.choice(["S", "L"], n_rows), ["S", "L"], ordered=True),
            "visits": pd.array(rng.poisson(3, n_rows), "Int64"),
            "height": rng.normal(170, 9, n_rows),
        }
    )
    frame.loc[30_301, "town"] = "Linz"
    frame.loc[39_000:, "visits"] = None
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=9000)
    kinds = pv.models.column_likelihoods(tmp_path / "rows.parquet")
    pd.testing.assert_series_equal(kinds, pv.models.column_likelihoods(frame))
    approx = fit(20, model=pv.models.tabular_vae(tmp_path / "rows.parquet"))
    some = frame.iloc[[30_301, 39_500, 5]].reset_index(drop=True)
    some.to_parquet(tmp_path / "some.parquet")
    on_disk, in_memory = (approx.encode(x)["z_mean"] for x in (tmp_path / "some.parquet", some))
    np.testing.assert_allclose(on_disk, in_memory, atol=1e-4)
    filled = approx.impute(tmp_path / "some.parquet", as_frame=True)
    pd.testing.assert_frame_equal(filled.drop(index=1), some.drop(index=1))
    assert filled.notna().all(axis=None)


def test_whole_numbers_with_a_late_hole_stay_exact(tmp_path):
    table = pa.table({"n": [*range(2**24, 2**24 + 99), None]})
    ds.write_dataset(table, tmp_path, format="parquet", max_rows_per_group=10)
    rows = arrow.opened(tmp_path).numbers("n")
    np.testing.assert_array_equal(rows[:][:, 0], table["n"].to_numpy())


def test_what_cannot_be_read_says_what_to_pass(numbers, tmp_path):
    numbers.to_csv(tmp_path / "rows.csv")
    for data, message in [
        ((row for row in numbers.to_numpy()), "generator.*Parquet file or folder"),
        (tmp_path / "rows.csv", "cannot be read as Parquet.*read_csv"),
        (tmp_path / "none.parquet", "no file or folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            pv.models.vae(data)
        with pytest.raises(ValueError, match=message):
            fit(1, model=pv.models.factor_analysis(numbers), data=data)


def test_the_files_of_a_folder_must_have_the_same_columns(tmp_path):
    pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": [5.5], "a": [6]}, index=["kept"]).to_parquet(tmp_path / "1.parquet")
    rows = fit(0, model=pv.models.factor_analysis(tmp_path, 1))._fit.rows(None)
    np.testing.assert_array_equal(*rows.dataset.whole().values(), [[1, 3], [2, 4], [6, 5.5]])
    pd.DataFrame({"a": [1], "B": [3]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"2\.parquet' has the column\(s\) 'B', 'b'"):
        pv.models.factor_analysis(tmp_path, 1)
