"""Graphs that are hard to read give the density that SciPy gives, and misreadings are caught."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.dims.distributions.transforms import IntervalTransform, LogTransform
from scipy import stats

import pm_vae as pv
from pm_vae._graph.interpret import Interpreter
from pm_vae._model import densities
from pm_vae._model.validity import invalid_parameters
from pm_vae._problem.read import Source, read_structure
from tests.truth import fit

N = 12
Y = np.random.default_rng(0).normal(size=(N, 3))
A = np.array([[2.0, 0.3, 0.1], [0.0, 1.0, 0.5], [0.2, 0.0, 1.5]])


def read(model, data=None):
    return read_structure(Source(model, data))


def point(structure, n_rows, **values):
    named = {item.name: item.variable for item in structure.inputs}
    named |= {p.name: p.variable for p in structure.parameters}
    named |= {site.name: site.value for site in structure.sites}
    known = {named[name]: np.asarray(x, named[name].dtype) for name, x in values.items()}
    return known | {structure.n_rows: np.int64(n_rows)}


def decay(z):
    def step(shock, last):
        return 0.5 * last + shock + pt.zeros(N)

    return pytensor.scan(step, z.T, pt.zeros(N), return_updates=False).T


MEANS = {
    "scan": (decay, lambda z: z @ np.triu(0.5 ** (np.arange(3) - np.arange(3)[:, None]))),
    "solve": (lambda z: pt.linalg.solve(A, z.T).T, lambda z: np.linalg.solve(A, z.T).T),
    "triangular solve": (
        lambda z: pt.linalg.solve_triangular(np.tril(A), z.T, lower=True).T,
        lambda z: np.linalg.solve(np.tril(A), z.T).T,
    ),
    "einsum": (
        lambda z: pt.einsum("in,nj,jk->nk", z.T, z, A),
        lambda z: np.einsum("in,nj,jk->nk", z.T, z, A),
    ),
    "determinant": (
        lambda z: pt.linalg.det(A + z[:, None] * z[..., None])[:, None],
        lambda z: np.linalg.det(A + z[:, None] * z[..., None])[:, None],
    ),
    "70 terms": (lambda z: pt.add(*(z / 70 for _ in range(70))), lambda z: z),
    "masked columns": (lambda z: z[:, np.array([False, True, False])], lambda z: z[:, 1:2]),
}


@pytest.mark.parametrize("name", MEANS)
def test_graphs_that_keep_rows_apart_hold_for_other_rows(name, rng):
    ours, numpys = MEANS[name]
    with pm.Model() as model:
        pm.Normal("obs", ours(pm.Normal("z", shape=(N, 3))), observed=pm.Data("y", Y))
    structure, z = read(model), rng.normal(size=(4, 3))
    found = Interpreter(point(structure, 4, z=z, obs=Y[:4])).value(structure.sites[-1].log_density)
    np.testing.assert_allclose(found, stats.norm.logpdf(Y[:4], numpys(z)))


@pytest.mark.slow
def test_those_graphs_train():
    with pm.Model():
        z = pm.Normal("z", shape=(N, 3))
        mean = sum(ours(z) for ours, _ in MEANS.values())
        pm.Normal("obs", mean / 10, observed=Y)
        hist = fit(200, batch_size=6).hist
    assert np.isfinite(hist).all() and hist[-50:].mean() < hist[:10].mean()


def chain(slope, size):
    def step(last, rng, slope):
        rng, x = pm.Normal.dist(slope * last, 1, shape=N, rng=rng).owner.outputs
        return x, rng

    rng = pytensor.shared(np.random.default_rng(0))
    steps, _ = pytensor.scan(
        step, None, [pt.zeros(N), rng], [slope], n_steps=3, return_updates=False
    )
    return steps


@pytest.mark.slow
def test_a_markov_prior_written_with_scan_gives_the_exact_evidence():
    with pm.Model():
        pm.Normal("obs", pm.CustomDist("z", 0.7, dist=chain, shape=(3, N)).T, observed=Y)
        approx = fit(600, batch_size=5, local_rv={"z": pv.guides.FullRank()})
    factor = np.linalg.inv(np.eye(3) - 0.7 * np.eye(3, k=-1))
    cov = factor @ factor.T + np.eye(3)
    exact = stats.multivariate_normal(cov=cov).logpdf(Y)
    np.testing.assert_allclose(approx.log_evidence()["log_evidence"], exact, atol=0.05)
    np.testing.assert_allclose(np.cov(approx.generate(4000, random_seed=0)["obs"].T), cov, atol=0.2)


@pytest.mark.parametrize("weights", [1.0, np.linspace(1, 2, N)[:, None]], ids=["sum", "weighted"])
def test_a_logp_that_sums_or_weighs_its_rows(weights):
    def logp(value, mu):
        return (weights * pm.logp(pm.Normal.dist(mu), value)).sum()

    with pm.Model() as model:
        pm.CustomDist("obs", pm.Normal("z", shape=(N, 3)), logp=logp, observed=Y)
    structure = read(model)
    arrays = {item.name: item.values[:4] for item in structure.inputs}
    known = point(structure, 4, z=np.ones((4, 3)), **arrays)
    expected = (weights * stats.norm.logpdf(Y, 1)).sum(axis=1)[:4]
    np.testing.assert_allclose(Interpreter(known).value(structure.sites[-1].log_density), expected)


def test_a_series_without_local_variables_is_fitted_whole(rng):
    y = np.zeros(300)
    for t in range(1, 300):
        y[t] = rng.normal(0.6 * y[t - 1])
    with pm.Model():
        slope = pm.Normal("slope", shape=1)
        pm.AR("obs", slope, 1, init_dist=pm.Normal.dist(), observed=pm.Data("y", y))
        draws = fit(2000).sample(2000, random_seed=0, calibrate=False).posterior["slope"]
        with pytest.raises(ValueError, match=r"^'obs' cannot be minibatched"):
            fit(1, data=y[:100])
    precision = 1 + y[:-1] @ y[:-1]
    assert draws.mean() == pytest.approx(y[:-1] @ y[1:] / precision, abs=0.01)
    assert draws.std() == pytest.approx(precision**-0.5, rel=0.15)


def test_rows_dealt_out_by_a_mask():
    y = Y[:, 0]
    with pm.Model():
        z, high = pm.Normal("z", shape=N), y > 0
        pm.Normal("all", z, 1, observed=y)
        pm.Normal("again", z[high], 1, observed=y[high])
        draws = fit(3000).sample(4000, random_seed=0, calibrate=False).posterior["z"]
    expected = np.where(high, 2 * y / 3, y / 2)
    np.testing.assert_allclose(draws.mean(("chain", "draw")), expected, atol=0.08)


def test_a_potential_summed_over_a_mask_keeps_its_rows():
    with pm.Model() as model:
        y, z = pm.Data("y", Y[:, 0]), pm.Normal("z", shape=N)
        pm.Potential("high", (z * y)[y > 0].sum())
    structure = read(model)
    known = point(structure, 2, y=[-1, 2], z=[3, 4])
    np.testing.assert_allclose(Interpreter(known).value(structure.potentials[0].value), [0, 8])


@pytest.mark.slow
def test_a_class_that_the_prior_rules_out():
    y, p = Y[:, 0], np.array([0.3, 0, 0.7])
    with pm.Model():
        pm.Normal(
            "obs", pm.Categorical("c", p, shape=N) + pm.Bernoulli("b", 1.0, shape=N), observed=y
        )
        approx = fit(50)
    exact = np.log(stats.norm.pdf(y[:, None], [1, 2, 3]) @ p)
    np.testing.assert_allclose(approx.log_evidence()["log_evidence"], exact, atol=1e-3)
    assert approx.elbo()["kl_c"].max() < -np.log(0.3) + 1e-3


def test_an_interpolated_density_in_jax():
    x, density = np.array([-3.0, 0, 1, 3]), np.array([0.1, 0.2, 0.3, 0.05])
    with pm.Model():
        pm.Interpolated("obs", x, density, observed=Y[:, 0])
        pm.Potential("nothing", 0 * pv.param("unused", 0.0))
        found = fit(0).elbo()["elbo"]
    expected = np.log(np.interp(Y[:, 0], x, density) / np.trapezoid(density, x))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_any_name_and_nested_models():
    with pm.Model():
        with pm.Model("1|part"):
            z = pm.Normal("a b", pm.Normal("x[0]"), shape=N)
        mean = z + pm.Normal("float32") + pm.Normal("1|g_sigma")
        pm.Normal("double", mean, observed=pm.Data("int", Y[:, 0]))
        assert fit(2).sample(3, calibrate=False).posterior["1|part::a b"].shape == (1, 3, N)


@pytest.mark.parametrize("initval", [None, np.tile([5.0, 6, 7], (N, 1))], ids=["none", "given"])
def test_an_ordered_local_variable_starts_in_order(initval):
    with pm.Model():
        ordered = pm.distributions.transforms.ordered
        z = pm.Normal("z", 0, 0.1, shape=(N, 3), transform=ordered, initval=initval)
        pm.Normal("obs", z, observed=Y)
        mean = fit(0).encode()["z_mean"].mean("row")
    np.testing.assert_allclose(mean, [0, 1, 2] if initval is None else initval[0], atol=0.3)


@pytest.mark.parametrize(
    ("transform", "high"), [(LogTransform(), np.inf), (IntervalTransform(0.0, 0.5), 0.5)]
)
def test_a_transform_on_a_labelled_variable_is_kept(transform, high):
    with pm.Model(coords={"row": range(N), "k": range(3)}):
        z = pmd.Normal("z", dims=("k", "row"), default_transform=transform)
        pmd.Normal("obs", z, observed=pmd.Data("y", Y, dims=("row", "k")), dims=("row", "k"))
        draws = fit(0).sample(20, calibrate=False).posterior["z"]
    assert draws.min() > 0 and draws.max() < high


def test_a_constant_is_not_the_placeholder_that_it_equals():
    with pm.Model():
        x = pm.Data("x", np.ones((2, 3)))
        z = pm.Normal("z", np.ones((2, 3)))
        pm.Normal("obs", z, observed=x)
        approx = fit(0, data=Y, local_rv={z: pm.Normal.dist(1 + 0 * x)})
    np.testing.assert_allclose(approx.elbo()["kl_z"], 0, atol=1e-5)


def test_new_data_that_replaces_a_plain_array_too_is_told():
    with pm.Model():
        pm.Normal("obs", pm.Normal("z", Y[:, 0]), observed=pm.Data("x", Y[:, 0]))
        fit(0)
        with pytest.warns(UserWarning, match="^'x' is declared with the same values"):
            fit(0, data=Y[:, 1])


def test_on_one_row_a_constant_length_is_not_the_rows():
    with pm.Model() as model:
        x, mu = pm.Data("x", Y[:1]), pm.Normal("mu", shape=(1, 3))
        pm.Normal("obs", mu + pm.Normal("z", shape=(x.shape[0], 1)), observed=x)
    assert [site.name for site in read(model, Y).locals] == ["z"]
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("mu", shape=(1, 3)), observed=pm.Data("x", Y[:1]))
    with pytest.warns(UserWarning, match="^'mu'.*declared on one row"):
        read(model, Y)


def test_a_column_against_a_vector():
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("b") * pm.Data("x", Y[:, 0]), observed=pm.Data("y", Y[:, 1:2]))
    with pytest.raises(ValueError, match=r"^'obs' has observations of shape \(12, 1\)"):
        read(model)
    with pm.Model() as model:
        pm.Potential("fit", -((pm.Normal("b") * pm.Data("x", Y[:, 0]) - Y[:, 1:2]) ** 2))
    with pytest.warns(UserWarning, match="^'fit' pairs each row"):
        read(model)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda logp: logp.sum(),
        lambda logp: 3 * logp.sum(),
        lambda logp: 3 * logp,
        lambda logp: N * logp.mean(),
        lambda logp: logp.sum() * N / logp.shape[0],
    ],
)
def test_a_potential_on_a_minibatch_counts_each_row_once(scaled):
    with pm.Model() as model:
        rows = pm.Minibatch(pm.Data("y", Y[:, 0]), batch_size=4)
        pm.Potential("fit", scaled(pm.logp(pm.Normal.dist(pm.Normal("mu")), rows)))
    structure = read(model)
    found = Interpreter(point(structure, N, y=Y[:, 0], mu=1)).value(structure.potentials[0].value)
    np.testing.assert_allclose(found, stats.norm.logpdf(Y[:, 0], 1), rtol=1e-6)


@pytest.mark.parametrize("n_rows", [N, 30_000])
def test_a_density_that_is_not_pymcs_is_refused(monkeypatch, n_rows):
    right = densities.log_density
    monkeypatch.setattr(
        "pm_vae._model.structure.log_density",
        lambda rv, value, **options: right(rv, value, **options) - float(value.name == "obs"),
    )
    with pm.Model():
        x = pm.Data("x", np.resize(Y, n_rows))
        pm.Normal("obs", pm.Normal("z", shape=x.shape), observed=x)
        with pytest.raises(ValueError, match=r"^'obs' was read with a log-density"):
            fit(0)


def test_a_graph_that_fails_is_blamed_on_its_variable():
    with pm.Model():
        pm.Normal("obs", pm.Normal("b", shape=3)[pm.Data("i", np.int64(5))], observed=Y[:, 0])
        with pytest.raises(ValueError, match=r"^'obs' could not be evaluated"):
            fit(0)


def walk(w):
    def step(last, rng, w):
        return pm.Normal.dist(last, w, rng=rng).owner.outputs[::-1]

    start = [pt.zeros(()), pytensor.shared(np.random.default_rng(0))]
    return pytensor.scan(step, None, start, [w], n_steps=3, return_updates=False)[0]


# Each with a value of w that is valid, if only just, and one that is not.
CONDITIONS = {
    "sum(p) = 1": (
        lambda w: pm.Categorical("obs", w, observed=[0, 1]),
        np.float32([0.1, 0.2, 0.7]),
        [0.2, 0.2, 0.7],
    ),
    "mu >= 0": (lambda w: pm.Poisson("obs", pt.exp(w[0]) + w[1], observed=[0]), [-800, 0], [0, -2]),
    "p <= 1": (
        lambda w: pm.Bernoulli("obs", pt.sigmoid(w[0]) + w[1], observed=[1]),
        [40, 1e-8],
        [40, 0.01],
    ),
    "sum(weights)": (
        lambda w: pm.NormalMixture(
            "obs", pt.exp(w[:2]) / pt.exp(w[1:]).sum(), [0, 1], observed=[0.0]
        ),
        [-800, -800, -800],
        [0, 0, 1],
    ),
    "b > 0": (
        lambda w: pm.Censored("obs", pm.Laplace.dist(0, w), lower=0, upper=None, observed=[1.0]),
        0.0,
        -1,
    ),
    "beta > 0": (lambda w: pm.Potential("obs", pm.logp(pm.Gumbel.dist(0, w), 1.0)), 2.0, -1),
    "sigma > 0": (
        lambda w: pm.CustomDist("obs", w, dist=lambda w, size: walk(w), observed=Y[0]),
        2.0,
        -1,
    ),
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_pymcs_conditions_fail_by_more_than_rounding(condition):
    declare, valid, invalid = CONDITIONS[condition]
    with pm.Model() as model:
        declare(pv.param("w", np.ones(np.shape(valid))))
    structure = read(model)

    def verdict(w):
        values = point(structure, structure.declared_rows, w=w)
        values |= {item.variable: np.asarray(item.values, float) for item in structure.inputs}
        values |= {s.value: Interpreter(values).value(s.observed) for s in structure.observed}
        return invalid_parameters(structure, values)

    assert verdict(valid) is None
    assert verdict(invalid).startswith("'obs' breaks PyMC's condition")
    assert condition in verdict(invalid)


def test_missing_cells_break_no_condition():
    with pm.Model() as model:
        pm.Normal("obs", 0, pm.Data("s", np.ones(3)), observed=Y[0])
    structure = read(model)
    assert invalid_parameters(structure, point(structure, 2, s=[np.nan, 1])) is None
    assert "sigma > 0" in invalid_parameters(structure, point(structure, 2, s=[np.nan, -1]))
