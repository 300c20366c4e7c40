"""A chain behind a network: the recurrent q, the layer and the builder."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pm_vae as pv
from pm_vae._data.panel import Long
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.recurrence import entry_of, recur
from tests import series
from tests.series import padded
from tests.test_series import assert_forecasts, by_grid
from tests.truth import fit, slope


def test_a_gru_is_chos(rng):
    gru, x = pv.nets.GRU(3, backwards=True), rng.normal(size=(2, 5, 4))
    mask = np.arange(5) < np.array([[5], [3]])
    found = Interpreter({}).value(gru(x, mask))
    w, b, u, c = (p.get_value() for p in gru.params)
    for row in range(2):
        h = np.zeros(3)
        for t in np.flatnonzero(mask[row])[::-1]:
            ours, own = (x[row, t] @ w + b).reshape(3, 3), (h @ u + c).reshape(3, 3)
            reset, update = special.expit(ours[:2] + own[:2])
            h = (1 - update) * h + update * np.tanh(ours[2] + reset * own[2])
            np.testing.assert_allclose(found[row, t], h)
    assert not found[1, 3:].any()
    with pytest.raises(ValueError, match=r"\(rows, steps, inputs\).*x\[\.\.\., None\]"):
        gru(x[..., 0])


@pytest.mark.parametrize("backwards", [False, True])
def test_a_recurrence_has_the_gradient_of_finite_differences(backwards, rng):
    x, start, weight, bias = inputs = [pt.tensor(shape=(None,) * n) for n in (3, 2, 2, 1)]
    values = [rng.normal(size=shape) for shape in ((4, 2, 3), (2, 3), (3, 3), (3,))]
    entry, state = entry_of(x), start.type()
    following = pt.tanh(state @ weight + entry + bias)
    stacks = recur({entry: x}, {state: start}, [following, (entry @ weight) * state], backwards)
    loss = (stacks[0] ** 2).sum() + pt.sin(stacks[1]).sum()
    at = dict(zip(inputs, values))
    for var, found in zip(inputs, Interpreter(at)(pytensor.grad(loss, inputs))):
        expected = slope(lambda v, var=var: Interpreter(at | {var: v}).value(loss), at[var])
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["second order", "a level for each series"])
def test_a_recurrent_q_learns_a_linear_models_posterior(name, rng):
    covariance = series.linear(name, np.zeros((2, 9)))[1]
    y = rng.multivariate_normal(np.zeros(12), covariance(12), 406)
    train, new = padded(y[6:, :9], rng.integers(3, 10, 400)), padded(y[:6], [12, 12, 8, 5, 3, 3])
    guides = {"z": pv.guides.Recurrent()} | (
        {"level": pv.guides.Diagonal()} if "level" in name else {}
    )
    approx = fit(600, model=series.linear(name, train)[0], local_rv=guides, freeze="noise")
    found, expected = approx.log_evidence(new), series.log_likelihoods(new, covariance(12))
    assert np.all(np.abs(found.log_evidence - expected) < 3.5 * found.mcse + 0.01)
    assert found.gap.mean() < 0.3
    ahead = approx.forecast(new, 2, draws=300).obs
    assert_forecasts(ahead, new, covariance, 200)


@pytest.mark.slow
def test_a_deep_markov_model_by_hand_has_the_evidence_of_a_filter(rng):
    y = padded(rng.normal(size=(4, 8)), [8, 8, 5, 2])
    drift = pv.nets.MLP([4, 1], "tanh", name="drift")
    with pm.Model() as model:
        held = pv.Data("y", y)
        z = pv.distributions.MarkovChain(
            "z", pt.zeros((held.shape[0], 1)), lambda z: pm.Normal.dist(2 * drift(z), 0.5), 8
        )
        pm.StudentT("obs", 4, mu=z[..., 0], sigma=0.5, observed=held)
        approx = fit(3)
    assert "Recurrent" in repr(approx) and pm.draw(model["z"]).shape == (4, 8, 1)

    def mean(z):
        return 2 * Interpreter({}).value(drift(np.reshape(z, (-1, 1))))

    expected = by_grid(
        y,
        lambda a, b: stats.norm.logpdf(b, mean(a), 0.5),
        lambda z: stats.norm.logpdf(z, mean(0.0)[0], 0.5),
        lambda x, z: stats.t.logpdf(x, 4, z, 0.5),
    )
    found = approx.log_evidence()
    assert np.all(np.abs(found.log_evidence - expected) < 3.5 * found.mcse + 0.01)
    assert found.reliable.all() and (found.rung > 1).any()


def visits(n_units=30, seed=0):
    """Each unit's level follows its last dose."""
    rng = np.random.default_rng(seed)
    parts = []
    for unit in range(n_units):
        count = int(rng.integers(4, 10))
        dose = rng.choice(["high", "low"], count)
        level = 100 + 10 * np.r_[0, dose[:-1] == "high"] + rng.normal(size=count)
        days = pd.date_range("2024-01-01", periods=count, freq="7D") + pd.Timedelta(days=unit)
        parts.append(pd.DataFrame({"id": f"u{unit:03}", "day": days, "dose": dose, "level": level}))
    return pd.concat(parts, ignore_index=True)


