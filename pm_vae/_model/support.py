"""The values that a distribution can take."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob import transforms
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Constant, Variable
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.special import Softmax

from pm_vae._base import private
from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of, remake

_COUNTS = (
    pm.Poisson,
    pm.NegativeBinomial,
    pm.Binomial,
    pm.BetaBinomial,
    pm.Multinomial,
    pm.DirichletMultinomial,
    pm.HyperGeometric,
    pm.DiscreteWeibull,
)
_NEVER_ZERO = (pm.Gamma, pm.InverseGamma, pm.LogNormal, pm.Wald, pm.Weibull)

# The probability of an outcome that the prior rules out. It keeps the KL finite, in float32 too.
_FLOOR = 1e-30


@dataclass(frozen=True)
class Support:
    """An interval, with a `kind` for those that have a name."""

    kind: str
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    open: bool = False

    def __str__(self) -> str:
        if self.kind == "binary":
            return "0 or 1"
        if self.kind == "simplex":
            return "positive numbers that sum to 1"
        numbers = "whole numbers" if self.whole else "numbers"
        if math.isfinite(self.high):
            between = "strictly between" if self.open else "between"
            return f"{numbers} {between} {self.low:g} and {self.high:g}"
        if math.isfinite(self.low):
            return f"{numbers} {'above' if self.open else 'of at least'} {self.low:g}"
        return numbers if self.whole else f"{self.kind} numbers"

    def excludes(self, values: np.ndarray) -> np.ndarray:
        """Which of `values` lie outside. NaN, a missing value, does not."""
        if self.open:
            return (values <= self.low) | (values >= self.high)
        outside = (values < self.low) | (values > self.high)
        if self.whole and values.dtype.kind == "f":
            outside |= np.floor(values) < values
        return outside


def _bound(bound: object, default: float) -> float | None:
    """A bound as one number, or None where it varies."""
    if not isinstance(bound, Variable):
        return default if bound is None else float(np.asarray(bound))
    if not all(isinstance(leaf, Constant) for leaf in leaves([bound])):
        return None
    values = np.unique(Interpreter({}).value(bound))
    return float(values[0]) if values.size == 1 else None


def _discrete_support(rv: Variable) -> Support:
    op = op_of(rv)
    if isinstance(op, pm.Bernoulli):
        return Support("binary", 0, 1, whole=True)
    if isinstance(op, pm.Categorical):
        return Support("categories", 0, (random.params(rv)[0].type.shape[-1] or math.inf) - 1, True)
    if isinstance(op, pm.Geometric):
        return Support("counts", 1, whole=True)
    parts = [support_of(var) for var in rv.owner.inputs if random.is_random(op_of(var))]
    if isinstance(op, _COUNTS) or any(part.kind == "counts" for part in parts):
        return Support("counts", 0, whole=True)
    return parts[0] if len(set(parts)) == 1 else Support("integer", whole=True)


def support_of(rv: Variable) -> Support:
    op = rv.owner.op
    if "float" not in rv.dtype:
        return _discrete_support(rv)
    if hasattr(op, "support"):
        return op.support
    if any(random.is_random(op_of(var)) for var in rv.owner.inputs):
        # Mixtures, censoring and hurdles may add points that their parts lack.
        parts = {support_of(var) for var in rv.owner.inputs if random.is_random(op_of(var))}
        return parts.pop() if len(parts) == 1 and "Mixture" in str(op.name) else Support("real")
    transform = private.default_transform(rv)
    if isinstance(transform, transforms.LogTransform):
        return Support("positive", 0, open=isinstance(op, _NEVER_ZERO))
    if isinstance(transform, transforms.LogOddsTransform):
        return Support("unit", 0, 1, open=True)
    if isinstance(transform, transforms.SimplexTransform):
        return Support("simplex", 0, 1, open=True)
    if isinstance(transform, transforms.IntervalTransform):
        lower, upper = transform.args_fn(*rv.owner.inputs)
        low, high = _bound(lower, -math.inf), _bound(upper, math.inf)
        if low is not None and high is not None:
            kind = {(0.0, 1.0): "unit", (0.0, math.inf): "positive"}.get((low, high), "bounded")
            return Support(kind, low, high)
    return Support("real" if transform is None else "bounded")


def measure_of(rv: Variable) -> str:
    """Whether a distribution has probabilities, a density, or a density beside some points."""
    if "float" not in rv.dtype:
        return "discrete"
    return "mixed" if isinstance(op_of(rv), pm.Censored | private.HurdleRV) else "continuous"


def _is_open(p: Variable, latent: Collection[Variable]) -> bool:
    """Whether a probability is never exactly 0 or 1, unless by rounding."""
    op = op_of(p)
    if isinstance(op, DimShuffle):
        return _is_open(p.owner.inputs[0], latent)
    constants = [leaf for leaf in leaves([p]) if isinstance(leaf, Constant)]
    if len(constants) == len(leaves([p])):
        return not np.isin(Interpreter({}).value(p), (0, 1)).any()
    if isinstance(op, Softmax | Sigmoid):
        return not any(np.isinf(x.data).any() for x in constants if hasattr(x, "ndim"))
    # Otherwise only data, or an array with zeros, can serve as a mask.
    has_zeros = any(
        "float" in getattr(x, "dtype", "") and x.ndim and not x.data.all() for x in constants
    )
    return not has_zeros and all(leaf in latent or leaf in constants for leaf in leaves([p]))


def with_floor(rv: Variable, inputs: Collection[Variable]) -> tuple[Variable, Variable | None]:
    """A discrete prior in which no outcome has a log-density of -inf, and logits for its q.

    Added to the encoder's own, those keep q off the outcomes that the prior rules out.
    """
    if not isinstance(op_of(rv), pm.Bernoulli | pm.Categorical):
        return rv, None
    (p,) = random.params(rv)
    if _is_open(p, [leaf for leaf in leaves([p]) if leaf not in inputs]):
        return rv, None
    if isinstance(op_of(rv), pm.Categorical):
        logits = pt.switch(pt.eq(p, 0), math.log(_FLOOR), 0.0)
        p = pt.switch(pt.eq(p, 0), _FLOOR, p)
    else:
        is_sure = pt.eq(p, 0) | pt.eq(p, 1)
        logits = pt.switch(is_sure, (1 - 2 * p) * math.log(_FLOOR), 0.0)
        p = pt.sigmoid(logits + pm.math.logit(pt.switch(is_sure, 0.5, p)))
    return remake(rv.owner, [*rv.owner.inputs[:-1], p])[rv.index], disconnected_grad(logits)
