"""Forecasts for groups that were in the fit, against the closed forms of a linear mixed model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pm_vae as pv
from tests import mixed
from tests.mixed import BETA, SIGMA, exact, visits
from tests.truth import fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRAIN = visits([0, 1, 2, 3, 5, 8, 13, 4, 4, 4])
NAMES = np.array([f"p{i:03}" for i in range(10)])


@pytest.fixture(scope="module")
def approx():
    """Its global values are the true ones, so every answer has a closed form."""
    return fit(0, model=mixed.model(TRAIN, 10), group="idx")


def forecast(rows, seen):
    """The mean and sd of each row's outcome, given all that was `seen` of its group."""
    mean, cov, _ = exact(seen, rows.idx)
    x = np.c_[np.ones(len(rows)), rows.t]
    sd = np.sqrt(np.einsum("ij,ijk,ik->i", x, cov, x) + SIGMA**2)
    return ((BETA + mean) * x).sum(axis=1), sd


NEXT = pd.DataFrame({"idx": [6, 2, 6, 0, 9], "t": [4.0, 3, 5, 1, 2], "y": np.nan}, list("vwxyz"))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.assign(idx=NAMES[x.idx]),
        lambda x: x.assign(idx=NAMES[x.idx]).rename(columns={"idx": "patient"}),
        lambda x: {name: x[name].tolist() for name in x},
    ],
)
def test_a_forecast_remembers_the_group(approx, form):
    mean, sd = forecast(NEXT, TRAIN)
    for found in (approx.impute(form(NEXT), 4000), approx.reconstruct(form(NEXT), 4000)):
        np.testing.assert_array_less(np.abs(found["y"] - mean) / sd, 0.07)


@pytest.mark.slow
def test_every_result_has_the_history_and_only_the_rows_given(approx):
    mean, sd = forecast(NEXT, TRAIN)
    frame = approx.impute(NEXT, 4000, as_frame=True)
    pd.testing.assert_frame_equal(frame.assign(y=np.nan), NEXT)
    np.testing.assert_array_less(np.abs(frame.y - mean) / sd, 0.07)
    draws = approx.impute(NEXT, 10, draws=400)["y"]
    np.testing.assert_allclose(draws.std("draw"), sd, rtol=0.15)
    effects = exact(TRAIN, [0, 2, 6, 9])[0]
    encoded = approx.encode(NEXT, var_names=["mean"])
    np.testing.assert_allclose(encoded["z_mean"].values @ mixed.CHOL.T, effects, atol=1e-8)
    idata = approx.sample(2000, NEXT)
    for found in (encoded["mean_mean"], idata.predictions["mean"].mean(("chain", "draw"))):
        assert found["visit"].values.tolist() == list("vwxyz")
        np.testing.assert_array_less(np.abs(found - mean) / sd, 0.1)
    assert idata.predictions_constant_data["t"].values.tolist() == NEXT.t.tolist()


@settings(max_examples=8)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=10).filter(any), st.integers(1, 99))
def test_known_says_whether_new_outcomes_join_the_old(approx, sizes, seed):
    new = visits(sizes, seed)
    labels = np.unique(new.idx)
    for known, seen in [(True, pd.concat([TRAIN, new])), (False, new), (None, new)]:
        found = approx.encode(new, known=known)["z_mean"].values @ mixed.CHOL.T
        np.testing.assert_allclose(found, exact(seen, labels)[0], atol=1e-8)


def test_new_observations_are_scored_given_the_history(approx):
    new = visits([0, 2, 0, 0, 3], seed=1)
    idata = approx.sample(1, new, log_likelihood=True, n_samples=10, known=True)
    expected = exact(pd.concat([TRAIN, new]), [1, 4])[2] - exact(TRAIN, [1, 4])[2]
    np.testing.assert_allclose(idata.predictions_log_likelihood["y"][0, 0], expected, atol=1e-6)


def test_what_is_left_out_or_unknown_is_said(approx):
    both = pd.DataFrame({"idx": [6, 6, 5, 77], "t": [1.0, 4, 4, 4], "y": [0.5, *[np.nan] * 3]})
    with pytest.warns(UserWarning, match="groups 6 were also in the fit.*known=True"):
        found = approx.impute(both, 4000)["y"]
    mean, sd = forecast(both, pd.concat([both, TRAIN[TRAIN.idx == 5]]))
    np.testing.assert_array_less((np.abs(found - mean) / sd)[1:], 0.07)
    found, (mean, sd) = approx.impute(both, 4000, known=False)["y"], forecast(both, both)
    np.testing.assert_array_less((np.abs(found - mean) / sd)[1:], 0.07)
    with pytest.warns(UserWarning, match="The fit had no groups 77"):
        approx.encode(both, known=True)
    with pytest.warns(UserWarning, match="'P005 ', which count as new groups"):
        approx.encode(NEXT.assign(idx="P005 "))
    with pytest.raises(ValueError, match="known must be one of"):
        approx.encode(both, known="yes")