def built(frame, **options):
    options = {"likelihood": "normal", "unit": "id", "time": "day", "covariates": "dose", **options}
    return pv.models.sequence_vae(frame, 2, **options)


def test_a_frame_in_any_order_a_list_and_an_array_are_the_same_series():
    frame = visits(5).drop(index=2)
    parts = [
        x.set_index("day").level.asfreq("7D").to_numpy()[:, None] for _, x in frame.groupby("id")
    ]
    frame = frame.drop(columns="dose")
    shuffled = frame.sample(frac=1, random_state=0)
    forms = [shuffled, pl.from_pandas(shuffled), shuffled.set_index(["id", "day"])]
    held = [built(x, covariates=None)["x"].get_value() for x in forms]
    array = np.full((5, max(map(len, parts)), 1), np.nan)
    for row, part in zip(array, parts):
        row[: len(part)] = part
    for x in (parts, [pd.DataFrame(x) for x in parts], array):
        held.append(pv.models.sequence_vae(x, 2, likelihood="normal")["x"].get_value())
    assert np.isnan(array[0, 2])
    for x in held:
        np.testing.assert_array_equal(x, array)


TIMES = {
    "years": lambda k: 1990 + 5 * k,
    "tenths": lambda k: 0.3 + 0.1 * k,
    "months": lambda k: pd.Timestamp("2020-01-15") + pd.DateOffset(months=k),
    "month ends": lambda k: pd.Timestamp("2020-01-31") + pd.offsets.MonthEnd(k),
    "hours": lambda k: pd.Timestamp("2020-01-01") + pd.Timedelta(hours=6 * k),
    "durations": lambda k: pd.Timedelta(minutes=k),
}


@given(st.sampled_from(list(TIMES)), st.sets(st.integers(2, 30), min_size=2), st.integers(0, 9))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_times_find_their_steps_and_go_on(name, later, start):
    steps = np.array([0, 1, *later])
    frame = pd.DataFrame(
        {"id": 0, "t": [TIMES[name](start + k) for k in steps.tolist()], "x": steps}
    )
    grid = Long("id", "t", None, {}, "feature").grid_of(frame)
    read = Long("id", "t", grid, {"x": None}, "feature")
    found = read(frame[::-1])
    np.testing.assert_array_equal(found[0, steps, 0], steps)
    ahead = read.times_at(read.places(frame).starts, np.array([[37]]))[0, 0]
    expected = TIMES[name](start + 37)
    assert ahead == (pytest.approx(expected) if name == "tenths" else expected)


def test_working_days_skip_their_weekends():
    days = pd.bdate_range("2024-01-01", periods=12)
    frame = pd.DataFrame({"id": 0, "t": days[:10], "x": 1.0}).drop(index=6)
    read = Long(
        "id", "t", Long("id", "t", None, {}, "feature").grid_of(frame), {"x": None}, "feature"
    )
    assert read(frame).shape == (1, 10, 1)
    np.testing.assert_array_equal(
        read.times_at(days[:1].to_numpy(), np.array([[10, 11]]))[0], days[10:]
    )
    with pytest.raises(ValueError, match="2024-01-06 lies between two steps"):
        read(frame.assign(t=frame.t.replace(days[4], days[4] + pd.Timedelta(days=1))))


