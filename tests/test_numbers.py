"""The likelihood of a table's numbers and times, against SciPy and against its own draws."""

import datetime

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.distributions.moments.means import mean as pymc_mean
from scipy import stats

from pm_vae._data.rounding import rounded, rounding_of
from pm_vae._data.times import as_times, clock_of, counted
from pm_vae._graph.interpret import Interpreter
from pm_vae.models._table.columns import describe_columns
from pm_vae.models._table.number import Line, TransformedNormal, limits_of

RNG = np.random.default_rng(0)
HOURS = np.where(RNG.random(2000) < 0.5, 40, RNG.gamma(6, 5, 2000).round())
CLAIMS = RNG.lognormal(size=2000) * (RNG.random(2000) < 0.4)


class Number:
    """One column, with scores from N(mu, sigma)."""

    def __init__(self, x, mu=0.0, sigma=1.0, bounds=None):
        frame, bounds = pd.DataFrame({"x": x}), {"x": bounds} if bounds else {}
        (self.column,) = describe_columns(frame, pd.Series(["real"]), {}, bounds)
        scores = np.array([self.column["knots"]["scores"]])
        line = Line.of([self.column], scores[:, :-1], np.diff(scores))
        self.params = [np.array([[x]]) for x in (mu, sigma, *limits_of(self.column))] + [*line]
        self.rv = TransformedNormal.dist(*self.params)

    def density(self, x):
        return np.exp(Interpreter({}).value(pm.logp(self.rv, pt.constant(x[:, None] * 1.0))))[:, 0]

    def draws(self, n):
        return self.rv.owner.op.rng_fn(np.random.default_rng(1), *self.params, (n, 1))[:, 0]

    def mean(self):
        return Interpreter({}).value(pymc_mean(self.rv)).item()


def test_normal_numbers_have_a_normal_density():
    x = stats.norm(50, 3).ppf((np.arange(5000) + 1) / 5001)
    grid = np.linspace(42, 58, 9)
    found = Number(x, 0.5, 0.4).density(grid)
    np.testing.assert_allclose(
        np.log(found), stats.norm(51.5, 1.2).logpdf(grid), rtol=0.06, atol=0.03
    )


@pytest.mark.parametrize(("mu", "sigma"), [(0, 1), (-1, 0.3), (1.2, 0.05)])
def test_the_cells_of_whole_numbers_have_the_chances_of_their_draws(mu, sigma):
    number, grid = Number(HOURS, mu, sigma), np.arange(-300, 900)
    chances, draws = number.density(grid), number.draws(100_000)
    assert chances.sum() == pytest.approx(1, abs=2e-3)
    assert (
        np.abs(np.bincount(draws.astype(int) + 300, minlength=1200) / 1e5 - chances).max() < 0.005
    )
    assert number.mean() == pytest.approx(draws.mean(), abs=0.15)


def test_a_spike_among_unrounded_numbers_has_its_share():
    number = Number(CLAIMS)
    draws = number.draws(100_000)
    assert number.density(np.zeros(1)).item() == pytest.approx(np.mean(CLAIMS == 0), abs=0.005)
    assert np.mean(draws == 0) == pytest.approx(np.mean(CLAIMS == 0), abs=0.01)
    assert stats.ks_2samp(draws, CLAIMS).statistic < 0.025
    assert number.mean() == pytest.approx(draws.mean(), rel=0.03)


def test_two_modes_keep_their_gap():
    x = RNG.normal(np.where(RNG.random(1000) < 0.3, 60, 50), 0.7)
    assert np.mean(np.abs(Number(x).draws(20_000) - 55) < 2) < 0.005


def test_bounds_widen_the_range():
    x = RNG.integers(30, 70, 100)
    draws = Number(x, sigma=2, bounds=(0, 72.5)).draws(20_000)
    assert 0 <= draws.min() < x.min() and draws.max() == 72
    with pytest.raises(ValueError, match=r"'x' has \d+ value.* outside its bounds \(50, None\)"):
        Number(x, bounds=(50, None))
    with pytest.raises(ValueError, match=r"bounds of 'x' are 5\. Give its least"):
        Number(x, bounds=5)


@settings(max_examples=40)
@given(
    st.lists(st.floats(-1e6, 1e6).filter(lambda x: abs(x) > 1e-9) | st.integers(-3, 9), min_size=1),
    st.integers(1, 5),
)
def test_any_numbers_have_a_density_and_draws_in_their_range(values, repeats):
    x = np.repeat(np.array(values, float), repeats)
    number = Number(x)
    draws = number.draws(200)
    assert np.all(np.diff(number.column["knots"]["edges"]) > 0)
    assert np.all(number.density(x) > 0) and x.min() - 1e-9 <= number.mean() <= x.max() + 1e-9
    assert np.all((draws >= x.min() - 1e-9) & (draws <= x.max() + 1e-9))


@settings(max_examples=60)
@given(st.integers(0, 3), st.integers(1, 50), st.integers(-99, 99), st.sampled_from(["f4", "f8"]))
def test_a_grid_is_found(decimals, step, origin, dtype):
    x = np.round((origin + step * np.array([0, 3, 4, 40])) / 10**decimals, decimals)
    grid = rounding_of(x.astype(dtype).astype(float), np.finfo(dtype).eps)
    assert grid["step"] == pytest.approx(step / 10**decimals)
    np.testing.assert_array_equal(rounded(x + 0.4 * grid["step"], **grid), x)
    assert not rounding_of(RNG.normal(size=50).astype(dtype) * 1.0, np.finfo(dtype).eps)["step"]


TIMES = {
    "days": pd.date_range("1950-03-01", periods=9, freq="40D"),
    "days in a zone": pd.date_range("2021-03-20", periods=20, tz="Europe/Oslo"),
    "minutes": pd.date_range("2021-03-20", periods=9, freq="75min", tz="UTC"),
    "months": pd.date_range("1969-05-01", periods=14, freq="MS"),
    "ends of quarters": pd.date_range("2019-12-31", periods=9, freq="QE"),
    "dates": [datetime.date(2020, 2, day) for day in (3, 4, 29)],
    "times of day": [datetime.time(hour, 30) for hour in (0, 9, 23)],
    "durations": pd.to_timedelta([-3, 0, 90.5], unit="s"),
}


@pytest.mark.parametrize("name", TIMES)
def test_times_count_in_whole_steps_and_come_back(name):
    column = pd.Series(TIMES[name])
    clock = clock_of(column)
    x = counted("when", column, clock)
    assert as_times(x, clock).tolist() == column.tolist()
    if isinstance(TIMES[name], pd.DatetimeIndex):
        assert len(set(np.diff(x))) == 1
    with pytest.raises(ValueError, match=r"'when' has 'soon'.*Convert it"):
        counted("when", pd.Series(["soon"]), clock)