def test_a_fit_without_its_rows_says_that_it_needs_them(approx, tmp_path):
    approx.save(tmp_path / "fit")
    bare = pv.load(tmp_path / "fit", mixed.model(visits([1, 2]), 2))
    for data, known in [(NEXT, None), (TRAIN, True)]:
        with pytest.raises(ValueError, match=r"without its training data.*data=.*known=False"):
            bare.encode(data, known=known)
    np.testing.assert_allclose(bare.encode(NEXT, known=False)["z_mean"], 0, atol=1e-9)
    whole = pv.load(tmp_path / "fit", mixed.model(TRAIN, 10))
    assert whole.encode(NEXT).identical(approx.encode(NEXT))


LEVELS, ARMS = np.array([-4.0, 0.0, 4.0]), np.array([0.0, 1.0, 1.0])


def _levels(labels):
    idx = np.repeat(np.arange(3), 4)
    with pm.Model(coords={"subject": labels}):
        u = pm.Normal("u", pm.Data("arm", ARMS, dims="subject"), 100, dims="subject")
        pm.Normal("y", u[pm.Data("g", idx)], 0.1, observed=LEVELS[idx])
        return fit(0, group="g")


def _level_of(approx, name, label, arm=1.0):
    return approx.encode(pd.DataFrame({name: [label], "arm": arm, "y": np.nan}))["u_mean"].item()


def test_a_number_that_is_a_label_and_a_position_is_never_guessed():
    approx = _levels([1, 2, 3])
    assert _level_of(approx, "subject", 2) == pytest.approx(0, abs=1e-3)
    with pytest.raises(ValueError, match=r"'g', 2 could name more than one group.*'subject'"):
        _level_of(approx, "g", 2)
    with pytest.raises(ValueError, match="'arm' has one entry per group, and for 2 it is not"):
        _level_of(approx, "subject", 2, arm=0.0)


def test_a_date_is_found_in_any_form():
    days = pd.date_range("2024-01-01", periods=3)
    approx = _levels(days.date)
    for label in (days[2], days[2].date(), "2024-01-03", 2):
        assert _level_of(approx, "g", label) == pytest.approx(4, abs=1e-3)


@pytest.mark.slow
def test_groups_with_equal_contents_have_errors_of_their_own():
    idx, y = np.repeat(np.arange(400), 3), np.tile([1, 0, 0], 400)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("u", 0, 3, shape=400)[idx], observed=y)
        approx = fit(0, group="auto")
    grid = np.linspace(-15, 15, 3001)
    p, prior = 1 / (1 + np.exp(-grid)), np.exp(-(grid**2) / 18)
    evidence = np.log((p * (1 - p) ** 2) @ prior / prior.sum())
    found = approx.log_evidence(n_samples=200)
    pointwise = approx.sample(1, log_likelihood=True).log_likelihood["y"].values.ravel()
    for errors in (found["log_evidence"].values - evidence, pointwise - evidence):
        assert abs(errors.mean()) < 0.3 * errors.std()
    for values in (approx.elbo()["elbo"], approx.reconstruct()["y"][::3]):
        assert len(np.unique(values)) == 400


def test_groups_that_were_held_out_are_remembered_too():
    named = TRAIN.assign(idx=NAMES[TRAIN.idx])
    train, held = named[TRAIN.idx < 6], named[TRAIN.idx >= 6]
    approx = fit(0, model=mixed.model(TRAIN, 10), group="idx", data=train, validation=held)
    rows = NEXT[NEXT.idx > 0]
    mean, sd = forecast(rows, TRAIN)
    found = approx.impute(rows.assign(idx=NAMES[rows.idx]), 4000)["y"]
    np.testing.assert_array_less(np.abs(found - mean) / sd, 0.07)
    with pytest.warns(UserWarning, match="the fit's groups are labelled by text"):
        approx.impute(rows, 4000)
    with pytest.warns(UserWarning, match="counts them twice"):
        approx.encode(held, known=True)
