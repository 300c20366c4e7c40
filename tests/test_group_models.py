"""Mixed models as people write them. Each group's evidence is known from outside."""

import warnings

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pm_vae as pv
from tests.mixed import BETA, CHOL, SIGMA, exact, visits
from tests.truth import fit

N = 12
FRAME = visits(np.resize([3, 1, 6, 2], N))
IDX, T, Y = (FRAME[name].to_numpy() for name in ("idx", "t", "y"))
COORDS = {"g": range(N), "k": range(2), "obs": range(len(Y))}
GRID, WEIGHTS = np.polynomial.hermite_e.hermegauss(150)


def _observe(level, slope):
    pm.Normal("y", BETA[0] + level + (BETA[1] + slope) * T, SIGMA, observed=Y)


def _standard():
    return pm.Normal("z", shape=(N, 2)) @ CHOL.T


def plain_arrays():
    u = _standard()
    _observe(u[IDX, 0], u[IDX.astype("uint8"), 1])


def separate_variables():
    a = pm.Normal("a", 0, CHOL[0, 0], shape=N)
    b = pm.Normal("b", CHOL[1, 0] * a, CHOL[1, 1], shape=N)
    _observe(a[IDX], b[IDX])


def multivariate():
    u = pm.MvNormal("u", np.zeros(2), chol=CHOL, dims=("g", "k"))[pm.Data("idx", IDX), :]
    _observe(u[:, 0], u[:, 1])


def groups_last():
    u, idx = pt.dot(CHOL, pm.Normal("z", dims=("k", "g"))), pm.Data("idx", IDX, dims="obs")
    _observe(u[0, idx], u[:, idx][1])


def from_one():
    u = _standard()[pm.Data("id", IDX + 1.0).astype(int) - 1]
    pm.Normal("y", ((BETA + u) * np.c_[np.ones(len(T)), T]).sum(axis=-1), SIGMA, observed=Y)


def taken():
    u = pt.take(_standard(), IDX, axis=0)
    _observe(u[:, 0], u[:, 1])


def positive():
    a = pt.log(pm.LogNormal("a", 0, 1, dims="g"))
    b = CHOL[1, 0] * a + CHOL[1, 1] * pm.Normal("b", dims="g")
    _observe(a[IDX], b[IDX])


def potential():
    u = BETA + _standard()[IDX]
    pm.Potential("y", pm.logp(pm.Normal.dist(u[:, 0] + u[:, 1] * T, SIGMA), Y).sum())


def own_logp():
    u = BETA + _standard()[IDX]
    logp = lambda y, mean: pm.logp(pm.Normal.dist(mean, SIGMA), y).sum()  # noqa: E731
    pm.CustomDist("y", u[:, 0] + u[:, 1] * T, logp=logp, observed=Y)


def derived():
    u = BETA + _standard()[IDX]
    dist = lambda mean, size: mean + SIGMA * pm.Normal.dist(size=size)  # noqa: E731
    pm.CustomDist("y", u[:, 0] + u[:, 1] * T, dist=dist, observed=Y)


def two_outcomes():
    u, early = BETA + _standard(), T < 1
    for name, rows in (("early", early), ("late", ~early)):
        idx = pm.Data(f"{name}_idx", IDX[rows])
        pm.Normal(name, u[idx, 0] + u[idx, 1] * T[rows], SIGMA, observed=Y[rows])


def minibatch():
    idx, t, y = pm.Minibatch(IDX, T, Y, batch_size=8)
    u = BETA + _standard()[idx]
    pm.Normal("y", u[:, 0] + u[:, 1] * t, SIGMA, observed=y, total_size=len(Y))


def labelled():
    idx, t, y = (pmd.Data(name, x, dims="obs") for name, x in FRAME.items())
    a, b = pmd.Normal("a", dims="g").isel(g=idx), pmd.Normal("b", dims="g").isel(g=idx)
    mean = BETA[0] + a + (BETA[1] + CHOL[1, 0] * a + CHOL[1, 1] * b) * t
    pmd.Normal("seen", mean, SIGMA, observed=y, dims="obs")


