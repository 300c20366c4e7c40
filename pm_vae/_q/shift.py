"""Moving the parameters of each row's q by free offsets, without leaving their constraints."""

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._q.families import Family, Params

_TINY = 1e-12


def _floored(constraint: str, param: Variable) -> Variable:
    """Far from its training rows an encoder's scale may round to 0, which no factor can mend."""
    if constraint == "cholesky":
        return param + _TINY * pt.eye(param.type.shape[-1])
    return pt.maximum(param, _TINY) if constraint == "positive" else param


def shifted(family: Family, params: Params, offsets: Params) -> list[Variable]:
    """Offsets of zero change nothing, and offsets of order 1 are a large change."""
    params = list(map(_floored, family.constraints, params))
    result = []
    for i, (constraint, param, offset) in enumerate(zip(family.constraints, params, offsets)):
        if constraint == "location":
            scale = params[i + 1]
            if family.constraints[i + 1] == "cholesky":
                scale = pt.sqrt(pt.sqr(scale).sum(axis=-1))
            param = param + scale * offset
        elif constraint == "positive":
            param = param * pt.exp(offset)
        elif constraint == "cholesky":
            size = param.type.shape[-1]
            param = param @ (pt.exp(offset) * pt.eye(size) + offset * pt.tri(size, k=-1))
        else:
            param = param + offset
        result.append(param)
    return result
