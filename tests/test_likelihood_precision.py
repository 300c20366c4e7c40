"""A training step's value and gradient under each of PyMC's likelihoods, against PyMC in float64.

Each likelihood is a function of a positive `s`, which the step differentiates, and of a size `m`.
Observations are drawn at s = 1. They are scored there, and at other s, which puts them in a tail.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pm_vae as pv
from tests.truth import fit

SHARES = np.array([0.2, 0.3, 0.5])
CUTS = np.array([-1.0, 0.5])
STABLE = pytensor.compile.Mode("py", "stabilize")


def unit(s):
    return pt.sigmoid(pt.log(s) - 1)


def tilted(s):
    return SHARES * s[:, None] ** np.arange(3)


def simplex(s):
    return tilted(s) / tilted(s).sum(axis=1, keepdims=True)


def wrapped(wrapper, inner, lower, upper):
    """Bounds are given in standard deviations of a Poisson count about m."""

    def params(s, m):
        family, given = (COUNTS | REALS)[inner]
        low, high = (None if k is None else round(m + k * m**0.5) for k in (lower, upper))
        return {"dist": family.dist(**given(s, m)), "lower": low, "upper": high}

    return wrapper, params


def named(**params):
    return {name: (getattr(pm, name), given) for name, given in params.items()}


COUNTS = named(
    Poisson=lambda s, m: {"mu": m * s},
    Binomial=lambda s, m: {"n": 4 * m, "p": s / (s + 3)},
    NegativeBinomial=lambda s, m: {"mu": m * s, "alpha": 10 * m * s},
    BetaBinomial=lambda s, m: {"n": m, "alpha": 300 * s, "beta": 700},
    Geometric=lambda s, m: {"p": unit(s) / m},
    DiscreteWeibull=lambda s, m: {"q": pt.exp(-s / m), "beta": 0.9},
    Multinomial=lambda s, m: {"n": m, "p": simplex(s)},
    DirichletMultinomial=lambda s, m: {"n": m, "a": 1000 * tilted(s)},
    OrderedMultinomial=lambda s, m: {"n": m, "eta": pt.log(s), "cutpoints": CUTS},
    ZeroInflatedPoisson=lambda s, m: {"psi": unit(9 * s), "mu": m * s},
    ZeroInflatedBinomial=lambda s, m: {"psi": unit(9 * s), "n": m, "p": unit(s)},
    ZeroInflatedNegativeBinomial=lambda s, m: {"psi": 0.7, "mu": m * s, "alpha": 3e4 * s},
    HurdlePoisson=lambda s, m: {"psi": unit(9 * s), "mu": m * s},
    HurdleNegativeBinomial=lambda s, m: {"psi": 0.7, "mu": m * s, "alpha": 30 * s},
    Mixture=lambda s, m: {
        "w": [0.3, 0.7],
        "comp_dists": [pm.Poisson.dist(m * s), pm.Poisson.dist(2 * m * s)],
    },
)
REALS = named(
    Normal=lambda s, m: {"mu": m * s, "sigma": m**0.5 * s},
    Gamma=lambda s, m: {"alpha": m * s, "beta": s**0.5},
    StudentT=lambda s, m: {"nu": m * s, "mu": m * s, "sigma": m**0.5},
    Beta=lambda s, m: {"alpha": m * s, "beta": m},
    InverseGamma=lambda s, m: {"alpha": m * s, "beta": m * m},
    Dirichlet=lambda s, m: {"a": m * tilted(s)},
    Rice=lambda s, m: {"nu": m**0.5 * s**0.5, "sigma": s**0.2},
    VonMises=lambda s, m: {"mu": pt.log(s) / 9, "kappa": m * s},
)
OTHERS = named(
    Bernoulli=lambda s, m: {"p": pm.math.invprobit(2 * pt.log(s))},
    Categorical=lambda s, m: {"p": simplex(s)},
    OrderedLogistic=lambda s, m: {"eta": 5 * pt.log(s), "cutpoints": CUTS},
    OrderedProbit=lambda s, m: {"eta": 3 * pt.log(s), "cutpoints": CUTS},
    AsymmetricLaplace=lambda s, m: {"mu": s, "b": m * s, "kappa": s},
    Cauchy=lambda s, m: {"alpha": m * s, "beta": s},
    ChiSquared=lambda s, m: {"nu": m * s},
    ExGaussian=lambda s, m: {"mu": m * s, "sigma": s, "nu": 2 * s},
    Exponential=lambda s, m: {"lam": m * s},
    Gumbel=lambda s, m: {"mu": pt.log(s), "beta": s**0.2},
    HalfCauchy=lambda s, m: {"beta": m * s},
    HalfNormal=lambda s, m: {"sigma": m * s},
    HalfStudentT=lambda s, m: {"nu": 1000 * m * s, "sigma": s},
    HurdleGamma=lambda s, m: {"psi": unit(9 * s), "alpha": m * s, "beta": s**0.5},
    HurdleLogNormal=lambda s, m: {"psi": unit(9 * s), "mu": pt.log(s), "sigma": s / m},
    Kumaraswamy=lambda s, m: {"a": m * s, "b": s / 2},
    Laplace=lambda s, m: {"mu": m * s, "b": s},
    Logistic=lambda s, m: {"mu": m * s, "s": s},
    LogitNormal=lambda s, m: {"mu": 19 + pt.log(s), "sigma": s},
    LogNormal=lambda s, m: {"mu": pt.log(s), "sigma": s / m},
    Moyal=lambda s, m: {"mu": pt.log(s), "sigma": s**0.2},
    MvNormal=lambda s, m: {"mu": tilted(s**0.1), "cov": (np.eye(3) / 1e4 + 1) * s[:, None, None]},
    MvStudentT=lambda s, m: {"nu": 1000 * m, "mu": tilted(s**0.5), "scale": np.eye(3) + 1},
    NormalMixture=lambda s, m: {"w": simplex(s), "mu": m * tilted(s**0.2), "sigma": 0.1},
    Pareto=lambda s, m: {"alpha": m * s, "m": 0.3},
    SkewNormal=lambda s, m: {"mu": pt.log(s), "sigma": s**0.2, "alpha": 1.5},
    SkewStudentT=lambda s, m: {"a": m * s, "b": m, "mu": s, "sigma": 1},
    Triangular=lambda s, m: {"lower": 0, "c": unit(s), "upper": 1},
    TruncatedNormal=lambda s, m: {"mu": -m * s / 4, "sigma": s**0.2, "lower": 0.3, "upper": 9},
    Uniform=lambda s, m: {"lower": -s - 1 / s, "upper": m},
    Wald=lambda s, m: {"mu": s, "lam": m * s},
    Weibull=lambda s, m: {"alpha": 2 * s**0.2, "beta": s},
)
WRAPPED = {
    f"{wrapper.__name__} {inner}": wrapped(wrapper, inner, -1, upper)
    for wrapper, upper, inners in (
        (pm.Censored, 0.5, ("Poisson", "Binomial", "Normal")),
        (pm.Truncated, None, ("Gamma",)),
    )
    for inner in inners
}
LIKELIHOODS = COUNTS | REALS | OTHERS | WRAPPED
# float32 holds whole numbers up to 2**24.
LARGE = (
    *("Poisson", "Binomial", "NegativeBinomial", "BetaBinomial", "Multinomial", "Gamma"),
    *("ZeroInflatedNegativeBinomial", "Censored Poisson"),
)
QUICK = ("BetaBinomial",)
CASES = [
    pytest.param(name, m, marks=[] if name in QUICK else pytest.mark.slow)
    for m, names in ((20, LIKELIHOODS), (30_000_001, LARGE))
    for name in names
]


def one_step(**options):
    """A fit whose weights have moved by the gradient of its rows' summed log-density."""
    return fit(1, obj_optimizer=pm.sgd(learning_rate=1.0), **options)


