"""The values that a distribution can take."""

import math
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.transforms import _default_transform
from pymc.logprob import transforms
from pytensor.graph.basic import Constant, Variable

from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, op_of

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
            return f"{numbers} {'strictly ' * self.open}between {self.low:g} and {self.high:g}"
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
    transform = _default_transform(op, rv)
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
