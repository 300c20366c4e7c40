"""Logarithms that stay finite where their argument under- or overflows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax

from pm_vae._graph.walk import op_of, reapply, substitute

_LINKS = (ps.Exp, ps.Sigmoid, ps.Softplus, Softmax)
_REARRANGING = (DimShuffle, Reshape, SpecifyShape)


def _is_rearranged(x: Variable) -> bool:
    op = op_of(x)
    return isinstance(op, _REARRANGING) or (isinstance(op, ps.Cast) and "float" in x.dtype)


def _rearrange_like(x: Variable, inner: Variable) -> Variable:
    return reapply(x.owner, [inner, *x.owner.inputs[1:]])[0]


def _is_positive(x: Variable) -> bool:
    if isinstance(x, Constant):
        return bool(np.all(x.data > 0))
    if _is_rearranged(x):
        return _is_positive(x.owner.inputs[0])
    if isinstance(op_of(x), ps.Mul | ps.TrueDiv | ps.Reciprocal):
        return all(map(_is_positive, x.owner.inputs))
    return isinstance(op_of(x), _LINKS)


def logsumexp(x: Variable, axis: Any) -> Variable:
    """PyTensor's own is stable only after a rewrite."""
    peak = disconnected_grad(x).max(axis=axis, keepdims=True)
    peak = disconnected_grad(pt.switch(pt.isinf(peak), 0.0, peak))
    return pt.log(pt.exp(x - peak).sum(axis=axis)) + peak.squeeze(axis)


def _is_shifted(x: Variable) -> bool:
    """Whether `logsumexp` has taken the peak off x already."""
    return isinstance(op_of(x), ps.Sub) and isinstance(op_of(x.owner.inputs[1]), DisconnectedGrad)


def _is_one(x: Variable) -> bool:
    x = _original(x)
    return isinstance(x, Constant) and x.data.size == 1 and bool(x.data == 1)


def _log_of_sum(x: Variable) -> Variable | None:
    op, parts = op_of(x), x.owner.inputs
    if isinstance(op, ps.Sub):
        is_complement = _is_one(parts[0]) and isinstance(op_of(parts[1]), ps.Sigmoid)
        return -pt.softplus(parts[1].owner.inputs[0]) if is_complement else None
    if not all(isinstance(op_of(part), ps.Exp) or _is_one(part) for part in parts):
        return None
    logs = [pt.constant(0.0) if _is_one(part) else part.owner.inputs[0] for part in parts]
    if isinstance(op, Sum):
        axis = tuple(range(logs[0].ndim)) if op.axis is None else op.axis
        return None if _is_shifted(logs[0]) else logsumexp(logs[0], axis)
    return logsumexp(pt.stack(pt.broadcast_arrays(*logs)), 0)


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
    if isinstance(op, Sum | ps.Add | ps.Sub):
        return _log_of_sum(x)
    if isinstance(op, ps.Softplus):
        # Below -30 softplus equals exp to thirteen digits.
        tiny = inputs[0] < -30
        return pt.switch(tiny, inputs[0], pt.log(pt.switch(tiny, 1, x)))
    if _is_rearranged(x):
        inner = known_log(inputs[0])
        return None if inner is None else _rearrange_like(x, inner)
    if isinstance(op, ps.Mul | ps.TrueDiv | ps.Reciprocal):
        signs_known = sum(not _is_positive(factor) for factor in inputs) <= 1
        if signs_known and any(known_log(factor) is not None for factor in inputs):
            logs = [log(factor) for factor in inputs]
            if isinstance(op, ps.Mul):
                return pt.add(*logs)
            return logs[0] - logs[1] if isinstance(op, ps.TrueDiv) else -logs[0]
    return None


def log(x: Variable) -> Variable:
    known = known_log(x)
    return pt.log(x.astype("float64")) if known is None else known


def _original(x: Variable) -> Variable:
    while isinstance(op_of(x), DimShuffle):
        x = x.owner.inputs[0]
    return x


def _same(a: Variable, b: Variable) -> bool:
    a, b = _original(a), _original(b)
    return a is b or (isinstance(a, Constant) and a.equals(b))


def known_logit(p: Variable) -> Variable | None:
    """logit(p) where p is a sigmoid, or a / (b + a) as in the negative binomial."""
    op = op_of(p)
    if isinstance(op, ps.Sigmoid):
        return p.owner.inputs[0]
    if _is_rearranged(p):
        inner = known_logit(p.owner.inputs[0])
        return None if inner is None else _rearrange_like(p, inner)
    if isinstance(op, ps.TrueDiv):
        a, total = p.owner.inputs
        if isinstance(op_of(total), ps.Add) and len(total.owner.inputs) == 2:
            for b, other in (total.owner.inputs, total.owner.inputs[::-1]):
                if _same(a, other) and a.type.shape == other.type.shape:
                    return log(a) - log(b)
    return None


def stabilizing(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A builder for `substitute` that takes logarithms through link functions."""
    op = op_of(node.outputs[0])
    if isinstance(op, ps.Log) and (known := known_log(inputs[0])) is not None:
        return [known]
    if isinstance(op, ps.Log1p) and isinstance(op_of(inputs[0]), ps.Exp):
        return [pt.softplus(inputs[0].owner.inputs[0])]
    if isinstance(op, ps.Log1p) and isinstance(op_of(inputs[0]), ps.Neg):
        logit = known_logit(inputs[0].owner.inputs[0])
        if logit is not None:
            return [-pt.softplus(logit)]
    return reapply(node, inputs)


def stabilize(x: Variable) -> Variable:
    return substitute([x], {}, stabilizing)[0]