def test_days_in_a_zone_are_even_across_a_change_of_clocks():
    days = pd.date_range("2021-03-25", periods=6, tz="Europe/Oslo")
    frame = pd.DataFrame({"id": 0, "day": days, "level": np.arange(6.0)})
    assert built(frame, covariates=None)["x"].get_value().shape == (1, 6, 1)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda x: pd.concat([x, x[:1]]), "For 'id' u000, the 'day' 2024-01-01.* comes twice"),
        (lambda x: x.astype({"day": str}), "'day' has dtype.*pd.to_datetime"),
        (lambda x: x.assign(day=np.random.default_rng(0).random(len(x))), "not evenly spaced"),
        (lambda x: x.assign(day=x.day.dt.strftime("%Y%m%d").astype(int)), "written as numbers"),
        (lambda x: x.assign(site="north"), "Drop 'site', or name them in covariates"),
        (lambda x: x.assign(level=x.level.astype(str).mask(x.index == 3, "?")), "na_values"),
        (lambda x: x.drop(columns="dose"), "lacks the columns 'dose'"),
        (lambda x: x.assign(id=x.id.mask(x.index == 3)), "'id' is missing in row 3"),
    ],
)
def test_a_frame_that_cannot_be_read_says_why(change, why):
    with pytest.raises(ValueError, match=why):
        built(change(visits(4)))


@pytest.mark.slow
def test_the_builder_forecasts_from_covariates_and_loads_from_its_file(tmp_path):
    approx = fit(700, model=built(visits(150)), validation=visits(10, 5))
    days = pd.date_range("2025-01-06", periods=14, freq="7D")
    new = pd.DataFrame({"id": "new", "day": days, "dose": ["high", "low"] * 7})
    new["level"] = np.r_[[100.0, 110.0] * 6, np.nan, np.nan]
    ahead = approx.forecast(new, 2, draws=200)
    np.testing.assert_allclose(ahead.obs.mean("draw").squeeze(), [100, 110], atol=1.5)
    assert list(ahead.time[0]) == list(days[-2:]) and list(ahead.row) == ["new"]
    assert ahead.obs.std("draw").max() < 2.5

    assert approx.impute(as_frame=True, n_samples=100).equals(visits(150))

    approx.save(tmp_path / "fit.npz")
    loaded = pv.load(tmp_path / "fit.npz")
    xr.testing.assert_allclose(loaded.elbo(new), approx.elbo(new))
    holed = new.assign(level=new.level.mask(new.index == 3))[::-1]
    filled = loaded.impute(holed, 200, as_frame=True)
    np.testing.assert_allclose(filled.level, [110, 100] * 7, atol=1.5)
    some = visits(3)
    states = loaded.encode(some).z_mean.fillna(0)
    xr.testing.assert_equal(loaded.decode(states[::-1], some), loaded.decode(states, some))
    assert loaded.generate(4, new.assign(level=np.nan)).obs.shape == (4, 14, 1)
    further = fit(0, start=loaded, data=pd.concat([new, visits(3)]))
    xr.testing.assert_allclose(further.elbo(new), approx.elbo(new), rtol=1e-4)


@pytest.mark.slow
def test_padding_changes_neither_training_nor_scores(rng):
    parts = [rng.random((n, 3)) < 0.3 for n in (4, 9, 6, 6, 11, 2)]
    array = np.full((6, 40, 3), np.nan)
    for row, part in zip(array, parts):
        row[: len(part)] = part
    short, long = (fit(5, model=pv.models.sequence_vae(x, 2, hidden=[4])) for x in (parts, array))
    np.testing.assert_allclose(short.hist, long.hist, rtol=1e-4)
    xr.testing.assert_allclose(short.elbo(), long.elbo(), rtol=1e-4)
    assert short.generate(2).obs.shape == (2, 11, 3)
    report = short.diagnose(array)
    assert {"collapsed", "unreliable_evidence"} <= {*report.warnings, *report.notes}
    assert "not bounded on simulated rows" in " ".join(str(report).split())


@pytest.mark.slow
def test_a_fit_of_series_resumes_exactly(tmp_path, rng):
    parts = [rng.poisson(3, n) for n in (*[5] * 40, 300)]
    options = {"model": pv.models.sequence_vae(parts, 1, hidden=[4], likelihood="poisson")}

    def interrupt(approx, losses, step):
        if step == 5:
            raise KeyboardInterrupt

    path = tmp_path / "checkpoint.npz"
    assert len(fit(12, **options, checkpoint=path, callbacks=[interrupt]).hist) < 12
    np.testing.assert_array_equal(fit(12, **options, checkpoint=path).hist, fit(12, **options).hist)
