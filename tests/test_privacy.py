"""A file gives away no row, and a save harms no other file."""

import json
import os
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from pm_vae._saving import archive
from tests.saved import fits, kinds
from tests.truth import assert_same_fit, fit

N = 57
RNG = np.random.default_rng(0)
PEOPLE = [f"secret person {i}" for i in range(N)]
# Labels that are numbers, as record numbers are.
RECORDS = 731_000_000 + RNG.choice(10**6, N, replace=False)
PAY, ILL = RNG.lognormal(3, 0.5, N), RNG.random(N) < 0.4
VISITS = np.repeat(np.arange(N), 3)
SCORES = RNG.normal(PAY[VISITS], 1)
TABLE = pd.DataFrame({"pay": PAY, "ill": ILL, "score": SCORES[::3]}, PEOPLE)
HOLED = TABLE.mask(TABLE > 30)


def _rows():
    with pm.Model(coords={"person": PEOPLE, "unused": RECORDS}) as model:
        z = pm.Normal("z", pm.Normal("centre"), dims="person")
        pm.Bernoulli("ill", logit_p=z, observed=ILL, dims="person")
        pm.Gamma("pay", mu=pt.exp(3 + z / 5), sigma=9, observed=PAY, dims="person")
    return model


def _long(labels=PEOPLE):
    visits = [f"secret visit {i}" for i in range(3 * N)]
    with pm.Model(coords={"person": labels, "visit": visits}) as model:
        u = pm.Normal("u", pm.Normal("centre", 20, 9), 9, dims="person")
        pm.Normal("score", u[pm.Data("who", VISITS, dims="visit")], observed=SCORES, dims="visit")
    return model


def _whole():
    """Each row reads the one before, so all variables are global, and their priors hold data."""
    with pm.Model(coords={"person": PEOPLE}) as model:
        true = pm.Normal("true", PAY, PAY / 10, dims="person")
        pm.Normal("score", true[1:] - true[:-1], 9, observed=SCORES[3::3])
    return model


def _cells():
    obs = pd.DataFrame({"batch": np.where(ILL, "a", "b"), "pay": PAY}, PEOPLE)
    cells = anndata.AnnData(RNG.poisson(5, (N, 4)) * 1.0, obs)
    return pv.models.count_vae(cells, 2, hidden=[4], batch="batch", covariates=["pay"])


def _long_data():
    return pd.DataFrame({"who": np.array(PEOPLE)[VISITS], "score": SCORES})


def _series():
    visits = _long_data().assign(year=np.repeat(RECORDS, 3) + np.tile([0, 1, 3], N))
    return pv.models.sequence_vae(
        visits, 1, hidden=[4], likelihood="normal", unit="who", time="year"
    )


KINDS = {
    "rows": lambda: {"model": _rows(), "validation": 0.2},
    "groups": lambda: {"model": _long(), "group": "who"},
    "numbered groups": lambda: {"model": _long(RECORDS), "group": "who"},
    "groups from data": lambda: {"model": _long(), "group": "who", "data": _long_data()},
    "global groups": lambda: {"model": _long()},
    "whole": lambda: {"model": _whole()},
    "builder": lambda: {"model": pv.models.factor_analysis(TABLE.astype(float), 1)},
    "table": lambda: {"model": pv.models.tabular_vae(HOLED, 2, hidden=[4])},
    "cells": lambda: {"model": _cells()},
    "series": lambda: {"model": _series()},
}


def _numbers_in(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [x for item in items for x in _numbers_in(item)]
    return [value] if isinstance(value, int | float) else []


def assert_holds_no_row(path, columns=(PAY, SCORES, RECORDS)):
    entries = dict(np.load(path))
    header = entries.pop("header").tobytes().decode()
    texts = [str(x.tolist()) for x in entries.values() if x.dtype.kind == "U"]
    assert "secret" not in " ".join([header, *texts])
    arrays = [x * 1.0 for x in entries.values() if x.dtype.kind in "biuf"]
    numbers = np.concatenate([_numbers_in(json.loads(header)), *map(np.ravel, arrays)])
    for planted in columns:
        # A file does hold the extremes of each column that the fit was given.
        inner = np.sort(planted)[1:-1]
        assert not np.isclose(numbers[:, None], inner, rtol=1e-9, atol=0).any()
        assert not np.isin(numbers, inner.astype("float32")).any()
    return arrays


@pytest.mark.filterwarnings("ignore:This model could be grouped")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(x, marks=[pytest.mark.slow] if x in ("table", "cells", "series") else [])
        for x in KINDS
    ],
)
def test_a_file_holds_no_label_and_no_value_of_a_row(kind, tmp_path):
    options = KINDS[kind]()
    approx = fit(3, checkpoint=tmp_path / "checkpoint", **options)
    approx.save(tmp_path / "fit")
    columns = (PAY, SCORES, RECORDS)
    if kind == "table":
        columns = (HOLED.pay.dropna(), HOLED.score.dropna())
    for name in ("checkpoint", "fit"):
        arrays = assert_holds_no_row(tmp_path / name, columns)
        # Only a global variable with an entry for each row has arrays of that length.
        if kind not in ("global groups", "whole"):
            assert not [x for x in arrays if {N, 3 * N, len(approx._fit.split.train)} & {*x.shape}]
    loaded = pv.load(tmp_path / "fit", options["model"], data=options.get("data"))
    assert_same_fit(loaded.refine(2, False), approx.refine(2, False))


