"""Fits and results with `group=`, against the closed forms of a linear mixed model."""

import pickle
import warnings

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_vae as pv
from tests import mixed
from tests.mixed import BETA, SIGMA, exact, visits
from tests.truth import assert_same_fit, fit

SIZES = [0, *np.random.default_rng(0).integers(1, 11, 59)]
TRAIN = visits(SIZES).set_axis(np.arange(sum(SIZES)) + 100)


def _free(frame=TRAIN, n_groups=60):
    return mixed.model(frame, n_groups, lambda: pm.Normal("beta", 0, 5, dims="effect"))


@pytest.fixture(scope="module")
def known():
    """A fit whose global values are the true ones."""
    return fit(5, model=mixed.model(TRAIN, 60), group="idx")


def test_new_groups_of_any_size_get_the_closed_form(known):
    new = visits([1, 1, 1, 5, 40, 40, 700], seed=1)
    new["idx"] = np.array(list("gfedcba"))[new.idx]
    mean, cov, evidence = exact(new)
    sd = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    found = known.encode(new, var_names=["u"], n_samples=4000)
    assert found["patient"].values.tolist() == list("abcdefg")
    np.testing.assert_array_less(np.abs(found["u_mean"] - mean) / sd, 0.07)
    np.testing.assert_allclose(found["u_sd"], sd, rtol=0.05)
    np.testing.assert_allclose(found["z_mean"].values @ mixed.CHOL.T, mean, atol=1e-8)
    np.testing.assert_allclose(known.log_evidence(new, 100)["log_evidence"], evidence, atol=1e-6)


def test_the_models_own_groups_keep_their_labels_even_without_observations(known):
    found = known.log_evidence(n_samples=100)["log_evidence"]
    assert found["patient"].values.tolist() == [f"p{i:03}" for i in range(60)]
    np.testing.assert_allclose(found, exact(TRAIN, range(60))[2], atol=1e-6)
    assert "Grouped by 'idx'" in repr(known) and "60 groups" in repr(known)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=25), st.integers(0, 99))
def test_neither_order_nor_labels_change_a_score(known, sizes, seed):
    frame = visits(sizes, seed)
    twin = frame[frame.idx == 0].assign(idx=len(sizes))
    frame = pd.concat([frame, twin], ignore_index=True)
    labels = np.random.default_rng(seed).permutation(len(sizes) + 1) * 7 + 1000
    other = frame.assign(idx=labels[frame.idx]).sample(frac=1, random_state=seed)
    before, after = known.elbo(frame)["elbo"], known.elbo(other)["elbo"]
    before, after = before.values, after.sel(patient=labels).values
    # Twins have independent noise, and nothing but a label tells which is which.
    twins = [0, -1]
    np.testing.assert_allclose(np.sort(after[twins]), np.sort(before[twins]), rtol=1e-12)
    np.testing.assert_allclose(after[1:-1], before[1:-1], rtol=1e-12)


@pytest.mark.slow
def test_neither_order_nor_labels_change_a_fit():
    labels = np.random.default_rng(0).permutation(60)
    other = TRAIN.assign(idx=labels[TRAIN.idx]).sample(frac=1, random_state=0)
    options = {"group": "patient", "batch_size": 16, "validation": 0.2}
    first, second = (fit(30, model=_free(frame), **options) for frame in (TRAIN, other))
    assert_same_fit(first, second)
    assert "48 groups" in repr(first)
    assert np.isfinite(first.elbo_trace["validation_elbo"]).all()


@pytest.mark.slow
def test_future_observations_are_predicted_in_the_order_given(known):
    new = visits([4, 1, 9, 3], seed=2).set_axis([f"v{i}" for i in range(17)])
    new.loc[(new.t > 2) | (new.idx == 3), "y"] = np.nan
    mean, cov, _ = exact(new)
    x, unseen = np.c_[np.ones(17), new.t], new.y.isna()
    expected = ((BETA + mean)[new.idx] * x).sum(axis=1)
    sd = np.sqrt(np.einsum("ij,ijk,ik->i", x, cov[new.idx], x) + SIGMA**2)
    found = known.reconstruct(new, 4000, known=False)["y"]
    assert found["visit"].values.tolist() == new.index.tolist()
    np.testing.assert_array_less(np.abs(found - expected) / sd, 0.07)
    filled = known.impute(new, 4000, known=False)["y"]
    np.testing.assert_array_less(np.abs(filled - new.y.where(~unseen, expected)) / sd, 0.07)
    draws = known.impute(new, 10, draws=400, known=False)["y"]
    np.testing.assert_allclose(draws.std("draw"), sd * unseen, rtol=0.15, atol=1e-9)
    np.testing.assert_array_less(np.abs(draws.mean("draw") - filled) / sd, 0.25)


