"""Every way to declare rows gives one model, and rows that depend on each other are refused."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, stats

import pm_vae as pv
from pm_vae._model import densities
from tests.truth import LinearGaussian, assert_evidence, fit

COORDS = {"k": range(2), "d": range(5)}


def by_dims(t):
    x = pm.Data("x", t.x, dims=("row", "d"))
    z = pm.Normal("z", 0, 1, dims=("row", "k"))
    pm.Normal("obs", z @ t.w + t.b, t.sigma, observed=x, dims=("row", "d"))


def by_constant_shape(t):
    z = pm.Normal("z", 0, 1, shape=(len(t.x), 2))
    pm.Normal("obs", z @ t.w + t.b, t.sigma, observed=pm.Data("x", t.x))


def by_observed_array(t):
    z = pm.Normal("z", 0, 1, shape=(len(t.x), 2))
    pm.Normal("obs", z @ t.w + t.b, t.sigma, observed=t.x)


def by_minibatch(t):
    z = pm.Normal("z", 0, 1, shape=(3, 2))
    batch = pm.Minibatch(t.x, batch_size=3)
    pm.Normal("obs", z @ t.w + t.b, t.sigma, observed=batch, total_size=len(t.x))


def by_pm_dims(t):
    pm.modelcontext(None).add_coord("row", range(len(t.x)))
    x = pmd.Data("x", t.x, dims=("row", "d"))
    z = pmd.Normal("z", 0, 1, dims=("k", "row"))
    mu = z.dot(pmd.as_xtensor(t.w, dims=("k", "d"))) + pmd.as_xtensor(t.b, dims=("d",))
    pmd.Normal("obs", mu, t.sigma, observed=x, dims=("row", "d"))


def by_transposed_latent(t):
    x = pm.Data("x", t.x)
    z = pm.Normal("z", 0, 1, shape=(2, x.shape[0]))
    pm.Normal("obs", z.T @ t.w + t.b, t.sigma, observed=x)


def by_several_variables(t):
    n = len(t.x)
    mu = pm.Normal("z", shape=n)[:, None] * t.w[0] + pm.Normal("u", shape=(n, 1)) * t.w[1] + t.b
    pm.Normal("left", mu[:, :2], t.sigma, observed=t.x[:, :2])
    pm.Normal("right", mu[:, 2:], t.sigma, observed=t.x[:, 2:])


def by_summed_potential(t):
    x = pm.Data("x", t.x)
    z = pm.Normal("z", 0, 1, shape=(x.shape[0], 2))
    pm.Potential("fit", pm.logp(pm.Normal.dist(z @ t.w + t.b, t.sigma), x).sum())


@pytest.mark.parametrize(
    ("declare", "n"),
    [
        (by_dims, 5),
        (by_constant_shape, 2),
        (by_constant_shape, 1),
        (by_observed_array, 5),
        (by_minibatch, 9),
        (by_pm_dims, 5),
        (by_transposed_latent, 9),
        (by_several_variables, 9),
        (by_summed_potential, 9),
    ],
)
def test_declarations_give_the_exact_evidence(declare, n):
    truth = LinearGaussian(n)
    with pm.Model(coords=COORDS):
        declare(truth)
        approx = fit(600, **{} if declare is by_minibatch else {"batch_size": 4})
    evidence = approx.log_evidence(n_samples=4000)["log_evidence"]
    np.testing.assert_allclose(evidence, truth.evidence, atol=0.05)


def test_covariates_and_group_indices_follow_their_rows(rng):
    group, age = rng.integers(3, size=60), rng.normal(size=60)
    effects = np.array([-2.0, 0.0, 3.0])
    y = rng.normal(effects[group] + 2 * age, np.sqrt(2))
    with pm.Model():
        mean = pt.as_tensor(effects)[pm.Data("group", group)] + 2 * pm.Data("age", age)
        pm.Normal("obs", pm.Normal("z", mean, 1), 1, observed=y)
        approx = fit(1500, batch_size=16)
    exact = stats.norm.logpdf(y, effects[group] + 2 * age, np.sqrt(2))
    np.testing.assert_allclose(approx.log_evidence()["log_evidence"], exact, atol=0.03)
    new = {"group": group[:7], "age": age[:7], "obs": y[:7]}
    np.testing.assert_allclose(approx.log_evidence(new)["log_evidence"], exact[:7], atol=0.03)
    with pytest.raises(ValueError, match=r"'group' indexes 3 entries.*row 0 has -1"):
        approx.elbo(new | {"group": np.full(7, -1)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (lambda n: pm.HalfNormal("z", 2, shape=n), stats.halfnorm(0, 2)),
        (lambda n: pm.Uniform("z", -1, 3, shape=n), stats.uniform(-1, 4)),
        (lambda n: pm.Dirichlet("z", [2, 3, 1], shape=(n, 3))[:, 0], stats.beta(2, 4)),
    ],
    ids=["positive", "interval", "simplex"],
)
def test_constrained_locals_match_quadrature(prior, density):
    y = np.linspace(0, 2, 6)
    with pm.Model():
        pm.Normal("obs", prior(6), 0.5, observed=y)
        approx = fit(800, objective=pv.IWAE(5))

    def joint(z):
        return density.pdf(z) * stats.norm.pdf(y, z, 0.5)

    exact = np.log(integrate.quad_vec(joint, *density.support())[0])
    assert_evidence(approx, exact, n_samples=20_000)
    means = approx.encode()["z_mean"].values
    assert (means > density.support()[0]).all() and (means < density.support()[1]).all()


def scanned(z, x):
    return pytensor.scan(lambda a, b: a + b, z, pt.zeros(()), return_updates=False)


@pytest.mark.parametrize(
    "mean",
    [
        lambda z, x: pt.cumsum(z),
        lambda z, x: z - z.mean(),
        lambda z, x: z + x.max(),
        lambda z, x: z[::-1],
        lambda z, x: pt.roll(z, 1),
        lambda z, x: pt.special.softmax(z, axis=0),
        lambda z, x: np.tri(8) @ z,
        lambda z, x: z / x.shape[0],
        lambda z, x: pt.sort(z),
        scanned,
    ],
)
def test_rows_that_depend_on_each_other_are_refused(mean, rng):
    with pm.Model():
        x = pm.Data("x", rng.normal(size=8))
        pm.Normal("obs", mean(pm.Normal("z", shape=x.shape), x), 1, observed=x)
        with pytest.raises(ValueError, match="rows of 'obs' depend on each other"):
            fit(1)


def test_a_random_walk_along_rows_is_refused_but_one_within_rows_fits(rng):
    start = pm.Normal.dist()
    with pm.Model():
        walk = pm.GaussianRandomWalk("walk", init_dist=start, shape=8)
        pm.Normal("obs", walk, 1, observed=rng.normal(size=8))
        with pytest.raises(ValueError, match="rows of 'walk' depend"):
            fit(1)
    y = rng.normal(size=(8, 3))
    with pm.Model():
        pm.Normal("obs", pm.GaussianRandomWalk("walk", init_dist=start, shape=(8, 3)), observed=y)
        evidence = fit(600, local_rv={"walk": pv.guides.FullRank()}).log_evidence()
    exact = stats.multivariate_normal(cov=np.tri(3) @ np.tri(3).T + np.eye(3)).logpdf(y)
    np.testing.assert_allclose(evidence["log_evidence"], exact, atol=0.05)


def test_discrete_global_variable_is_refused():
    with pm.Model():
        pm.Normal("obs", pm.Poisson("count", 3), observed=np.ones(4))
        with pytest.raises(ValueError, match=r"'count' is a discrete global.*marginalize"):
            fit(1)


def test_a_point_estimate_for_each_row_is_refused():
    with pm.Model():
        pm.Normal("obs", pv.param("each", np.zeros(4)), observed=np.arange(4.0))
        with pytest.raises(ValueError, match="'each' has one entry per row"):
            fit(1)


def test_the_model_stays_a_plain_pymc_model(linear):
    with pm.Model() as model:
        z = pm.Normal("z", shape=(200, 2))
        pm.Normal("obs", pv.nets.Dense(5)(z), 0.6, observed=linear.x)
        approx = fit(200)
    weights = approx.point_estimates
    expected = stats.norm.logpdf(linear.x, weights["dense.bias"], 0.6).sum()
    found = model.compile_logp(model.observed_RVs)({"z": np.zeros((200, 2))})
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("latent", [1, 2])
def test_a_wrong_density_is_caught_before_the_fit(latent, monkeypatch):
    model = pv.models.factor_analysis(LinearGaussian().x, latent)
    assert fit(0, model=model).encode()["z_mean"].shape == (200, latent)
    monkeypatch.setattr(densities, "HALF_LOG_2PI", 0.0)
    with pytest.raises(ValueError, match=r"^'z' was read with a log-density of .* where PyMC has"):
        fit(0, model=model)
