"""Models of the kinds in PyMC's gallery and in posteriordb, each with a random generator.

Those in `EASIER` have a second form with the same posterior, which NUTS can sample.
"""

import os
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.random import Generator
from scipy.interpolate import BSpline
from scipy.special import expit

from benchmarks import mixed_models
from benchmarks.mixed_models import index, linear, read

Declarer = Callable[[Generator], None]
MODELS: dict[str, Declarer] = {}


def _listed(declare: Declarer) -> Declarer:
    return MODELS.setdefault(declare.__name__, declare)


def build(name: str, is_easier: bool = False) -> pm.Model:
    declare = EASIER.get(name, MODELS[name]) if is_easier else MODELS[name]
    with pm.Model() as model:
        declare(np.random.default_rng(zlib.crc32(name.encode())))
    return model


def _effects(name: str, mean: object, sd: object, size: int, is_centred: bool) -> pt.TensorVariable:
    if is_centred:
        return pm.Normal(name, mean, sd, shape=size)
    return pm.Deterministic(name, mean + sd * pm.Normal(f"{name}_z", shape=size))


def _evidence_data(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["PM_VAE_DATA"]) / "evidence" / f"{name}.csv")


def _grid(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Which cells of a square are neighbours, and a smooth field over them."""
    row, column = (x.ravel() for x in np.indices((side, side)))
    distance = np.abs(row[:, None] - row) + np.abs(column[:, None] - column)
    return (distance == 1).astype(int), 0.4 * np.sin(row / 2) + 0.3 * np.cos(column / 3)


@_listed
def radiata(rng: Generator) -> None:
    d = _evidence_data("radiata_pine")
    pm.Normal("y", linear(3000, d.density), pm.HalfCauchy("sigma", 500), observed=d.strength)


@_listed
def pima(rng: Generator) -> None:
    d = _evidence_data("pima")
    pm.Bernoulli("y", logit_p=linear(10, *(d[x] for x in d.columns[1:])), observed=d.diabetes)


@_listed
def robust_line(rng: Generator) -> None:
    x = rng.normal(size=30)
    y = 1 + 2 * x + 0.5 * rng.standard_t(2, 30)
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", 3)
    pm.StudentT("y", nu=nu, mu=linear(10, x), sigma=sigma, observed=y)


@_listed
def growth_curve(rng: Generator) -> None:
    age = np.sort(rng.uniform(1, 30, 27))
    length = rng.normal(2.65 - 0.97 * 0.87**age, 0.1)
    mean = pm.Normal("top", 0, 10) - pm.Normal("gain", 0, 10) * pm.Uniform("rate", 0.5, 1) ** age
    pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=length)


@_listed
def zero_inflated(rng: Generator) -> None:
    x = rng.normal(size=250)
    y = rng.poisson(np.exp(0.5 + 0.6 * x)) * (rng.random(250) < 0.7)
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), pt.exp(linear(3, x)), observed=y)


@_listed
def ordinal(rng: Generator) -> None:
    x = rng.normal(size=300)
    y = np.digitize(x + rng.logistic(size=300), [-1.5, 0, 1.2])
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", 0, 3, shape=3, transform=ordered, initval=[-1, 0, 1])
    pm.OrderedLogistic("y", pm.Normal("b", 0, 3) * x, cuts, compute_p=False, observed=y)


@_listed
def censored_survival(rng: Generator) -> None:
    treated = rng.integers(2, size=120)
    time = np.minimum(np.exp(1 + 0.5 * treated) * rng.weibull(1.4, 120), 5)
    latent = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pt.exp(linear(3, treated)))
    pm.Censored("y", latent, lower=None, upper=5, observed=time)


@_listed
def two_normals(rng: Generator) -> None:
    y = rng.normal(np.where(rng.random(300) < 0.35, -2, 2), 1)
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", 0, 5, shape=2, transform=ordered, initval=[-1, 1])
    pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), means, pm.HalfNormal("sd", 2), observed=y)


@_listed
def overdispersed_shares(rng: Generator) -> None:
    counts = rng.multinomial(50, rng.dirichlet(6 * np.array([0.45, 0.3, 0.15, 0.1]), 12))
    a = pm.Dirichlet("shares", np.ones(4)) * pm.LogNormal("concentration", 1, 1)
    pm.DirichletMultinomial("y", 50, a, observed=counts)


@_listed
def autoregression(rng: Generator) -> None:
    y = np.zeros(200)
    for t in range(2, 200):
        y[t] = 0.6 * y[t - 1] - 0.3 * y[t - 2] + rng.normal()
    rho, first = pm.Normal("rho", shape=2), pm.Normal.dist(0, 10)
    pm.AR("y", rho, pm.HalfNormal("sigma", 2), init_dist=first, observed=y)


@_listed
def moving_average(rng: Generator) -> None:
    shocks = rng.normal(size=151)
    y = 1 + shocks[1:] + 0.5 * shocks[:-1]
    level, weight = pm.Normal("level", 0, 5), pm.Uniform("weight", -1, 1)
    errors, _ = pytensor.scan(
        lambda now, last, level, weight: now - level - weight * last,
        sequences=[pt.as_tensor(y)],
        outputs_info=[pt.zeros(())],
        non_sequences=[level, weight],
    )
    pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfNormal("sigma", 2)), errors))


@_listed
def marginal_process(rng: Generator) -> None:
    x = np.sort(rng.uniform(0, 10, 40))[:, None]
    kernel = pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))
    process = pm.gp.Marginal(cov_func=pm.HalfNormal("height", 2) ** 2 * kernel)
    process.marginal_likelihood("y", x, rng.normal(np.sin(x[:, 0]), 0.3), pm.HalfNormal("noise"))


@_listed
def basis_process(rng: Generator) -> None:
    x = np.linspace(0, 10, 150)[:, None]
    kernel = pm.HalfNormal("height", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))
    f = pm.gp.HSGP(m=[25], c=1.5, cov_func=kernel).prior("f", x)
    pm.Normal("y", f, pm.HalfNormal("noise"), observed=rng.normal(np.sin(x[:, 0]), 0.4))


@_listed
def latent_process(rng: Generator) -> None:
    x = np.linspace(0, 10, 30)[:, None]
    kernel = pm.HalfNormal("height", 1) ** 2 * pm.gp.cov.Matern32(1, pm.Gamma("length", 4, 2))
    f = pm.gp.Latent(cov_func=kernel).prior("f", x)
    pm.Poisson("y", 5 * pt.exp(f), observed=rng.poisson(5 * np.exp(np.sin(x[:, 0]))))


@_listed
def spline(rng: Generator) -> None:
    x = np.sort(rng.uniform(0, 1, 300))
    basis = BSpline.design_matrix(x, np.r_[0, 0, 0, np.linspace(0, 1, 15), 1, 1, 1], 3).toarray()
    weights = pm.Normal("w", 0, pm.HalfNormal("spread", 2), shape=basis.shape[1])
    mean = pm.Normal("level", 0, 5) + basis @ weights
    pm.Normal("y", mean, pm.Exponential("noise", 1), observed=rng.normal(np.sin(9 * x), 0.5))


@_listed
def horseshoe(rng: Generator) -> None:
    x = rng.normal(size=(80, 12))
    y = rng.normal(x[:, 0] - 0.7 * x[:, 1])
    own = pm.HalfStudentT("own", 5, shape=12) * pm.HalfNormal("common", 0.3)
    b = pm.Deterministic("b", pm.Normal("z", shape=12) * own / pt.sqrt(1 + own**2 / 4))
    pm.Normal("y", x @ b, pm.HalfNormal("sigma", 2), observed=y)


@_listed
def missing_covariate(rng: Generator) -> None:
    x = rng.normal(1, 2, 100)
    y, seen = rng.normal(1 + 0.5 * x), np.where(rng.random(100) < 0.2, np.nan, x)
    x = pm.Normal("x", pm.Normal("centre", 0, 5), pm.HalfNormal("spread", 5), observed=seen)
    mean = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)


def _schools(rng: Generator, is_centred: bool) -> None:
    """The coaching trials of Rubin (1981)."""
    y, se = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    effect = _effects("effect", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), 8, is_centred)
    pm.Normal("y", effect, se, observed=y)


def _raters(rng: Generator, is_centred: bool) -> None:
    rater, essay = (x.ravel() for x in np.indices((7, 9)))
    score = rng.normal(rng.normal(3, 0.5, 9)[essay] + rng.normal(0, 0.1, 7)[rater], 0.3)
    harsh = _effects("harsh", 0, pm.Uniform("sd_harsh", 0, 10), 7, is_centred)
    merit = pm.Normal("merit", pm.Normal("mean", 0, 10), pm.Uniform("sd_merit", 0, 10), shape=9)
    pm.Normal("y", harsh[rater] + merit[essay], pm.Uniform("noise", 0, 10), observed=score)


def _casks(rng: Generator, is_centred: bool) -> None:
    """Two assays of each of three casks from each of twelve batches."""
    batch, cask = np.repeat(np.arange(12), 3), np.repeat(np.arange(36), 2)
    y = rng.normal(rng.normal(rng.normal(60, 1.3, 12)[batch], 2.9)[cask], 0.8)
    mean = pm.Normal("mean", 60, 20)
    of_batch = _effects("batch", mean, pm.HalfNormal("sd_batch", 5), 12, is_centred)
    of_cask = pm.Normal("cask", of_batch[batch], pm.HalfNormal("sd_cask", 5))
    pm.Normal("y", of_cask[cask], pm.HalfNormal("noise", 5), observed=y)


MODELS |= {
    "schools": partial(_schools, is_centred=False),
    "centred_schools": partial(_schools, is_centred=True),
    "raters": partial(_raters, is_centred=True),
    "casks": partial(_casks, is_centred=True),
}
EASIER: dict[str, Declarer] = {
    "centred_schools": partial(_schools, is_centred=False),
    "raters": partial(_raters, is_centred=False),
    "casks": partial(_casks, is_centred=False),
}


@_listed
def tumour_rates(rng: Generator) -> None:
    n = rng.integers(10, 50, 70)
    mean, size = pm.Beta("mean", 1, 1), pm.Gamma("size", 2, 0.1)
    rate = pm.Beta("rate", mean * size, (1 - mean) * size, shape=70)
    pm.Binomial("y", n, rate, observed=rng.binomial(n, rng.beta(2.4, 14, 70)))


@_listed
def sleepstudy(rng: Generator) -> None:
    mixed_models.sleepstudy()


@_listed
def theoph(rng: Generator) -> None:
    mixed_models.theoph()


@_listed
def grouseticks(rng: Generator) -> None:
    mixed_models.grouseticks()


@_listed
def overdispersed_groups(rng: Generator) -> None:
    county, x = rng.integers(60, size=400), rng.integers(2, size=400)
    y = rng.poisson(rng.gamma(3, np.exp(1 + 0.5 * x + rng.normal(0, 0.5, 60)[county]) / 3))
    u = _effects("u", 0, pm.HalfNormal("tau"), 60, is_centred=False)
    mean = pt.exp(linear(3, x) + u[county])
    pm.NegativeBinomial("y", mean, pm.Gamma("alpha", 2, 0.3), observed=y)


@_listed
def league(rng: Generator) -> None:
    home, away = np.nonzero(1 - np.eye(14))
    scoring, stopping = rng.normal(0, 0.3, (2, 14))
    attack = pm.ZeroSumNormal("attack", pm.HalfNormal("sd_attack"), shape=14)
    defence = pm.ZeroSumNormal("defence", pm.HalfNormal("sd_defence"), shape=14)
    for name, own, other in (("home", home, away), ("away", away, home)):
        goals = rng.poisson(np.exp(0.5 + scoring[own] - stopping[other]))
        rate = pt.exp(pm.Normal(name) + attack[own] - defence[other])
        pm.Poisson(f"{name}_goals", rate, observed=goals)


@_listed
def zero_sum_schools(rng: Generator) -> None:
    school, x = rng.integers(120, size=2000), rng.normal(size=2000)
    y = rng.normal(0.5 * x + rng.normal(0, 0.3, 120)[school], 0.8)
    u = pm.ZeroSumNormal("u", pm.HalfNormal("tau"), shape=120)
    pm.Normal("y", linear(2, x) + u[school], pm.HalfNormal("sigma"), observed=y)


@_listed
def paired_games(rng: Generator) -> None:
    one = rng.integers(150, size=1500)
    other, truth = (one + rng.integers(1, 150, 1500)) % 150, rng.normal(size=150)
    skill = pm.Normal("skill", 0, pm.HalfNormal("spread", 2), shape=150)
    wins = rng.random(1500) < expit(truth[one] - truth[other])
    pm.Bernoulli("y", logit_p=skill[one] - skill[other], observed=wins)


@_listed
def items_by_people(rng: Generator) -> None:
    answers = rng.random((8, 300)) < expit(np.linspace(-1, 2, 8)[:, None] + rng.normal(size=300))
    skill = pm.HalfNormal("spread", 3) * pm.Normal("z", shape=300)
    pm.Bernoulli("y", logit_p=pm.Normal("easy", 0, 5, shape=8)[:, None] + skill, observed=answers)


@_listed
def two_parameter_items(rng: Generator) -> None:
    truth = rng.normal(size=(300, 1)) * rng.uniform(0.7, 1.6, 8) + np.linspace(-1, 1, 8)
    skill = pm.Normal("skill", shape=300)[:, None] * pm.LogNormal("slope", 0, 0.5, shape=8)
    logit = skill + pm.Normal("easy", 0, 2, shape=8)
    pm.Bernoulli("y", logit_p=logit, observed=rng.random((300, 8)) < expit(truth))


@_listed
def recapture(rng: Generator) -> None:
    caught = rng.binomial(6, expit(rng.normal(0, 0.8, 200))) * (rng.random(200) < 0.6)
    present = pm.Uniform("present")
    logit = pm.Normal("mean") + pm.HalfNormal("spread") * pm.Normal("z", shape=200)
    each = pt.log(present) + pm.logp(pm.Binomial.dist(6, logit_p=logit), caught)
    pm.Potential("seen", each[caught > 0].sum())
    pm.Potential("unseen", pt.logaddexp(each[caught == 0], pt.log1p(-present)).sum())


@_listed
def lagged_residuals(rng: Generator) -> None:
    d = read("milk")
    cow, y = pd.factorize(d.Cow)[0], d.protein.to_numpy()
    is_later = np.r_[False, cow[1:] == cow[:-1]]
    rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma", 0.5)
    mean = linear(5, d.Time) + _effects("u", 0, pm.HalfNormal("tau", 0.5), 79, False)[cow]
    lag = (y - mean)[np.arange(len(y)) - is_later] * is_later
    pm.Normal("y", mean + rho * lag, sigma / pt.sqrt(1 - rho**2 * ~is_later), observed=y)


@_listed
def latent_lags(rng: Generator) -> None:
    d = read("milk").query("Diet == 'barley' and Time <= 10")
    cow, first = index(d.Cow, "cow"), pm.Normal.dist(0, 0.5)
    rho, step = pm.Uniform("rho", -1, 1), pm.HalfNormal("step", 0.5)
    x = pm.AR("x", rho[None], step, init_dist=first, shape=(d.Cow.nunique(), 10))
    mean = pm.Normal("level", 3.5, 1) + x[cow, d.Time.to_numpy().astype(int) - 1]
    pm.Normal("y", mean, pm.Gamma("noise", 4, 30), observed=d.protein)


@_listed
def local_level(rng: Generator) -> None:
    y = rng.normal(1000 + np.cumsum(rng.normal(0, 40, 100)), 120)
    step, first = pm.HalfNormal("step", 100), pm.Normal.dist(1000, 300)
    level = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, shape=100)
    pm.Normal("y", level, pm.HalfNormal("noise", 300), observed=y)


@_listed
def summed_steps(rng: Generator) -> None:
    y = rng.poisson(np.exp(1 + np.sin(np.arange(110) / 15)))
    walk = pm.Normal("first", 0, 2) + pm.HalfNormal("step") * pm.Normal("z", shape=110).cumsum()
    pm.Poisson("y", pt.exp(pm.Deterministic("walk", walk)), observed=y)


@_listed
def volatility(rng: Generator) -> None:
    y = rng.standard_t(8, 400) * np.exp(-4 + np.cumsum(rng.normal(0, 0.12, 400)))
    step, first = pm.Exponential("step", 10), pm.Normal.dist(0, 10)
    log_sd = pm.GaussianRandomWalk("log_sd", sigma=step, init_dist=first, shape=400)
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(log_sd), observed=y)


@_listed
def disease_map(rng: Generator) -> None:
    neighbours, risk = _grid(12)
    cases = rng.poisson(20 * np.exp(risk + rng.normal(0, 0.15, 144)))
    smooth = pm.HalfNormal("sd_smooth") * pm.ICAR("field", W=neighbours)
    rough = pm.HalfNormal("sd_rough") * pm.Normal("z", shape=144)
    pm.Poisson("y", 20 * pt.exp(pm.Normal("level") + smooth + rough), observed=cases)


@_listed
def proper_map(rng: Generator) -> None:
    neighbours, risk = _grid(9)
    alpha, tau = pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 0.3)
    field = pm.CAR("field", np.zeros(81), neighbours, alpha, tau)
    cases = rng.poisson(20 * np.exp(risk))
    pm.Poisson("y", 20 * pt.exp(pm.Normal("level") + field), observed=cases)


def _proper_map_by_its_total(rng: Generator) -> None:
    """As alpha nears 1, the level trades off against the whole field, and NUTS sticks there."""
    neighbours, risk = _grid(9)
    alpha, tau = pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 0.3)
    total, pull = pm.Flat("total", shape=81), tau * (1 - alpha) * neighbours.sum(axis=1)
    sd = (1 + pull.sum()) ** -0.5
    level = pm.Deterministic("level", sd**2 * (pull @ total) + sd * pm.Flat("noise"))
    field = pm.Deterministic("field", total - level)
    prior = pm.logp(pm.CAR.dist(np.zeros(81), neighbours, alpha, tau), field)
    pm.Potential("prior", prior + pm.logp(pm.Normal.dist(), level) + pt.log(sd))
    pm.Poisson("y", 20 * pt.exp(total), observed=rng.poisson(20 * np.exp(risk)))


EASIER["proper_map"] = _proper_map_by_its_total
