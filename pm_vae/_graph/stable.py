"""Logarithms that stay finite where their argument under- or overflows, or rounds to 1."""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax

from pm_vae._base import compat
from pm_vae._graph.guarded import INCOMPLETE, Guarded, tails
from pm_vae._graph.walk import op_of, postorder, reapply, substitute

_LINKS = (ps.Exp, ps.Sigmoid, ps.Softplus, ps.I0, Softmax)
_PRODUCTS = (ps.Mul, ps.TrueDiv, ps.Reciprocal)
_REARRANGING = (DimShuffle, Reshape, SpecifyShape, *compat.GET_ITEM)
_log = Guarded(ps.log)
# Below this argument, softplus(x) and 1 - exp(-exp(x)) equal exp(x) to thirteen digits.
_EXPONENTIAL_BELOW = -30


def is_rearranged(x: Variable) -> bool:
    op = op_of(x)
    return isinstance(op, _REARRANGING) or (isinstance(op, ps.Cast) and "float" in x.dtype)


def _rearrange_like(x: Variable, inner: Variable | None) -> Variable | None:
    return None if inner is None else reapply(x.owner, [inner, *x.owner.inputs[1:]])[0]


def _is_link(x: Variable) -> bool:
    if isinstance(op_of(x), ps.Sub) and equals(x.owner.inputs[0], 1):
        return isinstance(op_of(x.owner.inputs[1]), ps.Sigmoid)
    return isinstance(op_of(x), _LINKS) or _as_erfc(x) is not None or _as_half_erfc(x) is not None


def _is_positive(x: Variable) -> bool:
    def parts(x: Variable) -> Sequence[Variable]:
        """The parts of x that make it positive if they all are."""
        if is_rearranged(x) or isinstance(op_of(x), ps.Pow):
            return x.owner.inputs[:1]
        combines = isinstance(op_of(x), (*_PRODUCTS, ps.Add, Sum)) and not _is_link(x)
        return x.owner.inputs if combines else ()

    ends = (part for part in postorder([x], parts) if not parts(part))
    return all(np.all(end.data > 0) if isinstance(end, Constant) else _is_link(end) for end in ends)


def equals(x: Variable, number: float) -> bool:
    while isinstance(op_of(x), DimShuffle):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and x.data.size == 1 and bool(x.data == number)


def _other(x: Variable, op: type, number: float) -> Variable | None:
    """y, where x is the sum or the product of y and a number."""
    if isinstance(op_of(x), op) and len(x.owner.inputs) == 2:
        for constant, other in (x.owner.inputs, x.owner.inputs[::-1]):
            if equals(constant, number):
                return other
    return None


def _same(a: Variable, b: Variable) -> bool:
    if isinstance(op_of(a), DimShuffle) and op_of(a) == op_of(b):
        return _same(a.owner.inputs[0], b.owner.inputs[0])
    return a is b or (isinstance(a, Constant) and a.equals(b))


def logsumexp(x: Variable, axis: int | tuple[int, ...]) -> Variable:
    """log(sum(exp(x))) without overflow. PyTensor's own is stable only after a rewrite."""
    peak = disconnected_grad(x).max(axis=axis, keepdims=True)
    peak = disconnected_grad(pt.switch(pt.isinf(peak), 0.0, peak))
    return pt.log(pt.exp(x - peak).sum(axis=axis)) + peak.squeeze(axis)


def _is_shifted(x: Variable) -> bool:
    """Whether `logsumexp` has taken the peak off x already."""
    return isinstance(op_of(x), ps.Sub) and isinstance(op_of(x.owner.inputs[1]), DisconnectedGrad)


def _log_of_sum(x: Variable) -> Variable | None:
    op = op_of(x)
    parts = x.owner.inputs
    powers = [part.owner.inputs[0] for part in parts if isinstance(op_of(part), ps.Exp)]
    ones = [pt.constant(0.0) for part in parts if equals(part, 1)]
    if not powers or len(powers) + len(ones) < len(parts):
        return None
    if isinstance(op, Sum):
        axis = tuple(range(powers[0].ndim)) if op.axis is None else op.axis
        return None if _is_shifted(powers[0]) or not axis else logsumexp(powers[0], axis)
    return logsumexp(pt.stack(pt.broadcast_arrays(*powers, *ones)), 0)


def _log_erfc(x: Variable) -> Variable:
    is_far = x > 1
    far, near = pt.switch(is_far, x, 1), pt.switch(is_far, 1, x)
    tail = _log(Guarded(ps.erfcx)(far)) - Guarded(ps.sqr)(far)
    return pt.switch(is_far, tail, _log(pt.switch(is_far, 1, Guarded(ps.erfc)(near))))


