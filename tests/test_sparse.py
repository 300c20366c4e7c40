"""The sparse rung: its curvature against PyMC's density, and its draws against algebra."""

from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse, special, stats

import pm_vae as pv
from pm_vae._model.refusals import Refusal
from pm_vae._whole import chains, cholesky
from pm_vae._whole import sparse as rung
from pm_vae._whole.field import Field
from pm_vae._whole.joint import Joint
from pm_vae._whole.scales import parts_of

QUIET = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
A, B, X = RNG.integers(60, size=300), RNG.integers(45, size=300), RNG.normal(size=300)
COUNTS = RNG.poisson(2, 300)


def effects(name, size):
    return pm.HalfNormal(f"sd_{name}") * pm.Normal(name, shape=size)


def slopes():
    chol, _, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
    u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(60, 2))
    return u[A, 0] + u[A, 1] * X + effects("b", 45)[B]


def lags():
    u = effects("u", 60)[A]
    return u + pm.Uniform("rho", -1, 1) * pt.concatenate([[0], u[:-1]])


def shared_out():
    members = effects("u", 300)
    return pt.inc_subtensor(pt.zeros(60)[A], members)[A] / 5


# Each predictor, the most pairs of colours and dense values that it may take, and its totals.
PREDICTORS = {
    "crossed": (lambda: pm.Normal("c") * X + effects("a", 60)[A] + effects("b", 45)[B], 3, 1, 0),
    "nested": (lambda: pm.Normal("u", effects("a", 60)[A[:45]], 0.5)[B], 3, 0, 0),
    "design matrix": (lambda: np.eye(60)[A] @ effects("a", 60) + effects("b", 45)[B], 3, 0, 0),
    "slopes": (slopes, 6, 0, 0),
    "lags": (lags, 36, 0, 0),
    "members": (shared_out, 78, 0, 0),
    "zero sum": (lambda: pm.Normal("c") + pm.ZeroSumNormal("u", shape=60)[A], 1, 1, 2),
    "centred": (lambda: (u := effects("u", 60))[A] - u.mean(), 1, 0, 1),
    "walk": (lambda: pm.GaussianRandomWalk("u", init_dist=pm.Normal.dist(), shape=60)[A], 3, 0, 0),
    "summed steps": (lambda: effects("u", 60).cumsum()[A] / 5, 0, 60, 0),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_the_gaussian_has_the_curvature_of_pymcs_density(name, rng):
    predictor, n_pairs, n_dense, n_totals = PREDICTORS[name]
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(predictor()), observed=COUNTS)
    joint = Joint.of(model, 1)
    field = Field(joint, parts := parts_of(joint), 1, map, lambda: None)
    pattern, scales = field.density.pattern, joint.flat_start(parts.scales) - 0.3
    assert len(pattern.pairs) <= n_pairs and len(pattern.dense) <= n_dense
    assert pattern.n_totals == n_totals
    found = field.laplace.solve(scales, joint.flat_start(parts.field), 1e-12)
    logp = model.compile_logp(mode="FAST_COMPILE")

    def density(values):
        flat, places = np.r_[scales, values], joint.places([*parts.scales, *parts.field])
        return logp({x.name: flat[at].reshape(joint.start[x].shape) for x, at in places.items()})

    # Along any unit vector of the noise, the density has no slope and a curvature of 1.
    for noise in stats.uniform_direction(len(found.mean)).rvs(4, rng):
        up, middle, down = (
            density(found.mean + h * found.root.times(noise)) for h in (0.01, 0, -0.01)
        )
        assert (up - down) / 0.02 == pytest.approx(0, abs=1e-3)
        assert (up + down - 2 * middle) / 1e-4 == pytest.approx(-1, abs=1e-3)
    assert found.log_mass == pytest.approx(middle + found.log_volume)


@settings(max_examples=15)
@given(st.sampled_from([5, 150, 300]), st.integers(0, 99))
def test_a_root_is_that_of_the_inverse(size, seed):
    rng = np.random.default_rng(seed)
    half = sparse.random_array((size, size), density=2 / size, random_state=rng)
    matrix = (half @ half.T + sparse.eye_array(size)).tocsc()
    upper, x = sparse.triu(matrix, format="csc").sorted_indices(), rng.normal(size=size)
    factorizer = cholesky.Cholesky(upper)
    root = factorizer.root(upper.data)
    np.testing.assert_allclose(matrix @ root.times(root.transposed_times(x)), x, atol=1e-9)
    assert root.log_det == pytest.approx(-np.linalg.slogdet(matrix.toarray())[1] / 2)
    assert factorizer.root(-upper.data) is None


