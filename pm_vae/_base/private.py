"""Every private name of another library that this package relies on, under a plain name.

Any release may change these. `tests/test_private_names.py` states what each must do.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from pymc import Model
from pymc.distributions.distribution import _support_point
from pymc.distributions.mixture import _BaseMixtureRV, _HurdleRV
from pymc.distributions.moments.means import _mean
from pymc.distributions.transforms import Transform, _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import Elemwise
from scipy.interpolate import UnivariateSpline

T = TypeVar("T")
OpClass = TypeVar("OpClass", bound=type[Op])

# The Op of PyMC's continuous hurdle distributions, and the base that it shares with mixtures.
HurdleRV = _HurdleRV
BaseMixtureRV = _BaseMixtureRV

# Each takes the class of an Op, and decorates the function that PyMC is to call for it.
register_logp = _logprob.register
register_support_point = _support_point.register
register_mean = _mean.register


def default_transform(rv: Variable) -> Transform | None:
    """The transform that PyMC would give a free variable of this distribution."""
    return _default_transform(rv.owner.op, rv)


def print_name(op: object, default: str) -> str:
    """The name under which PyMC prints a distribution's Op."""
    return str(getattr(op, "_print_name", [default])[0])


def printed_as(name: str) -> Callable[[OpClass], OpClass]:
    """A decorator that tells PyMC how to print a class of Ops, as text and in LaTeX."""

    def decorate(op_class: OpClass) -> OpClass:
        op_class._print_name = (name, f"\\operatorname{{{name}}}")
        return op_class

    return decorate


def core_node(node: Apply) -> Apply:
    """The node that a `Blockwise` node applies to each entry of its batch."""
    return node.op._create_dummy_core_node(node.inputs)


class ElemwiseWithGradients(Elemwise):
    """An elementwise Op whose subclasses may override `elementwise_gradients`."""

    def elementwise_gradients(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """The gradient for each input, before the sums that undo broadcasting."""
        return super()._bgrad(inputs, outputs, cotangents)

    def _bgrad(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], ograds: Sequence[Variable]
    ) -> list[Variable]:
        return self.elementwise_gradients(inputs, outputs, ograds)


def has_jax_started() -> bool:
    """Whether any library has started one of JAX's backends in this process."""
    # JAX's public ways to ask would start it, and its private function takes a lock that a
    # thread lost in a fork may hold.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge._backends)


def spline_parts(spline: UnivariateSpline) -> tuple[np.ndarray, np.ndarray, int]:
    """The knots of a spline with their repeats at both ends, its coefficients, and its degree."""
    return spline._eval_args


def anndata_of_raw(raw: Any) -> Any:
    """The AnnData that a `raw` belongs to. The public `to_adata` would copy the whole matrix."""
    return raw._adata


class BambiBackend(Protocol):
    """The `backend` of a Bambi model that has been built, and that model."""

    model: Model
    spec: Any

    def _clean_results(self, idata: T, omit_offsets: bool, include_response_params: bool) -> T: ...


def bambi_results(backend: BambiBackend, idata: T, omits_offsets: bool) -> T:
    """What Bambi makes of PyMC's draws: above all, the intercept of the uncentred predictors."""
    return backend._clean_results(idata, omits_offsets, False)