def _log_half_erfc(x: Variable) -> Variable:
    """The log of a normal distribution function, with the digits of its complement."""
    near_one = pt.log1p(pt.switch(x < 0, -0.5 * Guarded(ps.erfc)(-x), 0))
    return pt.switch(x < 0, near_one, _log_erfc(x) - np.log(2))


def _as_half_erfc(x: Variable) -> Variable | None:
    """u, where x is erfc(u) / 2, as in the probit link."""
    double = _other(x, ps.Mul, 0.5)
    if isinstance(op_of(x), ps.TrueDiv) and equals(x.owner.inputs[1], 2):
        double = x.owner.inputs[0]
    half = _other(x, ps.Add, 0.5)
    if half is not None:
        erf = _other(half, ps.Mul, 0.5)
        return -erf.owner.inputs[0] if erf is not None and isinstance(op_of(erf), ps.Erf) else None
    return None if double is None else _as_erfc(double)


def _as_erfc(x: Variable) -> Variable | None:
    """u, where x is erfc(u) or 1 + erf(-u)."""
    if isinstance(op_of(x), ps.Erfc):
        return x.owner.inputs[0]
    erf = _other(x, ps.Add, 1)
    return -erf.owner.inputs[0] if erf is not None and isinstance(op_of(erf), ps.Erf) else None


def _log_one_minus_exp(x: Variable) -> Variable:
    log_rate = known_log(x.owner.inputs[0]) if isinstance(op_of(x), ps.Neg) else None
    if log_rate is None:
        return Guarded(ps.log1mexp)(x)
    # The complementary log-log link, where the rate may underflow.
    tiny = log_rate < _EXPONENTIAL_BELOW
    return pt.switch(tiny, log_rate, Guarded(ps.log1mexp)(pt.switch(tiny, -1, x)))


def _log_complement(p: Variable) -> Variable | None:
    """log(1 - p), if p comes from a link function."""
    op = op_of(p)
    inputs = p.owner.inputs if p.owner else []
    if isinstance(op, ps.Sigmoid):
        return -pt.softplus(inputs[0])
    if isinstance(op, ps.Exp):
        return _log_one_minus_exp(inputs[0])
    if isinstance(op, ps.Sub) and equals(inputs[0], 1):
        return known_log(inputs[1])
    if isinstance(op, INCOMPLETE):
        return _log_tail(*tails(op, inputs)[::-1])
    if is_rearranged(p):
        return _rearrange_like(p, _log_complement(inputs[0]))
    u = _as_half_erfc(p)
    if u is not None:
        return _log_half_erfc(-u)
    parts = _odds(p)
    if parts and all(map(_is_positive, parts)):
        return -pt.softplus(log(parts[0]) - log(parts[1]))
    return None


def _log_tail(p: Variable, rest: Variable) -> Variable:
    """log(p), with the digits of 1 - p too: censoring and truncation take the complement."""
    is_small = p < 0.5
    small, large = _log(pt.switch(is_small, p, 1)), pt.log1p(pt.switch(is_small, 0, -rest))
    return pt.switch(is_small, small, large)


def _filling(x: Variable) -> Variable:
    op = op_of(x)
    if isinstance(op, ps.Second):
        return _filling(x.owner.inputs[1])
    if isinstance(op, Alloc):
        return _filling(x.owner.inputs[0])
    return x


def _log_of_part(x: Variable) -> Variable | None:
    """log(x) for a link's result, or for pieces of one between zeros and ones."""
    if is_rearranged(x):
        return _rearrange_like(x, _log_of_part(x.owner.inputs[0]))
    if not isinstance(op_of(x), Join):
        return known_log(x) if _is_positive(x) else None
    axis, pieces = compat.axis_and_operands(x.owner)
    logs = [_log_of_part(piece) for piece in pieces]
    if all(found is None for found in logs):
        return None
    for i, piece in enumerate(pieces):
        if equals(_filling(piece), 0) or equals(_filling(piece), 1):
            logs[i] = pt.log(disconnected_grad(piece).astype("float64"))
    return None if any(found is None for found in logs) else pt.concatenate(logs, axis)


def _log_of_difference(a: Variable, b: Variable) -> Variable | None:
    """log(a - b). Ordinal likelihoods subtract two probabilities, which may both be near 1."""
    if equals(a, 1):
        return _log_complement(b)
    log_a = _log_of_part(a)
    if log_a is None:
        return None
    log_b = _log_of_part(b)
    if log_b is None:
        return None
    return log_a + Guarded(ps.log1mexp)(pt.switch(pt.eq(log_a, log_b), 0, log_b - log_a))


