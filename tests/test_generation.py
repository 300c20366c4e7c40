"""Rows that are generated given some of their observations, against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pm_vae as pv
from tests import mixed
from tests.truth import fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = np.nan


def conditional(mean, cov, row):
    """The mean and covariance of a Gaussian's missing entries."""
    free, held = np.isnan(row), ~np.isnan(row)
    gain = cov[np.ix_(free, held)] @ np.linalg.inv(cov[np.ix_(held, held)])
    spread = cov[np.ix_(free, free)] - gain @ cov[np.ix_(held, free)]
    return mean[free] + gain @ (row - mean)[held], spread


def assert_follows(drawn, mean, cov, row):
    drawn, row = np.asarray(drawn), np.asarray(row, float)
    assert (drawn[:, ~np.isnan(row)] == row[~np.isnan(row)]).all()
    centre, spread = conditional(mean, cov, row)
    free = np.linalg.solve(np.linalg.cholesky(spread), (drawn[:, np.isnan(row)] - centre).T)
    for standardized in free:
        assert stats.kstest(standardized, "norm").pvalue > 1e-3
    np.testing.assert_allclose(np.cov(free), np.eye(len(free)), atol=5 / np.sqrt(len(drawn)))


@pytest.fixture(scope="module")
def untrained(linear):
    """Its encoder has never seen a missing cell, or any other."""
    return fit(0, model=linear.model())


def test_one_row_of_conditions_near_or_far(linear, untrained):
    for row in ([1.0, NAN, NAN, -0.5, NAN], [9.0, NAN, 7.0, NAN, NAN]):
        drawn = untrained.generate(3000, [row])["obs"]
        assert_follows(drawn, linear.b, linear.marginal_cov, row)
        means = untrained.generate(3000, [row], mean=True)["obs"].mean("row").values
        expected = conditional(linear.b, linear.marginal_cov, np.array(row))[0]
        np.testing.assert_allclose(means[np.isnan(row)], expected, atol=0.06)
        np.testing.assert_allclose(means[~np.isnan(row)], np.array(row)[~np.isnan(row)])


def test_each_row_has_its_own_conditions(linear, untrained):
    rows = np.array([[1.0, NAN, NAN, -0.5, NAN], [9.0, NAN, 7.0, NAN, NAN], [NAN] * 5])
    drawn = untrained.generate(900, np.tile(rows, (300, 1)))["obs"]
    for i, row in enumerate(rows):
        assert_follows(drawn[i::3], linear.b, linear.marginal_cov, row)


def test_complete_rows_leave_nothing_to_draw(linear, untrained):
    with pytest.warns(UserWarning, match="nothing is left to draw"):
        np.testing.assert_array_equal(untrained.generate(2, linear.x[:2])["obs"], linear.x[:2])