def predictions_beside():
    u = _standard()
    pm.Deterministic("first_two", u[[0, 1]])
    pm.Deterministic("spread", u.std(axis=0))
    _observe(u[IDX, 0], u[IDX, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "declare",
    [
        *(plain_arrays, multivariate, potential),
        *(
            pytest.param(form, marks=pytest.mark.slow)
            for form in (
                *(separate_variables, groups_last, from_one, taken, positive, own_logp, derived),
                *(two_outcomes, minibatch, labelled, predictions_beside),
            )
        ),
    ],
)
def test_one_model_in_many_forms(declare):
    with pm.Model(coords=COORDS):
        declare()
        approx = fit(2, group="auto", batch_size=5)
    found = approx.log_evidence(n_samples=10)["log_evidence"]
    np.testing.assert_allclose(found, exact(FRAME)[2], atol=1e-5)
    assert np.isfinite(approx.hist).all()


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_outcomes_that_pymc_would_impute(is_symbolic, tmp_path):
    holed = FRAME.assign(y=np.where(T > 2, np.nan, Y))
    with pm.Model(coords=COORDS) as model:
        u = BETA + _standard()[IDX]
        mean, options = u[:, 0] + u[:, 1] * T, {"observed": holed.y, "dims": "obs"}
        if is_symbolic:
            pm.Censored("y", pm.Normal.dist(mean, SIGMA), -100, 100, **options)
        else:
            pm.Normal("y", mean, SIGMA, **options)
    fit(0, model=model, group="auto").save(tmp_path / "fit.npz")
    approx = pv.load(tmp_path / "fit.npz", model)
    found = approx.log_evidence(n_samples=10)["log_evidence"]
    np.testing.assert_allclose(found, exact(holed)[2], atol=1e-5)
    assert [rv.name for rv in model.free_RVs] == ["z", "y_unobserved"]
    assert np.isfinite(approx.reconstruct(n_samples=10)["y"].sel(obs=list(COORDS["obs"]))).all()


def _integrated(log_likelihood):
    """Over a standard normal effect. `log_likelihood` has the nodes on its last axis."""
    return special.logsumexp(log_likelihood, b=WEIGHTS / WEIGHTS.sum(), axis=-1)


def _by_group(terms):
    return np.array([terms[group == IDX].sum(axis=0) for group in range(N)])


@pytest.fixture(scope="module")
def survival():
    """Visits, and for each patient a covariate and a time of death."""
    rng = np.random.default_rng(1)
    age, death = rng.normal(size=N), rng.exponential(size=N)
    with pm.Model(coords=COORDS) as model:
        u = pm.Normal("u", 0.5 * pm.Data("age", age, dims="g"), 1, dims="g")
        pm.Exponential("death", pm.math.exp(0.7 * u), observed=death, dims="g")
        pm.Normal("y", u[pm.Data("idx", IDX)] + pm.Data("t", T), 1.5, observed=Y)
    u = 0.5 * age[:, None] + GRID
    terms = _by_group(stats.norm.logpdf(Y[:, None], u[IDX] + T[:, None], 1.5))
    terms += stats.expon.logpdf(death[:, None], scale=np.exp(-0.7 * u))
    own = pd.DataFrame({"age": age, "death": death})
    return fit(2, model=model, local_rv=["u"]), own, _integrated(terms)


@pytest.mark.slow
def test_outcomes_and_covariates_at_both_levels(survival):
    approx, _, evidence = survival
    np.testing.assert_allclose(approx.log_evidence()["log_evidence"], evidence, atol=0.02)
    found = approx.reconstruct()
    assert (found["death"].dims, found["y"].dims) == (("g",), ("observation",))
    with pytest.raises(ValueError, match=r"'y' is in long format.*group='idx'"):
        fit(1, model=approx.model)


def test_a_groups_own_values_in_each_form(survival):
    approx, own, _ = survival
    names, expected = np.array([f"p{i:02}" for i in range(N)]), approx.elbo()["elbo"].values
    long = FRAME.join(own, on="idx").assign(idx=names[IDX])
    visits = {name: long[name].to_numpy() for name in FRAME}
    by_label = own.set_axis(names).iloc[::-1]
    for data in (long, dict(long), visits | dict(by_label), visits | own.to_dict("list")):
        np.testing.assert_allclose(approx.elbo(data)["elbo"], expected)
    unseen = {"idx": [], "t": [], "y": []} | dict(by_label)
    found = approx.log_evidence(unseen)["log_evidence"]
    rates = np.exp(0.7 * (0.5 * own.age.to_numpy()[:, None] + GRID))
    alone = _integrated(np.log(rates) - rates * own.death.to_numpy()[:, None])
    np.testing.assert_allclose(found, alone, atol=0.03)
    with pytest.raises(ValueError, match="'age' has one entry per group, but rows"):
        approx.elbo(long.assign(age=T))
    with pytest.raises(ValueError, match="'age' has no entry for the groups 'p11'"):
        approx.elbo(visits | dict(by_label.iloc[1:]))
    with pytest.raises(ValueError, match=r"'idx' picks among 14 groups.*row 0 has 14"):
        approx.elbo(visits | {"idx": np.r_[14, IDX[1:]], "age": np.ones(14), "death": np.ones(14)})


LIKELIHOODS = {
    "counts far from the prior": (
        lambda u, y: pm.Poisson("y", pm.math.exp(3 * u), observed=y),
        lambda u, y: stats.poisson.logpmf(y, np.exp(3 * u)),
        np.random.default_rng(0).poisson(np.exp(np.linspace(-4, 9, N))[IDX]),
    ),
    "a kink": (
        lambda u, y: pm.Laplace("y", u, 0.7, observed=y),
        lambda u, y: stats.laplace.logpdf(y, u, 0.7),
        Y,
    ),
    "heavy tails": (
        lambda u, y: pm.StudentT("y", nu=4, mu=u, sigma=1.0, observed=y),
        lambda u, y: stats.t.logpdf(y, 4, u),
        np.where(T > 2.7, 30, Y),
    ),
    "heavy tails, far from the prior": (
        lambda u, y: pm.StudentT("y", nu=4, mu=5 * u, sigma=0.5, observed=y),
        lambda u, y: stats.t.logpdf(y, 4, 5 * u, 0.5),
        np.where(np.bincount(IDX) > 2, 15, 0)[IDX] + 0.3 * np.sin(9 * T),
    ),
    "an elimination curve": (
        lambda u, y: pm.Normal("y", 5 * pm.math.exp(-pm.math.exp(u) * T), 0.2, observed=y),
        lambda u, y: stats.norm.logpdf(y, 5 * np.exp(-np.exp(u) * T[:, None]), 0.2),
        5 * np.exp(-np.exp(np.linspace(-1.5, 0.5, N))[IDX] * T) + 0.1 * np.sin(9 * T),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.slow
def test_likelihoods_that_are_not_linear(name):
    declare, density, y = LIKELIHOODS[name]
    with pm.Model():
        declare(pm.Normal("u", shape=N)[IDX], y)
        approx = fit(0, group="auto")
    u = np.linspace(-7, 7, 70001)
    joint = _by_group(density(u, y[:, None])) + stats.norm.logpdf(u)
    weights = special.softmax(joint, axis=1)
    # Few points see a kink only roughly.
    mean, found = weights @ u, approx.encode(refine=200 if name == "a kink" else 0)
    sd = np.sqrt(weights @ u**2 - mean**2)
    np.testing.assert_array_less(np.abs(found["u_mean"] - mean) / sd, 0.2)
    evidence = special.logsumexp(joint, axis=1) + np.log(u[1] - u[0])
    np.testing.assert_allclose(approx.log_evidence(None, 4000)["log_evidence"], evidence, atol=0.05)


@pytest.mark.slow
def test_a_class_and_an_effect_for_each_group():
    with pm.Model(coords=COORDS):
        kind, u = pm.Bernoulli("kind", 0.3, dims="g"), pm.Normal("u", dims="g")
        pm.Normal("y", u[IDX] - kind[IDX] * T, 1, observed=Y)
        approx = fit(600, group="g")
    terms = [_by_group(stats.norm.logpdf(Y[:, None], GRID - k * T[:, None])) for k in (0, 1)]
    joint = np.log([[0.7], [0.3]]) + _integrated(np.array(terms))
    found = approx.log_evidence(n_samples=10)["log_evidence"]
    np.testing.assert_allclose(found, special.logsumexp(joint, axis=0), atol=1e-5)
    probs = special.softmax(joint, axis=0)[1]
    np.testing.assert_allclose(approx.encode()["kind_probs"], probs, atol=0.03)
    assert np.isfinite(approx.reconstruct(n_samples=10)["y"]).all()


def _roles(approx):
    lines = (line.split() for line in repr(approx).splitlines())
    return [words[0] for words in lines if words[1:2] == ["local"]]


def _crossed(prior=lambda name, n: pm.Normal(name, shape=n)):
    with pm.Model() as model:
        item = pm.Normal("item", shape=6)[pm.Data("item_idx", np.arange(len(Y)) % 6)]
        area = pm.Normal("area", shape=3)[pm.Data("area_idx", np.arange(N) % 3)]
        person = area + prior("person", N)
        pm.Normal("y", person[pm.Data("person_idx", IDX)] + item, observed=Y)
    return model


def test_one_factor_is_amortized_and_the_others_stay_global():
    approx = fit(0, model=_crossed(), group="auto")
    assert _roles(approx) == ["person"] and "Grouped by 'person_idx'" in repr(approx)
    assert _roles(fit(0, model=_crossed(), group="item_idx")) == ["item"]
    tied = _crossed(lambda name, n: pm.ZeroSumNormal(name, shape=n))
    assert _roles(fit(0, model=tied, group="auto")) == ["item"]
    with pytest.raises(ValueError, match="'person' makes the groups of 'person_idx' depend"):
        fit(0, model=tied, group="person_idx")
    with pytest.raises(ValueError, match=r"group='y' is neither.*'person_idx', 'item_idx'"):
        fit(0, model=tied, group="y")


@pytest.mark.slow
def test_without_group_a_fit_warns_once_and_keeps_its_meaning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        approx = fit(1, model=_crossed(), batch_size=4)
        approx.refine(1, progressbar=False)
    assert [str(x.message)[:57] for x in caught] == [
        "This model could be grouped. Pass group='person_idx' to a"
    ]
    assert not _roles(approx) and approx.elbo().sizes == {"row": len(Y)}


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda u, i: u[i] - u[IDX[::-1]], "'y' makes the groups.*reads two groups"),
        (lambda u, i: (u - u.mean())[i], "'y' makes the groups of 'idx' depend"),
        (lambda u, i: (u + u[np.roll(np.arange(N), 1)])[i], "'y' makes the groups"),
        (lambda u, i: pt.cumsum(u[i]), "'y' makes the groups of 'idx' depend"),
        (lambda u, i: u[i] + 0.1 * i, "'idx' is the index of the groups, and is also used"),
        (lambda u, i: u[i] + pm.Normal("e", shape=len(Y)), "'e' has one entry per observation"),
        (lambda u, i: (u + pv.param("w", np.zeros(N)))[i], "'w' has one entry per row"),
    ],
)
def test_refusals(mean, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pm.Normal("y", mean(pm.Normal("u", shape=N), pm.Data("idx", IDX)), observed=Y)
        fit(0, group="idx")


def test_auto_keeps_rows_that_have_local_variables():
    with pm.Model():
        mean = pm.Normal("u", shape=N)[IDX] + pm.Normal("e", shape=len(Y))
        pm.Normal("y", mean, observed=Y)
        assert _roles(fit(0, group="auto")) == ["e"]


@pytest.mark.parametrize("noncentered", [True, False])
@pytest.mark.slow
def test_bambi(noncentered):
    frame = FRAME.assign(site=np.arange(len(Y)) % 3, idx=[f"s{i:02}" for i in IDX])
    model = bmb.Model("y ~ t + (t | idx) + (1 | site)", frame, noncentered=noncentered)
    model.build()
    approx = fit(20, model=model.backend.model, group="auto")
    assert len(_roles(approx)) == 2
    found = approx.encode(var_names=["1|idx", "t|idx"], n_samples=10)
    assert found["t|idx_mean"]["idx__factor_dim"].values.tolist() == sorted(set(frame.idx))
    assert approx.sample(5, calibrate=False).posterior["1|site"].shape == (1, 5, 3)


@pytest.mark.slow
def test_the_correlation_of_intercepts_and_slopes(real_data):
    frame = pd.read_csv(real_data / "mixed" / "pbcseq.csv")
    idx, labels = pd.factorize(frame.id)
    with pm.Model(coords={"id": labels}):
        chol, *_ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        u = pm.Normal("b", 0, 5, shape=2) + (chol @ pm.Normal("z", shape=(2, len(labels)))).T
        mean = u[idx, 0] + u[idx, 1] * frame.day.to_numpy() / 365.25
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=np.log(frame.bili))
        approx = fit(group="auto")
    found = approx.sample(500, var_names=["cov_corr"], calibrate=False).posterior["cov_corr"][
        0, :, 0, 1
    ]
    assert found.values.mean() == pytest.approx(0.42, abs=0.04)
    assert 0.05 < found.std() < 0.1
