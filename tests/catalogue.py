"""Every distribution that PyMC exports, with parameters and a value in its support."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

COV = np.array([[1.0, 0.3, 0.1], [0.3, 2.0, 0.2], [0.1, 0.2, 1.5]])
RING = 1 - np.eye(3, dtype=int)
VECTOR, SIMPLEX, SERIES = [0.3, -1.0, 0.7], [0.2, 0.5, 0.3], [0.3, -1.0, 0.7, 0.1]


class Entry(NamedTuple):
    """`parameters` takes a positive tensor: a scalar, or one number for each row."""

    parameters: object
    value: object


def unit(a):
    return a / (1 + a)


def column(a):
    return a[..., None]


def simplex(a):
    return pt.special.softmax(column(a) * [0.0, 1.0, -1.0], axis=-1)


def start():
    return pm.Normal.dist(0, 2)


def wide_start():
    return pm.MvNormal.dist(np.zeros(3), COV)


def laplace_logp(value, b):
    return -abs(value) / b - pt.log(2 * b)


def stretched(a, size):
    return pm.Laplace.dist(0, a, size=size) * 2


def correlation():
    """PyMC 5 and 6 disagree on how to hold it."""
    matrix = COV / np.sqrt(np.outer(np.diag(COV), np.diag(COV)))
    if pm.LKJCorr.dist(n=3, eta=2).ndim == 1:
        return matrix[np.triu_indices(3, 1)]
    return np.linalg.cholesky(matrix)


_ENTRIES = {
    "AR": (
        lambda a: {"rho": column(unit(a)), "sigma": a, "init_dist": start(), "ar_order": 1},
        SERIES,
    ),
    "AsymmetricLaplace": (lambda a: {"kappa": a, "mu": 0, "b": 1}, 0.4),
    "Bernoulli": (lambda a: {"p": unit(a)}, 1),
    "Beta": (lambda a: {"alpha": a, "beta": 2}, 0.4),
    "BetaBinomial": (lambda a: {"n": 9, "alpha": a, "beta": 2}, 3),
    "Binomial": (lambda a: {"n": 9, "p": unit(a)}, 3),
    "CAR": (lambda a: {"mu": column(a) * np.ones(3), "W": RING, "alpha": 0.5, "tau": 2.0}, VECTOR),
    "Categorical": (lambda a: {"p": simplex(a)}, 2),
    "Cauchy": (lambda a: {"alpha": 0, "beta": a}, 0.4),
    "Censored": (lambda a: {"dist": pm.Normal.dist(a), "lower": -1, "upper": 0.4}, 0.4),
    "ChiSquared": (lambda a: {"nu": a}, 0.4),
    "CustomDist": (lambda a: {"args": [a], "dist": stretched}, 0.4),
    "DensityDist": (lambda a: {"args": [a], "logp": laplace_logp}, 0.4),
    "DiracDelta": (lambda a: {"c": 2}, 2),
    "Dirichlet": (lambda a: {"a": column(a) * [1, 2, 3]}, SIMPLEX),
    "DirichletMultinomial": (lambda a: {"n": 6, "a": column(a) * [1, 2, 3]}, [1, 3, 2]),
    "DiscreteUniform": (lambda a: {"lower": 0, "upper": 5}, 3),
    "DiscreteWeibull": (lambda a: {"q": unit(a), "beta": 0.8}, 3),
    "EulerMaruyama": (
        lambda a: {
            "dt": 0.1,
            "sde_fn": lambda x, k: (-k * x, 2.0),
            "sde_pars": [a],
            "init_dist": start(),
        },
        SERIES,
    ),
    "ExGaussian": (lambda a: {"mu": a, "sigma": 1, "nu": 2}, 0.4),
    "Exponential": (lambda a: {"lam": a}, 0.4),
    "Flat": (lambda a: {}, 0.4),
    "GARCH11": (lambda a: {"omega": a, "alpha_1": 0.2, "beta_1": 0.3, "initial_vol": 1.0}, SERIES),
    "Gamma": (lambda a: {"alpha": a, "beta": 2}, 0.4),
    "GaussianRandomWalk": (lambda a: {"sigma": a, "init_dist": start()}, SERIES),
    "Geometric": (lambda a: {"p": unit(a)}, 3),
    "Gumbel": (lambda a: {"mu": 0, "beta": a}, 0.4),
    "HalfCauchy": (lambda a: {"beta": a}, 0.4),
    "HalfFlat": (lambda a: {}, 0.4),
    "HalfNormal": (lambda a: {"sigma": a}, 0.4),
    "HalfStudentT": (lambda a: {"nu": 4, "sigma": a}, 0.4),
    "HurdleGamma": (lambda a: {"psi": unit(a), "alpha": a, "beta": 2}, 0.4),
    "HurdleLogNormal": (lambda a: {"psi": unit(a), "mu": a, "sigma": 1}, 0.4),
    "HurdleNegativeBinomial": (lambda a: {"psi": unit(a), "mu": a, "alpha": 2}, 3),
    "HurdlePoisson": (lambda a: {"psi": unit(a), "mu": a}, 3),
    "HyperGeometric": (lambda a: {"N": 20, "k": 8, "n": 6}, 3),
    "ICAR": (lambda a: {"W": RING, "sigma": 2.0}, VECTOR),
    "Interpolated": (
        lambda a: {"x_points": np.arange(4.0), "pdf_points": np.array([1.0, 3, 2, 1])},
        0.4,
    ),
    "InverseGamma": (lambda a: {"alpha": 3, "beta": a}, 0.4),
    "KroneckerNormal": (
        lambda a: {"mu": column(a) * np.ones(4), "covs": [COV[:2, :2], COV[1:, 1:]]},
        SERIES,
    ),
    "Kumaraswamy": (lambda a: {"a": a, "b": 2}, 0.4),
    "LKJCholeskyCov": (
        lambda a: {"n": 2, "eta": 2, "sd_dist": pm.Exponential.dist(1), "compute_corr": False},
        [1.0, 0.3, 0.8],
    ),
    "LKJCorr": (lambda a: {"n": 3, "eta": 2}, correlation()),
    "Laplace": (lambda a: {"mu": 0, "b": a}, 0.4),
    "LogNormal": (lambda a: {"mu": 0, "sigma": a}, 0.4),
    "Logistic": (lambda a: {"mu": 0, "s": a}, 0.4),
    "LogitNormal": (lambda a: {"mu": 0, "sigma": a}, 0.4),
    "Lognormal": (lambda a: {"mu": a, "sigma": 1}, 0.4),
    "MatrixNormal": (
        lambda a: {"mu": np.ones((2, 3)), "rowcov": COV[:2, :2], "colcov": COV},
        [VECTOR, SIMPLEX],
    ),
    "Mixture": (
        lambda a: {"w": [0.3, 0.7], "comp_dists": [pm.Normal.dist(a), pm.Laplace.dist(0, a)]},
        0.4,
    ),
    "Moyal": (lambda a: {"mu": 0, "sigma": a}, 0.4),
    "Multinomial": (lambda a: {"n": 6, "p": simplex(a)}, [1, 3, 2]),
    "MvGaussianRandomWalk": (
        lambda a: {"mu": column(a) * np.ones(3), "cov": COV, "init_dist": wide_start()},
        [VECTOR, SIMPLEX, VECTOR, VECTOR],
    ),
    "MvNormal": (lambda a: {"mu": np.zeros(3), "cov": column(column(a)) * COV}, VECTOR),
    "MvStudentT": (lambda a: {"nu": 4, "mu": column(a) * np.ones(3), "scale": COV}, VECTOR),
    "MvStudentTRandomWalk": (
        lambda a: {"nu": 4, "mu": column(a) * np.ones(3), "scale": COV, "init_dist": wide_start()},
        [VECTOR, SIMPLEX, VECTOR, VECTOR],
    ),
    "NegativeBinomial": (lambda a: {"mu": a, "alpha": 2}, 3),
    "Normal": (lambda a: {"mu": 0, "sigma": a}, 0.4),
    "NormalMixture": (lambda a: {"w": simplex(a), "mu": VECTOR, "sigma": column(a)}, 0.4),
    "OrderedLogistic": (lambda a: {"eta": a, "cutpoints": np.array([0.0, 1.5])}, 1),
    "OrderedMultinomial": (
        lambda a: {"eta": a, "cutpoints": np.array([0.0, 1.5]), "n": 6},
        [1, 3, 2],
    ),
    "OrderedProbit": (lambda a: {"eta": a, "cutpoints": np.array([0.0, 1.5])}, 1),
    "Pareto": (lambda a: {"alpha": 2 + a, "m": 0.2}, 0.4),
    "Poisson": (lambda a: {"mu": a}, 3),
    "PolyaGamma": (lambda a: {"h": a, "z": 0.5}, 0.4),
    "RandomWalk": (
        lambda a: {"init_dist": start(), "innovation_dist": pm.Laplace.dist(0, a)},
        SERIES,
    ),
    "Rice": (lambda a: {"nu": a, "sigma": 1}, 0.4),
    "Simulator": (
        lambda a: {"fn": lambda rng, a, size: rng.normal(a, 1, size), "params": [a]},
        0.4,
    ),
    "SkewNormal": (lambda a: {"alpha": a, "mu": 0, "sigma": 1}, 0.4),
    "SkewStudentT": (lambda a: {"a": 1 + a, "b": 2, "mu": 0, "sigma": 1}, 0.4),
    "StickBreakingWeights": (lambda a: {"alpha": a, "K": 2}, SIMPLEX),
    "StudentT": (lambda a: {"nu": 2 + a, "mu": 0, "sigma": a}, 0.4),
    "Triangular": (lambda a: {"lower": -1, "c": unit(a), "upper": 2}, 0.4),
    "Truncated": (lambda a: {"dist": pm.Laplace.dist(0, a), "lower": -1, "upper": 2}, 0.4),
    "TruncatedNormal": (lambda a: {"mu": a, "sigma": 1, "lower": -1, "upper": 2}, 0.4),
    "Uniform": (lambda a: {"lower": -1, "upper": 2}, 0.4),
    "VonMises": (lambda a: {"mu": 0, "kappa": a}, 0.4),
    "Wald": (lambda a: {"mu": a, "lam": 2}, 0.4),
    "Weibull": (lambda a: {"alpha": 2, "beta": a}, 0.4),
    "Wishart": (lambda a: {"nu": 5, "V": column(column(a)) * COV}, COV),
    "ZeroInflatedBinomial": (lambda a: {"psi": unit(a), "n": 9, "p": unit(a)}, 0),
    "ZeroInflatedNegativeBinomial": (lambda a: {"psi": unit(a), "mu": a, "alpha": 2}, 0),
    "ZeroInflatedPoisson": (lambda a: {"psi": unit(a), "mu": a}, 3),
    "ZeroSumNormal": (lambda a: {"sigma": column(a)}, VECTOR),
}
CATALOGUE = {name: Entry(make, np.array(value)) for name, (make, value) in _ENTRIES.items()}


def exported():
    bases = {"Continuous", "Discrete", "Distribution"}
    return sorted(n for n in dir(pm) if hasattr(getattr(pm, n), "dist") and n not in bases)
