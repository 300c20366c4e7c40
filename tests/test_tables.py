"""Mixed tables in and out, and graded answers."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logsumexp

import pm_vae as pv
from tests.truth import LinearGaussian, fit

KINDS = {
    "height": "real",
    "born": "real",
    "income": "positive",
    "claims": "positive",
    "visits": "count",
    "smokes": "boolean",
    "insured": "boolean",
    "city": "category",
    "plan": "category",
    "band": "ordered",
    "rating": "ordered",
}


def people(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)

    def near(noise=0.4):
        return z + noise * rng.normal(size=n)

    columns = {
        "height": (170 + 8 * near()).astype("float32"),
        "born": np.round(1970 + 10 * near()).astype("int16"),
        "income": np.exp(10 + 0.7 * near()),
        "claims": np.exp(near()) * (near() > 0),
        "visits": pd.array(rng.poisson(np.exp(1 + 0.7 * z)), "Int64"),
        "smokes": pd.array(near() > 0.3, "boolean"),
        "insured": near() > -0.5,
        "city": np.array(["Oslo", "Lima", "Pune"])[np.digitize(near(), [-0.5, 0.5])],
        "plan": pd.Categorical(np.where(near() > 0, 7, 3), [7, 3, 5]),
        "band": pd.cut(near(), [-9, -1, 0, 1, 9]),
        "rating": np.digitize(near(), [-1.2, -0.4, 0.4, 1.2]) + 1.0,
    }
    return pd.DataFrame(columns, pd.Index([f"p{i}" for i in range(n)], name="person"))


def holed(frame, seed=1):
    gone = pd.DataFrame(
        np.random.default_rng(seed).random(frame.shape) < 0.2, frame.index, frame.columns
    )
    gone[["born", "insured"]] = False
    return frame.mask(gone)


WHOLE = people(800)
HOLED = holed(WHOLE)


@pytest.fixture(scope="module")
def approx():
    return fit(model=pv.models.tabular_vae(HOLED, 2))


def assert_in_support(frame):
    assert not frame.isna().any().any()
    assert (frame.income > 0).all() and (frame[["claims", "visits"]] >= 0).all().all()
    assert set(frame.city) == {"Oslo", "Lima", "Pune"} and set(frame.rating) == {1, 2, 3, 4, 5}


def test_the_choices(caplog):
    assert pv.models.column_likelihoods(HOLED).to_dict() == KINDS
    chosen = {"rating": "category", "visits": "real"}
    assert pv.models.column_likelihoods(HOLED, chosen).to_dict() == KINDS | chosen
    model = pv.models.tabular_vae(
        HOLED[["height", "visits", "born"]], likelihoods={"visits": "real"}
    )
    assert [rv.name for rv in model.observed_RVs] == ["real"]
    assert "real: 'height', 'visits', 'born'" in caplog.text


@pytest.mark.parametrize(
    ("column", "problem"),
    [
        (np.arange(100)[::-1] + 1000, "identifier"),
        ([f"A-{i}" for i in range(100)], "identifier or free text"),
        (["2020-01-01", "2021-03-04"] * 50, "dates"),
        (["n/a", *map(str, np.arange(99) / 7)], "numbers as text"),
        ([f"{1001.5 * i:,}" for i in range(100)], "numbers as text"),
        ([[1, 2]] * 100, "lists"),
        (np.full(100, np.nan), "nothing observed"),
        (np.r_[np.inf, np.linspace(-1, 1, 99)], "cannot be 'real', since row p0 has inf"),
    ],
)
def test_an_unusable_column_is_named(column, problem):
    with pytest.raises(ValueError, match=f"column 'odd'.*{problem}"):
        pv.models.tabular_vae(people(100).assign(odd=column))


def test_spellings_of_one_category_get_a_warning():
    with pytest.warns(UserWarning, match="'city' has ' Oslo', 'OSLO', 'Oslo', which count"):
        pv.models.column_likelihoods(pd.DataFrame({"city": ["Oslo", "OSLO", " Oslo", "Lima"] * 9}))


def test_a_few_counts_without_a_zero_are_no_rating():
    visits = np.repeat(np.arange(1, 10), [4, 6, 7, 6, 4, 3, 2, 2, 1])
    assert pv.models.column_likelihoods(pd.DataFrame({"visits": visits}))["visits"] == "count"


def test_a_wrong_choice_is_named():
    for chosen, message in [
        ({"height": "count"}, "'height' cannot be 'count'"),
        ({"city": "ordered"}, "'city' is text, whose order"),
        ({"hight": "real"}, "'hight', which the frame lacks"),
        ({"height": "normal"}, "'height' must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            pv.models.tabular_vae(WHOLE, likelihoods=chosen)


@settings(max_examples=60)
@given(st.lists(st.floats(-1e6, 1e6) | st.integers(-3, 30) | st.none(), min_size=1, max_size=11))
def test_any_numbers_get_a_kind_that_holds_them(values):
    x = pd.Series([*values, 2], dtype=float)
    kind, seen = (
        pv.models.column_likelihoods(x.to_frame("x"))["x"] if x.nunique() < 12 else "real",
        x.dropna(),
    )
    assert kind in ("real", "ordered", "category") or (seen >= 0).all()
    assert kind != "count" or (seen % 1 == 0).all()


@pytest.mark.slow
def test_imputing_keeps_the_frame_and_beats_the_margins(approx):
    filled, gone = approx.impute(as_frame=True), HOLED.isna()
    pd.testing.assert_frame_equal(filled.mask(gone), HOLED, check_exact=True)
    assert_in_support(filled)
    for name in ("height", "visits", "income"):
        errors = (filled[name] - WHOLE[name])[gone[name]].astype(float)
        assert np.mean(errors**2) < 0.6 * WHOLE[name][gone[name]].var()
    for name in ("smokes", "city", "plan", "band", "rating"):
        base = WHOLE[name].value_counts(normalize=True).max()
        assert (filled[name] == WHOLE[name])[gone[name]].mean() > base + 0.12


@pytest.mark.slow
def test_new_frames_in_any_order_and_library(approx):
    new = holed(people(40, 5)).iloc[:, ::-1].assign(note="kept")
    filled = approx.impute(new, as_frame=True)
    pd.testing.assert_frame_equal(filled.mask(new.isna()), new, check_exact=True)
    other = pl.from_pandas(
        new.assign(band=new.band.cat.rename_categories(str), plan=new.plan.astype(float))
    )
    np.testing.assert_allclose(approx.impute(other, as_frame=True).income, filled.income)
    first, second = approx.impute(new, 50, draws=2, as_frame=True)
    pd.testing.assert_frame_equal(first.mask(new.isna()), new, check_exact=True)
    assert ((first.income != second.income) == new.income.isna()).all()
    with pytest.raises(ValueError, match=r"no column.*'income'"):
        approx.impute(new.drop(columns="income"))
    with pytest.raises(ValueError, match="'Rome' in row 0"):
        approx.impute(new.assign(city="Rome"))


@pytest.mark.slow
def test_generated_rows_look_like_the_data(approx, tmp_path):
    new = approx.generate(4000, as_frame=True)
    pd.testing.assert_series_equal(new.dtypes, HOLED.dtypes)
    assert_in_support(new)
    numbers = ["height", "born", "income", "claims", "visits", "rating"]
    for name in numbers:
        assert stats.ks_2samp(new[name].astype(float), WHOLE[name].astype(float)).statistic < 0.08
    np.testing.assert_allclose(
        new[numbers].corr("spearman"), WHOLE[numbers].corr("spearman"), atol=0.1
    )
    approx.save(tmp_path / "fit.npz")
    again = pv.load(tmp_path / "fit.npz").generate(4000, as_frame=True)
    pd.testing.assert_frame_equal(again, new)


@pytest.mark.slow
def test_a_small_table_comes_back_as_it_was():
    frame = HOLED[["city", "visits", "height"]].iloc[:60]
    approx = fit(20, model=pv.models.tabular_vae(frame, 1, hidden=[4]))
    filled = approx.impute(n_samples=10, as_frame=True)
    pd.testing.assert_frame_equal(filled.mask(frame.isna()), frame, check_exact=True)
    assert not filled.isna().any().any()
    pd.testing.assert_series_equal(approx.generate(5, as_frame=True).dtypes, frame.dtypes)


def test_any_model_gives_frames(rng):
    frame = pd.DataFrame({"site": ["n", "s"] * 20, "count": pd.array(rng.poisson(3, 40), "Int32")})
    frame.loc[::5, "count"] = pd.NA
    with pm.Model():
        site = pv.Data("where", frame.site, categories=["n", "s"])
        rate = pm.math.exp(pv.param("rate", np.log([2.2, 6.8]))[site])
        pm.Poisson("y", rate, observed=pv.Data("counts", frame["count"]))
        approx = fit(0)
    expected = frame.fillna({"count": frame.site.map({"n": 2, "s": 7})})
    pd.testing.assert_frame_equal(approx.impute(as_frame=True), expected)
    pd.testing.assert_frame_equal(approx.impute(frame[:7], as_frame=True), expected[:7])
    new = approx.generate(2000, as_frame=True)
    np.testing.assert_allclose(new.groupby("site")["count"].mean(), [2.2, 6.8], rtol=0.06)
    assert list(fit(0, model=LinearGaussian().model()).generate(2, as_frame=True)) == [
        f"obs_{i}" for i in range(5)
    ]


def test_images_are_no_frame(digits):
    with pytest.raises(ValueError, match="'obs' has more than one axis"):
        fit(0, model=pv.models.vae(digits.x_test, 2)).impute(as_frame=True)


def _log_likelihood(answers, slopes, cuts):
    """By quadrature over one or two traits."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(25)
    grid = np.stack(np.meshgrid(*[np.arange(25)] * slopes.shape[1]), -1).reshape(
        -1, slopes.shape[1]
    )
    above = expit((nodes[grid] @ slopes.T)[..., None] - cuts)
    chances = -np.diff(above, prepend=1, append=0)[:, np.arange(len(cuts)), answers]
    return logsumexp(
        np.log(chances).sum(axis=2).T + np.log(weights[grid] / weights.sum()).sum(axis=1), axis=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "n_traits"),
    [("graded", 1), pytest.param("graded", 2, marks=pytest.mark.exhaustive), ("2PL", 2)],
)
def test_item_response_reaches_the_likelihood_of_the_truth(kind, n_traits, rng, tmp_path):
    slopes = rng.uniform(0.8, 2, (10, n_traits)) * rng.choice([-1, 1], (10, n_traits))
    cuts = np.sort(rng.normal(0, 1.5, (10, 4 if kind == "graded" else 1)), axis=1)
    scores = rng.logistic(rng.normal(size=(1500, n_traits)) @ slopes.T)
    answers = (scores[..., None] > cuts).sum(axis=2)
    frame = pd.DataFrame(answers + (kind == "graded"), columns=list("abcdefghij"))
    model = pv.models.item_response(frame, kind=kind, n_traits=n_traits)
    approx = fit(2500, model=model, objective=pv.IWAE(10))
    found = approx.point_estimates
    own = found["cutpoints"] if kind == "graded" else -found["intercept"][:, None]
    exact = _log_likelihood(answers, found["discrimination"].reshape(10, -1), own)
    assert exact.sum() > _log_likelihood(answers, slopes, cuts).sum()
    approx.save(tmp_path / "fit.npz")
    evidence = pv.load(tmp_path / "fit.npz").log_evidence(frame.iloc[:200, ::-1])["log_evidence"]
    assert np.abs(evidence - exact[:200]).mean() < 0.02