def _factors(x: Variable, power: int = 1) -> Iterator[tuple[Variable, int]]:
    op = op_of(x)
    if not isinstance(op, _PRODUCTS) or _as_half_erfc(x) is not None:
        yield x, power
        return
    for i, factor in enumerate(x.owner.inputs):
        divides = isinstance(op, ps.Reciprocal) or (isinstance(op, ps.TrueDiv) and i == 1)
        yield from _factors(factor, -power if divides else power)


def _log_of_product(x: Variable) -> Variable | None:
    factors = list(_factors(x))
    unsigned = [factor for factor in factors if not _is_positive(factor[0])]
    # Two of these may be negative, so they stay together.
    together = unsigned if len(unsigned) > 1 else []
    apart = [factor for factor in factors if factor not in together]
    if all(known_log(factor) is None for factor, _ in apart):
        return None
    logs = [log(factor) if power > 0 else -log(factor) for factor, power in apart]
    if together:
        rest = pt.constant(1.0, dtype="float64")
        for factor, power in together:
            rest = Guarded(ps.mul if power > 0 else ps.true_div)(rest, factor)
        logs.append(_log(rest))
    return logs[0] if len(logs) == 1 else pt.add(*logs)


def known_log(x: Variable) -> Variable | None:
    """log(x) from the argument of the link function that makes x, if one does."""
    op = op_of(x)
    inputs = x.owner.inputs if x.owner else []
    if isinstance(op, ps.Exp):
        return inputs[0]
    if isinstance(op, ps.Sigmoid):
        return -pt.softplus(-inputs[0])
    if isinstance(op, Softmax):
        return pt.special.log_softmax(inputs[0], axis=op.axis)
    u = _as_erfc(x)
    if u is not None:
        return _log_erfc(u)
    u = _as_half_erfc(x)
    if u is not None:
        return _log_half_erfc(u)
    if isinstance(op, ps.Pow) and _is_positive(x):
        log_base = known_log(inputs[0])
        return None if log_base is None else inputs[1] * log_base
    if isinstance(op, ps.I0):
        return pt.log(pt.ive(0, inputs[0])) + pt.abs(inputs[0])
    if isinstance(op, INCOMPLETE):
        return _log_tail(*tails(op, inputs))
    if isinstance(op, ps.Sub):
        return _log_of_difference(*inputs)
    if isinstance(op, Sum | ps.Add):
        return _log_of_sum(x)
    if isinstance(op, ps.Softplus):
        tiny = inputs[0] < _EXPONENTIAL_BELOW
        return pt.switch(tiny, inputs[0], pt.log(pt.switch(tiny, 1, x)))
    if is_rearranged(x):
        return _rearrange_like(x, known_log(inputs[0]))
    return _log_of_product(x) if isinstance(op, _PRODUCTS) else None


def log(x: Variable) -> Variable:
    known = known_log(x)
    return _log(x.astype("float64")) if known is None else known


def _odds(p: Variable) -> tuple[Variable, Variable] | None:
    """a and b, where p is a / (a + b), as in the negative binomial."""
    if isinstance(op_of(p), ps.TrueDiv):
        a, total = p.owner.inputs
        if isinstance(op_of(total), ps.Add) and len(total.owner.inputs) == 2:
            for b, other in (total.owner.inputs, total.owner.inputs[::-1]):
                if _same(a, other):
                    return a, b
    return None


def known_logit(p: Variable, positive: bool = False) -> Variable | None:
    """The logit of a probability that is a sigmoid, or a / (a + b) where a is `positive`."""
    if isinstance(op_of(p), ps.Sigmoid):
        return p.owner.inputs[0]
    if is_rearranged(p):
        return _rearrange_like(p, known_logit(p.owner.inputs[0], positive))
    # Both parts of a probability have the same sign.
    parts = _odds(p)
    if parts and (positive or any(map(_is_positive, parts))):
        return log(parts[0]) - log(parts[1])
    return None


def stabilizing(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A builder for `substitute` that takes logarithms through link functions."""
    op = op_of(node.outputs[0])
    known = None
    if isinstance(op, ps.Log):
        known = known_log(inputs[0])
    elif isinstance(op, ps.Log1p) and isinstance(op_of(inputs[0]), ps.Exp):
        known = pt.softplus(inputs[0].owner.inputs[0])
    elif isinstance(op, ps.Log1p) and isinstance(op_of(inputs[0]), ps.Neg):
        known = _log_complement(inputs[0].owner.inputs[0])
    return reapply(node, inputs) if known is None else [known]


def stabilize(x: Variable) -> Variable:
    return substitute([x], {}, stabilizing)[0]
