"""Rows that are read from a file in blocks."""

import anndata
import dask.array
import h5py
import numpy as np
import pymc as pm
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import pm_vae as pv
from pm_vae._data import by_rows
from pm_vae._data.dataset import Dataset
from pm_vae._data.order import BlockOrder, Order
from pm_vae._data.table import Table
from tests.truth import LinearGaussian, assert_same_fit, fit

TRUTH = LinearGaussian(700)


def stored(kind, x, folder):
    if kind == "hdf5":
        return h5py.File(folder / "x.h5", "w").create_dataset("x", data=x, chunks=(50, 5))
    if kind == "zarr":
        return zarr.create_array(folder / "x.zarr", data=x, chunks=(50, 5))
    np.save(folder / "x.npy", x)
    mapped = np.load(folder / "x.npy", mmap_mode="r")
    return mapped if kind == "memmap" else xr.DataArray(dask.array.from_array(mapped, (50, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr", "dask"])
def test_files_fit_and_score_exactly(kind, tmp_path):
    approx = fit(300, model=TRUTH.model(), data=stored(kind, TRUTH.x, tmp_path))
    errors = approx.log_evidence(n_samples=300)["log_evidence"] - TRUTH.evidence
    assert np.abs(errors).mean() < 0.02
    xr.testing.assert_identical(approx.encode(), approx.encode(TRUTH.x))


@given(st.integers(1, 1500), st.integers(1, 9), st.sampled_from([Order, BlockOrder]))
def test_each_epoch_has_every_row_once(n_rows, batch_size, kind):
    batch_size = min(batch_size, n_rows)
    dataset = Dataset({"x": Table("x", np.arange(n_rows))}, n_rows)
    order = kind(dataset, batch_size, 0, np.arange(batch_size), np.zeros(0, int))
    rows = order.read(np.arange(2 * order.steps_per_epoch))["x"].reshape(2, -1)[:, :n_rows]
    np.testing.assert_array_equal(np.sort(rows), [np.arange(n_rows)] * 2)


@pytest.mark.slow
def test_a_file_sorted_by_class_fits_as_well_as_a_shuffled_one(digits, tmp_path):
    x, y = np.tile(digits.x_train, (30, 1, 1)), np.tile(digits.y_train, 30)
    ordered = stored("memmap", x[np.argsort(y, kind="stable")], tmp_path)
    scores = [
        fit(epochs=2, model=pv.models.vae(data, 4)).elbo(digits.x_test)["elbo"].mean()
        for data in (x, ordered)
    ]
    assert scores[1] > scores[0] - 0.2


class Watched:
    """The whole interface that a source of rows needs."""

    shape, dtype, most = (400_000, 50), np.dtype("float32"), 0

    def __getitem__(self, rows):
        numbers = np.arange(*rows.indices(self.shape[0]))
        self.most = max(self.most, len(numbers))
        return np.sin(numbers[:, None] + np.arange(50), dtype="float32")


@pytest.mark.slow
def test_no_step_reads_the_whole_source():
    source = Watched()
    with pm.Model():
        x = pv.Data("x", source, ("row", "feature"))
        pm.Normal("obs", pm.Normal("z", shape=x.shape[0])[:, None], observed=x)
        assert fit(20).encode().sizes["row"] == 400_000
    assert 0 < source.most < 50_000


@pytest.mark.slow
def test_an_interrupted_fit_of_a_file_resumes_in_the_same_order(tmp_path):
    def interrupt(approx, losses, i):
        if i == 8:
            raise KeyboardInterrupt

    options = {"model": TRUTH.model(), "data": stored("memmap", TRUTH.x, tmp_path)}
    assert len(fit(20, **options, checkpoint=tmp_path / "fit", callbacks=[interrupt]).hist) == 8
    assert_same_fit(fit(20, **options, checkpoint=tmp_path / "fit"), fit(20, **options))


@pytest.mark.parametrize("density", [0, 0.2])
def test_a_file_stored_by_columns_is_read_twice_in_blocks(density, tmp_path, monkeypatch, rng):
    x = rng.integers(1, 9, (300, 40)) * (rng.random((300, 40)) < density)
    x[:, [0, 17, 39]] = x[[0, 150, 299]] = 0
    anndata.AnnData(sparse.csc_matrix(x)).write_h5ad(tmp_path / "cells.h5ad")
    cells = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    sizes, read = [], type(cells.X).__getitem__

    def counted(matrix, index):
        block = read(matrix, index)
        sizes.append(block.nnz)
        return block

    monkeypatch.setattr(type(cells.X), "__getitem__", counted)
    monkeypatch.setattr(by_rows, "_ENTRIES_PER_BLOCK", 200)
    for source in (cells, cells.X):
        table = Table("x", source)
        for rows in (slice(None), slice(290, 400), slice(5, 5), rng.permutation(300)[:99]):
            np.testing.assert_array_equal(table.raw(rows), x[rows])
    assert table.on_disk and max(sizes) < 300 and sum(sizes) == 2 * 2 * np.count_nonzero(x)
