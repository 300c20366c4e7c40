"""Rewritten logarithms and hand-written densities mean what the originals do."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pm_vae._graph import stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.densities import log_density

PLAIN = pytensor.compile.Mode("py", None)
UNARY = {
    "exp": pt.exp,
    "sigmoid": pt.sigmoid,
    "softplus": pt.softplus,
    "softmax": lambda x: pt.special.softmax(x, axis=0),
    "probit": pm.math.invprobit,
    "erf": lambda x: 0.5 + 0.5 * pt.erf(x),
    "cloglog": lambda x: 1 - pt.exp(-pt.exp(x)),
    "bessel": pt.i0,
    "gammainc": lambda x: pt.gammainc(2.0, pt.exp(x)),
    "betainc": lambda x: pt.betainc(2.0, 3.0, pt.sigmoid(x)),
    "complement": lambda x: 1 - x,
    "negative": lambda x: -2 * x,
    "reciprocal": pt.reciprocal,
    "square": lambda x: x**2,
    "transpose": lambda x: x.T,
    "reverse": lambda x: x[::-1],
    "shuffle": lambda x: x[np.array([2, 0, 0])],
    "pad": lambda x: pt.concatenate([pt.zeros_like(x[:1]), x[1:2], pt.ones_like(x[:1])]),
    "sum": lambda x: x.sum(axis=0) + 0 * x,
    "share of transposed": lambda x: x / (x + x.T),
    "share of crossed": lambda x: x[0][None] / (x[0][:, None] + x),
}
BINARY = {"add": pt.add, "sub": pt.sub, "mul": pt.mul, "div": pt.true_div}
BINARY["share"] = lambda a, b: a / (b + a)
EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "y"]) | st.tuples(st.sampled_from(["exp", "sigmoid"]), st.just("y")),
    lambda parts: (
        st.tuples(st.sampled_from(list(UNARY)), parts)
        | st.tuples(st.sampled_from(list(BINARY)), parts, parts)
    ),
    max_leaves=5,
)
X, Y = (pt.tensor(name=name, shape=(3, 3)) for name in "xy")


def graph(expression):
    if isinstance(expression, str):
        return {"x": X, "y": Y}[expression]
    return (UNARY | BINARY)[expression[0]](*map(graph, expression[1:]))


def points(seed):
    return dict(zip((X, Y), np.random.default_rng(seed).uniform(-1.5, 1.5, (2, 3, 3))))


@settings(max_examples=50)
@given(EXPRESSIONS, st.integers(0, 100))
@example(("share of transposed", ("exp", "x")), 0)
@example(("share of crossed", ("exp", "x")), 0)
@example(("share", ("negative", ("exp", "x")), ("negative", ("exp", "y"))), 0)
@example(("share", ("exp", "x"), ("negative", ("exp", "y"))), 0)
@example(("mul", ("mul", "x", ("exp", "x")), "y"), 0)
@example(("sub", ("pad", ("sigmoid", "x")), ("reverse", ("pad", ("sigmoid", "y")))), 0)
def test_rewrites_keep_the_value(expression, seed):
    p, values = graph(expression), points(seed)
    heads = pt.constant(np.random.default_rng(seed).integers(2, size=(3, 3)))
    plain, theirs = Interpreter(values)([p, pm.logp(pm.Bernoulli.dist(p), heads)])
    logs = [stable.stabilize(x) for x in (pt.log(p), pt.log1p(-p), pt.log(1 - p))]
    *found, bernoulli = Interpreter(values)([*logs, log_density(pm.Bernoulli.dist(p), heads)])
    # Elsewhere the original has lost its digits.
    sound = (np.abs(plain) > 1e-6) & (np.abs(1 - plain) > 1e-6) & (np.abs(plain) < 1e6)
    with np.errstate(all="ignore"):
        for result, expected in zip(found, np.log([plain, 1 - plain, 1 - plain])):
            np.testing.assert_allclose(result[sound], expected[sound], rtol=1e-5, atol=1e-5)
    valid = sound & (plain > 0) & (plain < 1)
    np.testing.assert_allclose(bernoulli[valid], theirs[valid], rtol=1e-5, atol=1e-5)


def simplex(x):
    return pt.special.softmax(x, axis=-1)


WHOLE, REAL = [-1, 0, 1, 2, 3, 4, 30], [-0.5, 0.0, 0.3, 0.7, 1.0, 1.5]
HANDWRITTEN = {
    "Normal": (lambda: pm.Normal.dist(X, pt.exp(Y)), REAL),
    "StudentT": (lambda: pm.StudentT.dist(pt.exp(4 * X), mu=X, sigma=pt.exp(Y)), REAL),
    "Bernoulli": (lambda: pm.Bernoulli.dist(logit_p=X), WHOLE),
    "Binomial": (lambda: pm.Binomial.dist([0, 3, 30], logit_p=X), WHOLE),
    "Categorical": (lambda: pm.Categorical.dist(logit_p=X), WHOLE),
    "Multinomial": (lambda: pm.Multinomial.dist([0, 3, 4], simplex(X)), [-1, 0, 1, 1, 2]),
    "Poisson": (lambda: pm.Poisson.dist(pt.exp(X) * np.array([0, 1, 9])), WHOLE),
    "NegativeBinomial": (lambda: pm.NegativeBinomial.dist(pt.exp(X), Y * Y), WHOLE),
    "Gamma": (lambda: pm.Gamma.dist(1 + pt.exp(X) * np.arange(3), pt.exp(Y)), REAL),
    "Beta": (lambda: pm.Beta.dist(*(1 + pt.exp(v) * np.arange(3) for v in (X, Y.T))), REAL),
    "Dirichlet": (lambda: pm.Dirichlet.dist(1 + pt.exp(X) * np.arange(3)), REAL),
}


@pytest.mark.parametrize("name", HANDWRITTEN)
@settings(max_examples=3)
@given(seed=st.integers(0, 100))
def test_handwritten_densities_inside_and_outside_their_support(name, seed):
    declare, candidates = HANDWRITTEN[name]
    rv, values = declare(), points(seed)
    value = rv.type()
    ours = log_density(rv, value)
    theirs = pytensor.function([X, Y, value], pm.logp(rv, value), PLAIN, on_unused_input="ignore")
    for y in np.random.default_rng(seed).choice(candidates, (20, *rv.type.shape)):
        with np.errstate(all="ignore"):
            expected = theirs(*values.values(), y)
        found = Interpreter({**values, value: y}).value(ours)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


FAR = np.array([-300.0, -45, -9, 0.5, 9, 45, 300])
LOG_2 = np.log(2)


def bernoulli(link, side):
    return lambda x: log_density(pm.Bernoulli.dist(link(x)), pt.constant(side))


def middle_class(family):
    return lambda x: log_density(family.dist(x, np.array([-1.0, 1.0])), pt.ones(7, "int64"))


def between(logcdf):
    return lambda x: (
        logcdf(1 - abs(x)) + np.log(-np.expm1(logcdf(-1 - abs(x)) - logcdf(1 - abs(x))))
    )


def censored(dist, upper):
    return lambda x: log_density(pm.Censored.dist(dist(x), None, upper), pt.full(7, upper))


TAILS = {
    "probit": (bernoulli(pm.math.invprobit, 1), special.log_ndtr),
    "probit failure": (bernoulli(pm.math.invprobit, 0), lambda x: special.log_ndtr(-x)),
    "probit by erf": (
        bernoulli(lambda x: (1 + pt.erf(x / np.sqrt(2))) / 2, 0),
        lambda x: special.log_ndtr(-x),
    ),
    "cloglog": (bernoulli(UNARY["cloglog"], 1), lambda x: np.log(-np.expm1(-np.exp(x)))),
    "cloglog failure": (bernoulli(UNARY["cloglog"], 0), lambda x: -np.exp(x)),
    "ordered logistic": (middle_class(pm.OrderedLogistic), between(special.log_expit)),
    "ordered probit": (middle_class(pm.OrderedProbit), between(special.log_ndtr)),
    "skew normal": (
        lambda x: log_density(pm.SkewNormal.dist(alpha=x), pt.ones(7)),
        lambda x: stats.skewnorm.logpdf(1, x),
    ),
    "von Mises": (
        lambda x: log_density(pm.VonMises.dist(0, x**2), pt.ones(7)),
        lambda x: stats.vonmises.logpdf(1, x**2),
    ),
    "censored Poisson": (
        censored(lambda x: pm.Poisson.dist(pt.exp(x / 20)), 9),
        lambda x: stats.poisson.logsf(8, np.exp(x / 20)),
    ),
    "censored gamma": (
        censored(lambda x: pm.Gamma.dist(pt.exp(x / 100), 1), 200.0),
        lambda x: stats.gamma.logsf(200, np.exp(x / 100)),
    ),
    "hurdle Poisson": (
        lambda x: log_density(pm.HurdlePoisson.dist(0.5, pt.exp(x / 3 - 99)), pt.ones(7)),
        lambda x: (r := x / 3 - 99) - np.exp(r) - np.log(-np.expm1(-np.exp(r))) - LOG_2,
    ),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails_beyond_those_of_pymc(name):
    (ours, exact), x = TAILS[name], pt.dvector(shape=(7,))
    density = ours(x)
    value, slope = Interpreter({x: FAR})([density, pytensor.grad(density.sum(), x)])
    np.testing.assert_allclose(value, exact(FAR), rtol=1e-6, atol=1e-6)
    expected = (exact(FAR + 1e-4) - exact(FAR - 1e-4)) / 2e-4
    np.testing.assert_allclose(slope, expected, rtol=1e-4, atol=1e-6)
