"""Twelve models with many units, written as for ``pm.sample``. Each declares itself in a model."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

MODELS: dict[str, Callable[[], None]] = {}


def _listed(declare: Callable[[], None]) -> Callable[[], None]:
    return MODELS.setdefault(declare.__name__, declare)


def build(name: str) -> pm.Model:
    with pm.Model() as model:
        MODELS[name]()
    return model


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["PM_VAE_DATA"]) / "mixed" / f"{name}.csv")


def index(labels: pd.Series, dim: str) -> pt.TensorVariable:
    codes, names = pd.factorize(labels)
    pm.modelcontext(None).add_coord(dim, names)
    return pm.Data(f"{dim}_idx", codes)


def linear(sd: float, *columns: pd.Series) -> pt.TensorVariable:
    x = np.column_stack([np.ones(len(columns[0])), *columns]).astype(float)
    return x @ pm.Normal("b", 0, sd, shape=x.shape[1])


def _correlated(dim: str, sd: float) -> pt.TensorVariable:
    """An intercept and a slope for each unit."""
    chol, _, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.HalfNormal.dist(sd))
    pm.modelcontext(None).add_coord("effect", ["intercept", "slope"])
    return pm.Normal("z", dims=(dim, "effect")) @ chol.T


@_listed
def toenail() -> None:
    d = read("toenail")
    idx, treated = index(d.patientID, "patient"), d.treatment == "terbinafine"
    u = pm.Normal("u", 0, pm.HalfNormal("tau", 5), dims="patient")
    logit = linear(5, treated, d.time, treated * d.time) + u[idx]
    pm.Bernoulli("y", logit_p=logit, observed=(d.outcome != "none or mild").to_numpy())


@_listed
def sleepstudy() -> None:
    d = read("sleepstudy")
    idx = index(d.Subject, "subject")
    u = _correlated("subject", 50)[idx]
    mean = linear(500, d.Days) + u[:, 0] + u[:, 1] * d.Days.to_numpy()
    pm.Normal("y", mean, pm.HalfNormal("sigma", 50), observed=d.Reaction)


@_listed
def pbcseq() -> None:
    d = read("pbcseq")
    idx, years = index(d.id, "patient"), d.day / 365.25
    u = _correlated("patient", 2)[idx]
    mean = linear(5, years) + u[:, 0] + u[:, 1] * years.to_numpy()
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=np.log(d.bili))


@_listed
def epil() -> None:
    d = read("epil")
    idx, treated = index(d.subject, "subject"), d.trt == "progabide"
    u = pm.HalfNormal("tau", 2) * pm.Normal("z", dims="subject")
    rate = pm.math.exp(linear(5, d.lbase, treated, d.lage, d.V4, d.lbase * treated) + u[idx])
    pm.Poisson("y", rate, observed=d.y)


@_listed
def theoph() -> None:
    d = read("theoph")
    idx, time = index(d.Subject, "subject"), d.Time.to_numpy()
    ke = pm.math.exp(pm.Normal("log_ke", -2.5, 0.5))
    ka, clearance = (
        pm.math.exp(
            pm.Normal(
                f"log_{name}",
                pm.Normal(f"mean_{name}", centre, 1),
                pm.HalfNormal(f"sd_{name}", 1),
                dims="subject",
            )
        )[idx]
        for name, centre in (("ka", 0.5), ("cl", -3))
    )
    curve = (pm.math.exp(-ke * time) - pm.math.exp(-ka * time)) / (ka - ke)
    mean = d.Dose.to_numpy() * ke * ka / clearance * curve
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d.conc)


@_listed
def chem97() -> None:
    d = read("chem97")
    idx = index(d.school, "school")
    of_school = index(d.groupby("school", sort=False).lea.first(), "authority")
    area = pm.HalfNormal("sd_authority", 1) * pm.Normal("z_authority", dims="authority")
    u = area[of_school] + pm.HalfNormal("sd_school", 2) * pm.Normal("z", dims="school")
    mean = linear(10, d.gcsecnt, d.gender == "F") + u[idx]
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=d.score)


def grouseticks() -> None:
    """An effect for each chick, brood and location."""
    d = read("grouseticks")
    eta = linear(3, d.YEAR == 96, d.YEAR == 97, d.cHEIGHT / d.cHEIGHT.std())
    for dim, labels in {"chick": d.INDEX, "brood": d.BROOD, "location": d.LOCATION}.items():
        idx = index(labels, dim)
        eta += (pm.HalfNormal(f"sd_{dim}") * pm.Normal(f"z_{dim}", dims=dim))[idx]
    pm.Poisson("y", pt.exp(eta), observed=d.TICKS)


@_listed
def retinopathy() -> None:
    """Weibull times to blindness, censored, with a frailty for each patient."""
    d = read("retinopathy")
    idx, years, event = index(d.id, "patient"), d.futime.to_numpy() / 12, d.status.to_numpy()
    u = pm.HalfNormal("tau", 1) * pm.Normal("z", dims="patient")
    log_rate, shape = linear(3, d.trt, d.type == "adult") + u[idx], pm.LogNormal("shape", 0, 0.5)
    log_hazard = log_rate + pm.math.log(shape) + (shape - 1) * np.log(years)
    pm.Potential("y", event * log_hazard - pm.math.exp(log_rate) * years**shape)


@_listed
def bfi() -> None:
    """Graded answers to the five items on neuroticism."""
    answers = read("bfi").filter(regex="^N").dropna().to_numpy(int) - 1
    trait = pm.Normal("trait", shape=len(answers))
    slope = pm.LogNormal("slope", 0, 1, shape=5)
    first = np.tile(np.linspace(-2, 2, 5), (5, 1))
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", 0, 3, shape=(5, 5), transform=ordered, initval=first)
    pm.OrderedLogistic("y", trait[:, None] * slope, cuts, compute_p=False, observed=answers)


@_listed
def crossed() -> None:
    """800 people answer 15 of 40 items."""
    rng = np.random.default_rng(0)
    person, item = np.repeat(np.arange(800), 15), rng.random((800, 40)).argsort()[:, :15].ravel()
    y = rng.random(12_000) < expit(rng.normal(0, 1.2, 800)[person] - rng.normal(0.3, 1, 40)[item])
    ability = pm.Normal("ability", 0, pm.HalfNormal("sd_ability", 2), shape=800)
    hard = pm.Normal("hard", pm.Normal("mean", 0, 2), pm.HalfNormal("sd_item", 2), shape=40)
    pm.Bernoulli("y", logit_p=ability[person] - hard[item], observed=y)


@_listed
def random_walk() -> None:
    """300 units, each seen with noise at 12 times."""
    rng = np.random.default_rng(0)
    path = 1 + rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 12)).cumsum(axis=1)
    first = pm.Normal.dist(pm.Normal("level", 0, 3), 1)
    walk = pm.GaussianRandomWalk(
        "walk", sigma=pm.HalfNormal("scale", 1), init_dist=first, shape=(300, 12)
    )
    pm.Normal("y", walk, pm.HalfNormal("noise", 1), observed=rng.normal(path, 0.5))


@_listed
def measurement_error() -> None:
    """A logistic regression on a covariate that is measured twice, with error."""
    rng = np.random.default_rng(0)
    truth = rng.normal(1, 1, 1500)
    x = pm.Normal("x", pm.Normal("mean", 0, 3), pm.HalfNormal("sd", 2), shape=1500)
    seen = rng.normal(truth[:, None], 0.8, (1500, 2))
    pm.Normal("seen", x[:, None], pm.HalfNormal("error", 2), observed=seen)
    logit = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x
    pm.Bernoulli("y", logit_p=logit, observed=rng.random(1500) < expit(1.5 * truth - 1))


def _mixture() -> tuple[np.ndarray, list[pt.TensorVariable]]:
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 2000, p=[0.3, 0.5, 0.2])
    y = rng.normal(np.array([-3, 0, 3.5])[kind], np.array([0.8, 1, 0.7])[kind])
    ordered = pm.distributions.transforms.ordered
    mean = pm.Normal("mean", 0, 5, shape=3, transform=ordered, initval=[-1, 0, 1])
    return y, [pm.Dirichlet("w", np.full(3, 2.0)), mean, pm.LogNormal("sd", 0, 0.5, shape=3)]


@_listed
def ordered_mixture() -> None:
    y, (w, mean, sd) = _mixture()
    kind = pm.Categorical("kind", w, shape=len(y))
    pm.Normal("y", mean[kind], sd[kind], observed=y)


def for_nuts(name: str) -> pm.Model:
    """NUTS needs the mixture's classes summed out."""
    if name != "ordered_mixture":
        return build(name)
    with pm.Model() as model:
        y, parts = _mixture()
        pm.NormalMixture("y", *parts, observed=y)
    return model