@pytest.mark.slow
@pytest.mark.parametrize("size", [2.0, 9.0, 40.0])
def test_both_modes_of_a_condition_are_reached(size):
    """The prior reaches the first condition often, the second seldom and the third never."""
    with pm.Model():
        z = pm.Normal("z", 0.3 + 1e-6 * pm.Normal("negligible"), shape=9)
        pm.Normal("size", z**2, 0.2, observed=np.ones(9))
        pm.Normal("side", z, 0.001, observed=np.ones(9))
        drawn = fit(0).generate(4000, {"size": size})
    grid = np.linspace(-8, 8, 40001)
    posterior = np.cumsum(stats.norm.pdf(grid, 0.3) * stats.norm.pdf(size, grid**2, 0.2))
    assert (
        stats.kstest(drawn["side"], lambda x: np.interp(x, grid, posterior / posterior[-1]))[0]
        < 0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("y", [2.0, 12.0])
def test_a_cause_is_drawn_given_its_effect_under_a_global_variable(y):
    with pm.Model():
        x = pm.Normal("x", pm.Normal("centre", 1, 0.1), 1, observed=np.zeros(9))
        pm.Normal("y", 2 * x, 0.5, observed=np.zeros(9))
        approx = fit(0)
    cov = np.array([[1, 2], [2, 4.25]])
    for mean in (False, True):
        drawn = approx.generate(600, {"y": [y]}, mean=mean)
        assert_follows(np.c_[drawn["x"], drawn["y"]], np.array([1, 2]), cov, [NAN, y])


@pytest.mark.slow
def test_a_class_and_a_positive_value_behind_a_far_condition():
    with pm.Model():
        kind = pm.Categorical("kind", [0.9, 0.1], observed=np.arange(9) % 2)
        level = pm.Exponential("level", 1 - 0.1 * kind, shape=9)
        pm.Normal("y", level, 0.1, observed=np.ones(9))
        drawn = fit(0).generate(3000, {"y": [22.0]}, mean=True)
    odds = 0.1 * 0.9 * np.exp(-0.9 * 22) / (0.9 * np.exp(-22))
    assert drawn["kind_probs"][:, 1].mean() == pytest.approx(odds / (1 + odds), abs=0.04)


def test_a_count_that_no_q_could_give():
    with pm.Model():
        n = pm.Poisson("n", pv.param("rate", 6.0), observed=np.full(9, 6))
        pm.Binomial("k", n, 0.5, observed=np.full(9, 3))
        drawn = fit(0).generate(4000, {"k": [5]})
    # Those that were not counted are Poisson, whatever was counted.
    rest = np.bincount(drawn["n"] - 5, minlength=9)[:9] / 4000
    np.testing.assert_allclose(rest, stats.poisson.pmf(np.arange(9), 3), atol=0.025)


def test_some_cells_of_a_multivariate_normal():
    noise = np.array([[1, 0.6, 0.2], [0.6, 1, -0.3], [0.2, -0.3, 1]])
    with pm.Model():
        z = pm.Normal("z", shape=(9, 1))
        pm.MvNormal("obs", z * [1, 2, -1], noise, observed=np.zeros((9, 3)))
        drawn = fit(0).generate(3000, [[NAN, 2.0, NAN]])["obs"]
    assert_follows(drawn, np.zeros(3), noise + np.outer([1, 2, -1], [1, 2, -1]), [NAN, 2, NAN])


def test_a_series_is_drawn_around_a_given_step(rng):
    with pm.Model():
        x = pm.Data("x", rng.normal(size=(20, 4)))
        before = pt.concatenate([pm.Normal("z", shape=(20, 1)), x[:, :-1]], axis=1)
        pm.Normal("series", 0.8 * before, 0.6, observed=x)
        drawn = fit(0).generate(3000, [[NAN, NAN, 1.5, NAN]])["series"]
    lags = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    assert_follows(drawn, np.zeros(4), 0.8**lags, [NAN, NAN, 1.5, NAN])


@pytest.mark.parametrize("first", [2.0, 7.0])
def test_new_groups_are_given_their_first_visit(first):
    approx = fit(0, model=mixed.model(mixed.visits([3, 4]), 2), group="idx")
    design = pd.DataFrame({"idx": "a", "t": [2.0, 0.0, 1.0], "y": [NAN, first, NAN]})
    drawn = approx.generate(2000, design, as_frame=True)
    assert drawn.t.tolist() == design.t.tolist() * 2000
    drawn = drawn.pivot(index="idx", columns="t", values="y")
    x = np.c_[np.ones(3), np.arange(3)]
    cov = x @ mixed.CHOL @ mixed.CHOL.T @ x.T + mixed.SIGMA**2 * np.eye(3)
    assert_follows(drawn, x @ mixed.BETA, cov, [first, NAN, NAN])


def test_cells_keep_their_given_genes_or_take_a_total_from_the_fit(rng):
    counts, batch = rng.poisson(30, (30, 6)), np.array(["a", "b"] * 15)
    approx = fit(0, model=pv.models.count_vae(counts, 2, hidden=[4], batch=batch))
    totals = approx.generate(20, {"batch": "b"}, mean=True)["obs"].sum("gene")
    assert np.isin(totals.round(6), counts.sum(axis=1)).all()
    drawn = approx.generate(50, {"x": [[40, 20, *[NAN] * 4]], "batch": "b"})["obs"].values
    assert (drawn[:, :2] == [40, 20]).all() and drawn[:, 2:].std(axis=0).min() > 1


def test_a_part_of_a_multinomial_row_is_refused():
    with pm.Model():
        pm.Dirichlet("obs", pt.exp(pm.Normal("z", shape=(9, 3))), observed=np.full((9, 3), 1 / 3))
        with pytest.raises(ValueError, match="'obs' ties a row's cells together"):
            fit(0).generate(5, [[0.2, NAN, NAN]])


@pytest.mark.slow
def test_a_table_is_given_any_of_its_columns(rng):
    is_pro = rng.random(400) < 0.3
    users = pd.DataFrame({"plan": np.where(is_pro, "pro", "free"), "age": rng.normal(40, 5, 400)})
    users["spend"] = rng.normal(50 + 30 * is_pro, 4)
    approx = fit(300, model=pv.models.tabular_vae(users, 2))
    free = approx.generate(20_000, as_frame=True)
    for data in ({"plan": "pro"}, pd.DataFrame({"plan": ["pro"]})):
        rows = approx.generate(2000, data, as_frame=True)
        pd.testing.assert_series_equal(rows.dtypes, users.dtypes)
        assert (rows.plan == "pro").all()
        assert stats.ks_2samp(rows.spend, free.spend[free.plan == "pro"]).pvalue > 1e-3
    rows = approx.generate(500, {"spend": 81.25}, as_frame=True)
    assert (rows.spend == 81.25).all() and (rows.plan == "pro").mean() > 0.8
    with pytest.warns(UserWarning, match="does not read the columns 'Plan'"):
        approx.generate(5, pd.DataFrame({"Plan": ["pro"], "age": 30.0}))
    with pytest.raises(ValueError, match="'Age' beside columns of the model"):
        approx.generate(5, {"plan": "pro", "Age": 30.0})
    rows = approx.generate(5, users.iloc[0].drop("spend"), as_frame=True)
    assert (rows.age == users.age[0]).all() and (rows.plan == users.plan[0]).all()
    filled = approx.impute(users.assign(plan=np.nan), 200, as_frame=True)
    assert (filled.plan == users.plan).mean() > 0.9