@pytest.mark.slow
def test_a_calibrated_file_holds_no_row(tmp_path):
    fit(0, model=_long(), group="who").calibrate(100, progressbar=False).save(tmp_path / "fit")
    assert not [x for x in assert_holds_no_row(tmp_path / "fit") if N in x.shape]


def test_a_file_of_format_2_loses_its_rows_when_it_is_saved_again(tmp_path):
    old = fits.FOLDER / "format2_tabular_vae.npz"
    assert any("person 7" in x.tolist() for x in np.load(old).values() if x.dtype.kind == "U")
    pv.load(old).save(tmp_path / "fit")
    arrays = np.load(tmp_path / "fit").values()
    assert not [x for x in arrays if x.shape == (len(kinds.TABLE),)]
    assert pv.load(tmp_path / "fit", data=kinds.TABLE).encode()["row"][7] == "person 7"


@pytest.mark.filterwarnings("ignore:This model could be grouped")
def test_the_labels_of_a_global_variable_are_checked_by_their_digest(tmp_path):
    fit(0, model=_long()).save(tmp_path / "fit")
    assert (
        pv.load(tmp_path / "fit", _long()).sample(2, calibrate=False).posterior["person"][3]
        == PEOPLE[3]
    )
    with pytest.raises(ValueError, match="labels of 'person' are not those that were saved"):
        pv.load(tmp_path / "fit", _long(PEOPLE[::-1]))


def test_a_change_that_only_the_training_rows_show_is_noticed(tmp_path):
    def model(function):
        with pm.Model() as declared:
            x = pm.Data("x", PAY)
            # No made-up row is exactly this one's.
            mean = pt.switch(pt.eq(x, PAY[5]), function(x), x) + pv.param("shift", 0.0)
            pm.Normal("y", mean, 1, observed=PAY + 1)
        return declared

    fit(0, model=model(pt.sin)).save(tmp_path / "fit")
    with pytest.raises(ValueError, match="density or the q of 'y' is not the one"):
        pv.load(tmp_path / "fit", model(pt.cos))


def _document(size):
    return {"values": np.full(size, size)}


def test_saves_to_one_path_at_once_leave_one_whole_file(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            sizes = [10, 300_000, 1000, 200_000]
            list(pool.map(lambda n: archive.write(tmp_path / "fit", _document(n)), sizes))
            with open(tmp_path / "fit", "rb") as file:
                values = archive.read(file)[0]["values"]
            assert (values == len(values)).all()
    assert os.listdir(tmp_path) == ["fit"]


@pytest.mark.parametrize("is_locked", [False, True])
def test_an_overwrite_keeps_the_mode_and_follows_a_link(tmp_path, is_locked):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / "fit", tmp_path / "latest"
    link.symlink_to(target)
    archive.write(link, _document(1), is_locked)
    (tmp_path / "plain").touch()
    assert target.stat().st_mode == (tmp_path / "plain").stat().st_mode
    target.chmod(0o600)
    archive.write(link, _document(2), is_locked)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert np.load(target)["arr_0"].tolist() == [2, 2]


def test_an_error_names_the_path_that_was_given(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device", "elsewhere.partial")

    archive.write(tmp_path / "fit", _document(1))
    monkeypatch.setattr(archive.os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: '.*/fit'$"):
        archive.write(tmp_path / "fit", _document(2))
    assert os.listdir(tmp_path) == ["fit"] and np.load(tmp_path / "fit")["arr_0"] == [1]
    with pytest.raises(ValueError, match="nowhere/fit"):
        archive.write(tmp_path / "nowhere" / "fit", _document(2))


def test_a_file_that_an_old_numpy_wrote_opens(tmp_path):
    """Before 2.2, savez stored its argument allow_pickle as one more array."""
    path = fits.FOLDER / "format2_conv_vae.npz"
    copy = tmp_path / "fit.npz"
    copy.write_bytes(path.read_bytes())
    with zipfile.ZipFile(copy, "a") as file, file.open("allow_pickle.npy", "w") as entry:
        np.save(entry, False)
    assert_same_fit(pv.load(copy), pv.load(path))