def test_draws_serve_pymc_and_have_each_groups_correlation(known):
    idata, (mean, cov, _) = known.sample(2000, calibrate=False), exact(TRAIN, range(60))
    u = idata.posterior["u"].values[0] - mean
    found = np.einsum("dgi,dgj->gij", u, u) / 2000
    sd = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    np.testing.assert_array_less(np.abs(found - cov) / sd[:, None] / sd[:, :, None], 0.15)
    expected = ((BETA + mean)[TRAIN.idx] * np.c_[np.ones(len(TRAIN)), TRAIN.t]).sum(axis=1)
    np.testing.assert_allclose(idata.posterior["mean"].mean(("chain", "draw")), expected, atol=0.05)
    np.testing.assert_array_equal(idata.observed_data["y"], TRAIN.y)
    drawn = pm.sample_posterior_predictive(idata, known.model, progressbar=False, random_seed=1)
    assert drawn.posterior_predictive["visit"].values.tolist() == TRAIN.index.tolist()
    found = drawn.posterior_predictive["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(found, expected, atol=0.06)


def test_decode_and_generate_give_long_data(known):
    design = {"idx": ["b", "a", "b"], "t": [1.0, 2.0, 3.0]}
    z = np.array([[1.0, 0.0], [0.0, 1.0]])
    effects = (BETA + z @ mixed.CHOL.T)[[1, 0, 1]]
    expected = effects[:, 0] + effects[:, 1] * design["t"]
    np.testing.assert_allclose(known.decode({"z": z}, design)["y"], expected)
    made = known.generate(3000, {"idx": [0, 0], "t": [0.0, 2.0]})["y"]
    pairs = made.to_dataframe().pivot(index="idx", columns="t", values="y")
    x = np.array([[1, 0], [1, 2]]) @ mixed.CHOL
    np.testing.assert_allclose(pairs.cov(), x @ x.T + SIGMA**2 * np.eye(2), rtol=0.1)
    assert set(known.generate(5)["idx"].values) <= set(range(5))


@pytest.mark.slow
def test_global_posterior_and_leaving_a_group_out():
    approx = fit(4000, model=_free(), group="auto", global_guide="fullrank")
    precisions, pulls = [], []
    for _, own in TRAIN.groupby("idx"):
        x = np.c_[np.ones(len(own)), own.t]
        noise = x @ mixed.CHOL @ mixed.CHOL.T @ x.T + SIGMA**2 * np.eye(len(own))
        precisions.append(x.T @ np.linalg.solve(noise, x))
        pulls.append(x.T @ np.linalg.solve(noise, own.y))
    cov = np.linalg.inv(sum(precisions) + np.eye(2) / 25)
    sd = np.sqrt(np.diag(cov))
    np.testing.assert_array_less(np.abs(approx.mean.eval() - cov @ sum(pulls)) / sd, 0.15)
    np.testing.assert_allclose(approx.std.eval(), sd, rtol=0.1)
    idata = approx.sample(300, log_likelihood=True, n_samples=10, calibrate=False)
    assert idata.log_likelihood["y"].dims == ("chain", "draw", "patient")
    beta = idata.posterior["beta"].values[0, 7]
    moved = TRAIN.assign(y=TRAIN.y - (beta - BETA) @ np.stack([np.ones(len(TRAIN)), TRAIN.t]))
    found = idata.log_likelihood["y"][0, 7]
    np.testing.assert_allclose(found, exact(moved, range(1, 60))[2], atol=1e-5)
    with warnings.catch_warnings(action="ignore"):
        assert az.loo(idata).n_data_points == 59
    assert not approx.diagnose().warnings


@pytest.mark.slow
def test_a_very_large_group_counts_in_full():
    frame = visits([3] * 300 + [6000])
    approx = fit(
        epochs=1, model=mixed.model(frame, 301), group="idx", batch_size=7, objective=pv.IWAE(2)
    )
    # The bound is exact, and 301 groups make 43 equal batches.
    expected = approx.log_evidence(n_samples=2)["log_evidence"].values.sum()
    assert -approx.hist.mean() == pytest.approx(expected, rel=1e-9)
    small = frame[frame.idx < 300]
    assert expected < exact(small)[2].sum() - 2000


@pytest.mark.parametrize(
    "form",
    [
        lambda x: {name: x[name].tolist() for name in x},
        lambda x: x.assign(idx=pd.Categorical(x.idx, list("cba")), unused="text"),
        lambda x: x.rename(columns={"idx": "patient"}),
        lambda x: x.assign(idx=x.idx.map(dict(zip("abc", [2.0, 10.0, 11.0])))),
        lambda x: x.assign(
            idx=pd.to_datetime(x.idx.map(dict(zip("abc", ["2020", "2021", "2022"]))))
        ),
        lambda x: x.convert_dtypes(),
        pl.from_pandas,
    ],
)
def test_long_data_in_any_form(known, form):
    frame = visits([2, 3, 4])
    frame["idx"] = np.array(list("abc"))[frame.idx]
    np.testing.assert_array_equal(known.elbo(form(frame))["elbo"], known.elbo(frame)["elbo"])


@pytest.mark.parametrize(
    ("value", "problem"), [(-1, "negative"), (0.5, "whole"), (np.nan, "missing"), (None, "missing")]
)
def test_a_bad_index_in_new_data_is_named_with_its_row(known, value, problem):
    with pytest.raises(ValueError, match=f"'idx'.*{problem}.*row 2 "):
        known.encode({"idx": [0, 1, value], "t": [0, 1, 2], "y": [0, 1, 2]})


@pytest.mark.parametrize(("value", "problem"), [(-1, "negative"), (60, "from 0 to 59")])
def test_a_bad_index_in_the_model_is_named_with_its_row(value, problem):
    frame = TRAIN.copy()
    frame.iloc[17, 0] = value
    with pytest.raises(ValueError, match=f"'idx'.*{problem}.*row 17 "):
        fit(1, model=_free(frame), group="idx")


def test_a_bad_observation_is_named_with_its_row(known):
    frame = visits([5, 5]).set_axis(list("abcdefghij"))
    frame.loc["h", "t"] = np.nan
    with pytest.raises(ValueError, match=r"'t' is a covariate.*row 7 \(labelled h\)"):
        known.elbo(frame)
    with pytest.raises(ValueError, match="no column for 't'"):
        known.elbo(frame[["idx", "y"]])
    with pytest.raises(ValueError, match="var_names has 'nothing'"):
        known.encode(var_names=["nothing"])


@pytest.mark.slow
def test_saving_checkpoints_and_pickles(tmp_path):
    def interrupt(approx, losses, i):
        if i == 7:
            raise KeyboardInterrupt

    options = {"group": "idx", "batch_size": 16, "objective": pv.IWAE(3)}
    path, whole = tmp_path / "fit.npz", fit(20, model=_free(), **options)
    fit(20, model=_free(), checkpoint=path, callbacks=[interrupt], **options)
    with pytest.raises(ValueError, match="groups of 'z' in the file"), pytest.warns(UserWarning):
        fit(20, model=_free(), checkpoint=path, **options | {"group": None})
    assert_same_fit(fit(20, model=_free(), checkpoint=path, **options), whole)
    new = visits([2, 3], seed=5)
    for other in (pv.load(path, _free(visits([1, 2]), 2)), pickle.loads(pickle.dumps(whole))):
        np.testing.assert_allclose(other.elbo(new)["elbo"], whole.elbo(new)["elbo"])


@pytest.mark.slow
def test_data_in_place_of_the_models_own():
    labelled = TRAIN.assign(idx=[f"n{i}" for i in TRAIN.idx])
    approx = fit(
        3, model=mixed.model(visits([1, 2]), 2), group="idx", data=labelled, validation=visits([4])
    )
    found = approx.log_evidence(n_samples=10)["log_evidence"]
    np.testing.assert_allclose(found, exact(labelled)[2], atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_numba_takes_the_same_steps():
    options = {"group": "idx", "batch_size": 16}
    on_jax, on_numba = (fit(8, model=_free(), backend=x, **options) for x in ("jax", "numba"))
    assert_same_fit(on_jax, on_numba, 1e-6)


@pytest.mark.slow
def test_a_chosen_guide_reads_a_group_as_a_set():
    frame, guide = visits(np.resize(np.arange(1, 11), 2000)), pv.guides.FullRank()
    approx = fit(6000, model=mixed.model(frame, 2000), local_rv={"z": guide})
    new = visits([1, 2, 5, 5, 9, 10, 60], seed=3)
    mean, cov, evidence = exact(new)
    found = approx.encode(new, var_names=["u"])
    errors = np.abs(found["u_mean"] - mean) / np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
    np.testing.assert_array_less(errors, 0.5)
    np.testing.assert_allclose(approx.log_evidence(new)["log_evidence"], evidence, atol=0.05)
    alone = approx.encode(new[new.idx == 2].iloc[::-1])["z_mean"]
    np.testing.assert_allclose(alone[0], found["z_mean"][2], atol=1e-6)