@pytest.mark.parametrize(("name", "m"), CASES)
def test_value_and_gradient(name, m):
    family, params = LIKELIHOODS[name]
    # A spread that moves the mean by a few standard deviations, or where m is small by dozens.
    spread = 2.0 if m < 100 else 5 / m**0.5
    spread /= 4 if name in WRAPPED else 1
    log_s = spread * np.repeat([-1.0, 0, 1], 4)
    rv = family.dist(**params(pt.ones(12), m))
    y = pm.draw(rv, random_seed=0, mode="FAST_COMPILE")
    moved = pt.dvector(shape=(12,))
    logp = pm.logp(family.dist(**params(pt.exp(moved), m)), y)
    exact = pytensor.function([moved], logp, mode=STABLE)
    step = 1e-4 * spread * (1 if m < 100 else 100)
    slopes = (exact(log_s + step) - exact(log_s - step)) / (2 * step)
    assert np.isfinite(slopes).all()

    with pm.Model():
        shifts = pv.param("shifts", np.zeros(12))[pm.Data("row", np.arange(12))]
        s = pt.exp(pm.Data("log_s", log_s) + shifts)
        family("obs", **params(s, m), observed=pm.Data("y", y))
        approx = one_step()
    assert -approx.hist[0] / 12 == pytest.approx(exact(log_s).mean(), abs=0.002)
    found = approx.point_estimates["shifts"]
    np.testing.assert_allclose(found, slopes, rtol=1e-3, atol=1e-4 / spread)
