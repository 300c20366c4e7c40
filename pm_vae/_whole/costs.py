"""What the sparse rung's steps cost, told from counts so that a seed always takes one path."""

from typing import NamedTuple

import numpy as np

from pm_vae._graph.linear import descendants
from pm_vae._model.refusals import Refusal
from pm_vae._whole.cholesky import Cholesky
from pm_vae._whole.joint import Joint
from pm_vae._whole.pattern import HessianPattern

# Seconds on a processor of 2025: for a call from Python, for a number of the graph with its
# gradient, for an entry that is added to the Hessian, and for an operation of QDLDL.
_CALL = 9e-5
_NUMBER = 4e-10
_ENTRY = 3e-9
_OPERATION = 3.5e-10
# About the gradients that NUTS takes on a model with effects, and the seconds that are always
# granted, since it would also have to compile.
_GRADIENTS_OF_NUTS = 300_000
_ALWAYS_GRANTED = 10.0


class Overrun(Refusal):
    """The rung would take longer than its budget."""


class Costs(NamedTuple):
    """Rough seconds."""

    # A gradient with both products of a root, and a Hessian with its factorization.
    kick: float
    factorization: float
    # What the rung may spend on two chains of a thousand draws.
    budget: float

    @classmethod
    def of(
        cls, joint: Joint, pattern: HessianPattern, cholesky: Cholesky, patience: float
    ) -> "Costs":
        varying = descendants([joint.log_density], joint.start)
        gradient = _NUMBER * sum(np.size(joint.at_start.values.get(x, 0)) for x in varying)
        products = 2 * _OPERATION * cholesky.operations_of_product
        hessian = gradient * (len(pattern.pairs) + len(pattern.dense)) / 2
        hessian += _ENTRY * len(pattern.sources)
        factorization = 4 * _CALL + hessian + _OPERATION * cholesky.operations + 8 * products
        budget = patience * (_ALWAYS_GRANTED + _GRADIENTS_OF_NUTS * gradient)
        return cls(2 * _CALL + gradient + products, factorization, budget)