def test_a_factor_that_would_fill_up_is_left_before_it_is_made(rng):
    size = 40_000
    ends = rng.integers(size, size=(2, 6 * size))
    links = sparse.csc_array((np.ones(6 * size), tuple(ends)), (size, size))
    with pytest.raises(Refusal, match="fill up"):
        cholesky.Cholesky(sparse.triu(links + links.T + sparse.eye_array(size), format="csc"))


class Crossed:
    """Ratings with a known noise, and their posterior on a grid of the two sds."""

    def __init__(self):
        rng = np.random.default_rng(1)
        self.a, self.b = rng.integers(40, size=160), rng.integers(35, size=160)
        self.y = rng.normal(1 + rng.normal(0, 0.8, 40)[self.a] + rng.normal(0, 0.2, 35)[self.b])
        self.design = np.c_[np.ones(160), np.eye(40)[self.a], np.eye(35)[self.b]]
        self.grid = np.reshape(np.meshgrid(*[np.arange(0.02, 1.8, 0.04)] * 2), (2, -1)).T
        evidence, means, variances = map(np.array, zip(*map(self.given, self.grid)))
        joint = evidence + stats.halfnorm.logpdf(self.grid).sum(axis=1)
        self.weights, self.evidence = (
            special.softmax(joint),
            special.logsumexp(joint) + np.log(0.04**2),
        )
        self.mean = self.weights @ np.c_[self.grid, means]
        self.sd = np.sqrt(self.weights @ np.c_[self.grid**2, means**2 + variances] - self.mean**2)

    def given(self, sds):
        prior = np.repeat([3, *sds], [1, 40, 35]) ** 2
        cov, pull = (
            np.linalg.inv(np.diag(1 / prior) + self.design.T @ self.design),
            self.y @ self.design,
        )
        volume = np.linalg.slogdet(cov)[1] - np.log(prior).sum()
        evidence = stats.norm.logpdf(self.y).sum() + (pull @ cov @ pull + volume) / 2
        return evidence, cov @ pull, np.diag(cov)

    def model(self, scale=pm.HalfNormal):
        with pm.Model() as model:
            a, b = (pm.Normal(x, 0, scale(f"sd_{x}"), shape=n) for x, n in (("a", 40), ("b", 35)))
            pm.Normal("y", pm.Normal("c", 0, 3) + a[self.a] + b[self.b], 1, observed=self.y)
        return model

    def assert_holds_for(self, idata):
        parts = [np.concatenate(idata.posterior[x].values) for x in ("sd_a", "sd_b", "c", "a", "b")]
        draws = np.column_stack(parts)
        np.testing.assert_array_less(np.abs(draws.mean(axis=0) - self.mean) / self.sd, 0.15)
        np.testing.assert_allclose(draws.std(axis=0), self.sd, rtol=0.15)
        found = idata["calibration"]
        assert float(found["log_marginal_likelihood"]) == pytest.approx(self.evidence, abs=0.1)


@pytest.fixture(scope="module")
def crossed():
    return Crossed()


def test_a_gaussian_likelihood_is_exact_without_a_chain(crossed):
    idata = pv.sample(model=crossed.model(), **QUIET)
    crossed.assert_holds_for(idata)
    assert idata["calibration"].attrs["method"] == "sparse" and not hasattr(idata, "sample_stats")
    # ArviZ sees that some of the scales repeat.
    sd = idata.posterior["sd_b"].values
    assert 800 < az.ess(sd) < 1.3 * len(np.unique(sd))


@pytest.mark.slow
def test_moves_with_a_root_from_each_cell_are_exact_too(crossed, monkeypatch):
    monkeypatch.setattr(rung, "_EXACT_BELOW", 0)
    monkeypatch.setattr(
        chains, "TUNING", replace(chains.TUNING, refits_below=0, least_acceptance=0)
    )
    idata = pv.sample(model=crossed.model(), **QUIET)
    crossed.assert_holds_for(idata)
    assert idata["calibration"].attrs["method"] == "moves"
    assert (
        idata.sample_stats["energy"].shape == (2, 1000)
        and not idata.sample_stats["diverging"].any()
    )


