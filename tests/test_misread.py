"""Tables as people save them get a message with the cause and the fix, and honest ones get none."""

import io
import warnings

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pm_vae as pv
from tests.truth import fit

N = 120
RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "height": RNG.normal(170, 8, N).round(1),
        "kids": RNG.poisson(1.5, N),
        "rating": RNG.integers(1, 6, N),
    }
)
KINDS = {"height": "real", "kids": "count", "rating": "ordered"}


def told(function, *args, **options):
    """The text of the warnings and of the error that a call gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            function(*args, **options)
            error = []
        except ValueError as refusal:
            error = [str(refusal)]
    return "\n".join([str(x.message) for x in caught if x.category is UserWarning] + error)


def of_column(values, **options):
    return told(pv.models.column_likelihoods, pd.DataFrame({"v": values}), **options)


def with_code(values, code, every=10):
    return np.where(np.arange(len(values)) % every == 0, code, values)


MISREAD = [
    (["0", "1", "2", "-"], "'-' for missing cells", "na_values=['-']", "null_values=['-']"),
    (["1", "?"], "'?' for missing cells", "na_values=['?']", "null_values=['?']"),
    (["0.5", "1.5", " "], "' ' for missing", "na_values", "null_values"),
    (["1", "2", "unknown"], "'unknown' for missing", "na_values", "null_values"),
    (["0", "1", "2", "3+", "NA"], "'NA', which looks like a mark", "na_values", "null_values"),
    (["owned", "rented", "?"], "'?', which looks like a mark", "na_values", "null_values"),
    (["1,5", "2", "2,25"], "decimal commas", "decimal=','", "decimal_comma=True"),
    (["1,5", "1,250", "-"], "decimal commas", "decimal=','", "null_values=['-']"),
    (["1,200.5", "900"], "commas between thousands", "thousands=','", "replace_all"),
    (["1,200", "13,000"], "commas, as in", "thousands=','", "decimal=','"),
    (["1.200,5", "900,25"], "points between thousands", "thousands='.'", "replace_all"),
    (["1\xa0200", "900"], "spaces or apostrophes", "thousands=", "replace_all"),
    (["10%", "12.5 %"], "percent signs", "converters=", "replace_all"),
    (["$1,200.50", "-$5.00"], "a currency", "converters=", "thousands=','"),
    (["12,50 €", "3 €"], "a currency", "converters=", "decimal_comma=True"),
    (["(5)", "3", "−2"], "minus signs", "converters=", "polars"),
    (["5 kg", "7 kg", "12.5 kg"], "with a unit", "converters=", "replace_all"),
    ([" 1", " 2"], "spaces around", "skipinitialspace", "strip_chars"),
    ([1.0, "1", "2"], "both 1.0 and '1'", "pd.to_numeric", "schema_overrides="),
    (["1.0", "1", "3+"], "both '1.0' and '1'", "dtype=", "schema_overrides="),
    ([1, 2, "3"], "numbers as text", "pd.to_numeric", "cast"),
]


@pytest.mark.parametrize(("cells", "cause", "fix", "other_fix"), MISREAD)
def test_numbers_as_text_are_named_with_their_fix(cells, cause, fix, other_fix):
    column = pd.Series(cells * 20, dtype=object)
    table = pd.DataFrame({"v": column, "w": np.arange(len(column)) / 7})
    for message in (
        of_column(column),
        told(pv.models.factor_analysis, table),
        told(pv.models.vae, np.ones((len(table), 2)), covariates=table),
    ):
        assert all(part in message for part in ("'v'", cause, fix, other_fix)), message
    assert of_column(column, likelihoods={"v": "category"}) == ""
    assert of_column(column.astype(str).astype("category")) == ""


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d-%b-%Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%B %d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%c",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%y %I:%M %p",
        "%H:%M",
        "%I:%M:%S %p",
        "%Y-%m",
        "%b-%y",
        "%B %Y",
        "%d-%b",
    ],
)
def test_dates_as_text(form):
    days = pd.date_range("2021-01-20 08:30", periods=6, freq="211h").repeat(9).strftime(form)
    message = of_column([*days, "?"])
    assert "'v' holds dates or times" in message and "try_parse_dates=True" in message


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        *((with_code(CLEAN.rating, x), [x]) for x in (-999, -99, -9, -1, 9, 99, 999, 9999)),
        (with_code(CLEAN.rating, 99, every=N), [99]),
        (with_code(with_code(CLEAN.rating, 98, 7), 99), [98, 99]),
        (with_code(with_code(CLEAN.rating, -1, 7), -9), [-9, -1]),
        (with_code(with_code(CLEAN.height, 9999, 7), -999), [-999, 9999]),
        (with_code(np.arange(N) % 11, -1), [-1]),
        (with_code(np.arange(N) % 2 + 1, -1), [-1]),
        (with_code(np.arange(N) % 65 + 18, 99), [99]),
        (with_code(CLEAN.height - 170, -999, every=N), [-999]),
        (with_code(CLEAN.height, 999.9).astype("float32"), [999.9]),
    ],
)
def test_codes_for_missing_cells(values, codes):
    assert f"na_values={{'v': {[str(x) for x in codes]}}}" in of_column(values)
    assert of_column(values, likelihoods={"v": "real"}) == ""
    assert of_column(pd.Categorical(values)) == ""


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "2", "3+"],
        ["18-24", "25-34", "65+", "<18"],
        ["$0-$10", "$10-$20"],
        ["1", "2", "3"],
        ["02134", "10001"],
        ["1", "2", "3", "4", "5", "other"],
        [*map(str, range(1, 23)), "X", "Y"],
        ["1st", "2nd", "3rd"],
        ["20s", "30s", "40s"],
        ["36 months", "60 months"],
        ["Jan", "Feb", "May"],
        ["+", "-"],
        ["EU", "NA", "AS"],
        ["none", "mild", "unknown"],
        [-1, 1],
        [-1, 0, 1],
        [-2, -1, 1, 2],
        [*range(-3, 4)],
        [*range(-9, 10)],
        [*range(1, 10)],
        [*range(100)],
        [1, 3, 9],
        [19, 29, 49, 99],
        [199, 499, 999],
    ],
    ids=str,
)
def test_honest_columns_are_not_accused(cells):
    assert of_column(cells * 12) == ""
    assert of_column(sorted(cells * 12)) == ""


@given(st.integers(0, 10_000), st.sampled_from([9, 99, 999]))
def test_a_count_that_reaches_a_code_is_not_accused(seed, top):
    counts = np.random.default_rng(seed).poisson(0.9 * top, 600)
    assert of_column(np.append(counts[counts <= top], top)) == ""


@given(
    st.lists(st.integers(-50, 50), min_size=1, max_size=30),
    st.sampled_from(["-", "?", ".", "--", "missing", " ", "#VALUE!"]),
)
def test_the_named_option_gives_the_numbers(numbers, marker):
    text = "v,w\n" + "".join(f"{x},0.5\n" for x in [*numbers, marker])
    for read in (pd.read_csv, pl.read_csv):
        message = told(pv.models.column_likelihoods, read(io.StringIO(text)))
        assert f"na_values={[marker]}" in message and f"null_values={[marker]}" in message
    mended = pd.read_csv(io.StringIO(text), na_values=[marker])
    np.testing.assert_array_equal(mended.v, [*numbers, np.nan])


CSV = CLEAN.to_csv(index=False)
LAYOUTS = [
    (CLEAN.to_csv(), "an index of the rows", {"index_col": 0}),
    (CLEAN.to_csv(index=False, sep=";"), "semicolons were not split", {"sep": ";"}),
    (CLEAN.to_csv(index=False, sep="\t"), "tabs were not split", {"sep": "\t"}),
    ("Survey,,\n,,\n" + CSV, "a title above", {"header": 2}),
    (CSV.replace("\n", "\ncm,children,stars\n", 1), "like units", {"skiprows": [1]}),
]


@pytest.fixture(scope="module")
def approx():
    return fit(0, model=pv.models.factor_analysis(CLEAN))


@pytest.mark.parametrize(("text", "cause", "option"), LAYOUTS, ids=[x[1] for x in LAYOUTS])
@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_a_wrong_layout_is_blamed_on_every_route(text, cause, option, read, approx):
    frame, ((key, value),) = read(io.StringIO(text)), option.items()
    with pm.Model():
        messages = [told(pv.Data, "x", frame)]
    messages += [
        told(pv.models.tabular_vae, frame),
        told(pv.models.factor_analysis, frame),
        told(pv.models.vae, np.ones((len(frame), 2)), covariates=frame),
        told(approx.encode, frame),
    ]
    assert all(cause in x and f"{key}={value!r}" in x for x in messages), messages
    assert pv.models.column_likelihoods(pd.read_csv(io.StringIO(text), **option)).to_dict() == KINDS


def test_a_bare_title_and_a_row_of_totals():
    frame = pd.read_csv(io.StringIO("Survey of 2024\n\n" + CSV))
    assert "header=1" in told(pv.models.tabular_vae, frame)
    summed = pd.concat([CLEAN, CLEAN.sum().to_frame("Total").T])
    assert "skipfooter=1" in told(pv.models.factor_analysis, summed)


def test_codes_are_told_on_every_route(approx):
    frame = CLEAN.assign(rating=with_code(CLEAN.rating, -9))
    cells = anndata.AnnData(np.ones((N, 2)), frame.rename(index=str))
    with pm.Model():
        messages = [told(pv.Data, "x", frame), told(pv.Data, "y", frame.rating)]
        assert told(pv.Data, "z", frame.rating, categories=[-9, 1, 2, 3, 4, 5]) == ""
    messages += [
        told(pv.models.factor_analysis, pl.from_pandas(frame)),
        told(pv.models.item_response, frame[["rating"]], kind="graded"),
        told(pv.models.count_vae, cells, covariates=["rating"]),
        told(approx._fit.rows, frame),
        told(approx._fit.rows, {"x": frame}),
    ]
    assert all(x.count("'rating' has -9 apart") == 1 for x in messages), messages


@pytest.mark.slow
def test_a_named_likelihood_holds_for_the_fit_and_for_new_rows():
    frame = CLEAN.assign(height=with_code(CLEAN.height, -999))
    with warnings.catch_warnings(action="error", category=UserWarning):
        rows = fit(0, model=pv.models.tabular_vae(frame, likelihoods={"height": "real"}))._fit.rows
        rows(frame[:50].assign(**{"Unnamed: 0": range(50)}))
    for rating, cause in [(with_code(frame.rating, 99), "99 apart"), (["1", "-"] * 60, "'-' for")]:
        assert cause in told(rows, frame.assign(rating=rating))


def test_the_filter_that_a_warning_names_silences_it():
    frame = pd.DataFrame({"dose (mg)": with_code(CLEAN.height, -999)})
    start = r"The column 'dose \(mg\)'"
    assert f"filterwarnings('ignore', {start!r})" in told(pv.models.factor_analysis, frame)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", start)
        pv.models.factor_analysis(frame)


def test_categories_of_polars_and_arrow_keep_their_order():
    order = ["low", "medium", "high"]
    frame = pd.DataFrame({"grade": pd.Categorical(order[::-1] * 5, order, ordered=True)})
    table = pa.Table.from_pandas(frame, preserve_index=False)
    enum = pl.DataFrame({"grade": pl.Series(order[::-1] * 5, dtype=pl.Enum(order))})
    backed = table.to_pandas(types_mapper=pd.ArrowDtype)
    for data in (table, table.to_batches()[0], enum, enum.lazy(), backed):
        assert pv.models.column_likelihoods(data)["grade"] == "ordered"
        assert pv.models.tabular_vae(data)["ordered_data"].get_value()[:3, 0].tolist() == [2, 1, 0]
    for data in (table, enum, backed):
        graded = pv.models.item_response(data, kind="graded")
        assert graded["x"].get_value()[:3, 0].tolist() == [2, 1, 0]


def test_columns_that_arrow_backs_give_the_same_model():
    frame = CLEAN.assign(smokes=CLEAN.kids > 1, town=["Oslo", "Lima"] * 60).astype(object)
    text = frame.mask(RNG.random(frame.shape) < 0.1).to_csv(index=False)
    plain, backed = (
        pd.read_csv(io.StringIO(text), **x) for x in ({}, {"dtype_backend": "pyarrow"})
    )
    backed["height"] = backed.height.astype(pd.ArrowDtype(pa.decimal128(5, 1)))
    expected, found = pv.models.tabular_vae(plain), pv.models.tabular_vae(backed)
    for variable in expected.data_vars:
        np.testing.assert_allclose(found[variable.name].get_value(), variable.get_value())
    assert len(found.data_vars) == 5


def test_spellings_of_one_group_get_a_warning():
    with pm.Model(coords={"child": ["Ann", "ann ", "Bob"]}):
        child = pm.Data("index", np.array([0, 0, 1, 1, 2, 2, 2]))
        level = pm.Normal("level", pm.Normal("centre"), dims="child")
        pm.Normal("y", level[child], observed=pm.Data("values", np.arange(7.0)))
        with pytest.warns(UserWarning, match="'Ann', 'ann ', which count as different groups"):
            rows = fit(0, group="child")._fit.rows
    new = pd.DataFrame({"index": ["Cy", "CY", "?"], "values": [1.0, 2.0, 3.0]})
    message = told(rows, new)
    assert "'CY', 'Cy', which count as different groups" in message and "na_values=['?']" in message
    assert told(rows, new.assign(index=["Cy", "Cy", "Di"])) == ""


def test_repeated_names_among_covariates_are_refused():
    covariates = pd.DataFrame([["a", 0.5, 1.5]] * 9, columns=["site", "dose", "dose"])
    with pytest.raises(ValueError, match="covariates repeat 'dose'"):
        pv.models.vae(np.ones((9, 2)), covariates=covariates)


def test_values_of_groups_are_not_matched_by_labels_that_repeat():
    with pm.Model():
        child, age = pm.Data("index", np.array([0, 0, 1, 2, 2])), pm.Data("age", np.arange(3.0))
        level = pm.Normal("level", pm.Normal("slope") * age)
        pm.Normal("y", level[child], observed=pm.Data("values", np.arange(5.0)))
        rows = fit(0, group="level")._fit.rows
    ages = pd.Series([7.0, 8.0, 9.0], ["c", "a", "a"])
    with pytest.raises(ValueError, match="'age' has several entries for the groups 'a'"):
        rows({"index": list("aabc"), "values": np.zeros(4), "age": ages})