@pytest.mark.slow
def test_moves_reach_the_tail_of_a_scale_near_zero_and_leave_it(crossed, monkeypatch):
    monkeypatch.setattr(rung, "_EXACT_BELOW", 0)
    monkeypatch.setattr(chains, "TUNING", replace(chains.TUNING, refits_below=np.inf))
    sd = pv.sample(model=crossed.model(), **QUIET).posterior["sd_b"].values
    exact = crossed.weights[crossed.grid[:, 1] < 0.04].sum()
    assert np.mean(sd < 0.04) == pytest.approx(exact, rel=0.25)
    assert np.unique(sd, return_counts=True)[1].max() < 40


@pytest.mark.slow
def test_calibrate_climbs_to_the_sparse_rung(crossed):
    approx = pv.fit(10, model=crossed.model(), group="auto", **QUIET).calibrate(progressbar=False)
    assert approx.calibration.method == "sparse"
    crossed.assert_holds_for(approx.sample(2000))


@pytest.mark.slow
def test_one_group_is_left_out_of_a_crossed_model(crossed):
    idata = pv.sample(100, model=crossed.model(), log_likelihood=True, **QUIET)
    draw, own = idata.posterior.isel(chain=1, draw=17), crossed.a == crossed.a[0]
    mean = (draw["c"] + draw["b"]).values[crossed.b[own]]
    exact = stats.multivariate_normal.logpdf(
        crossed.y[own], mean, np.eye(own.sum()) + draw["sd_a"].item() ** 2
    )
    found = idata.log_likelihood["y"].isel(chain=1, draw=17)
    assert found.sel({found.dims[0]: crossed.a[0]}).item() == pytest.approx(exact, abs=1e-4)


@pytest.mark.slow
def test_point_estimates_of_crossed_scales_are_the_maximum(crossed):
    model = crossed.model(lambda name: pv.param(name, 1.0, "positive"))
    with pytest.warns(UserWarning, match="no clear maximum in 'sd_b'"):
        found = pv.sample(100, model=model, **QUIET)["calibration"]
    best = optimize.minimize(lambda x: -crossed.given(x)[0], [0.5, 0.5])
    assert abs(best.x[1]) < 1e-3 and found["sd_b_estimate"] < 0.05
    assert found["sd_a_estimate"].item() == pytest.approx(abs(best.x[0]), abs=0.005)
    assert found["sd_a_standard_error"].item() == pytest.approx(best.hess_inv[0, 0] ** 0.5, rel=0.1)
    assert float(found["log_marginal_likelihood"]) == pytest.approx(-best.fun, abs=0.01)


@pytest.mark.slow
def test_units_on_the_last_axis_with_skewed_posteriors(rng):
    y, u = rng.poisson(np.exp(rng.normal(-0.5, 1.2, 60)), (2, 60)), np.linspace(-9, 5, 701)
    with pm.Model():
        effect = pm.Normal("u", -0.5, pm.HalfNormal("tau", 2), shape=60)
        pm.Poisson("y", pt.exp(effect[None] + np.zeros((2, 1))), observed=y)
        idata = pv.sample(**QUIET)
    tau = np.linspace(0.4, 2.5, 106)
    prior, each = (
        stats.norm.pdf(u, -0.5, tau[:, None]),
        stats.poisson.pmf(y[..., None], np.exp(u)).prod(axis=0),
    )
    rows = prior @ each.T
    weights = special.softmax(np.log(rows).sum(axis=1) + stats.halfnorm.logpdf(tau, 0, 2))
    exact = (weights[:, None] / rows).T @ prior * each
    ends = np.quantile(idata.posterior["u"], [0.025, 0.975], axis=(0, 1))
    levels = [np.interp(x, u, cumulative) for x, cumulative in zip(ends.T, exact.cumsum(axis=1))]
    assert idata["calibration"].attrs["method"] == "moves"
    np.testing.assert_allclose(levels, [[0.025, 0.975]] * 60, atol=0.02)
    assert idata.posterior["tau"].mean() == pytest.approx(weights @ tau, abs=0.03)
