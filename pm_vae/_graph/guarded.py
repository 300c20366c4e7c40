"""Elementwise functions whose gradient stays finite wherever their result is used.

The chain rule multiplies zero by infinity in the branch of a switch that is not taken, at an
infinite bound and at a rate of zero. The slope there is zero. A NaN in a value still shows.
"""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pm_vae._base import private
from pm_vae._graph.precision import is_product
from pm_vae._graph.walk import op_of, postorder, reapply, substitute

# These only hand a gradient on.
_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Cast, ps.Second, ps.Identity)
INCOMPLETE = (ps.GammaInc, ps.GammaIncC, ps.BetaInc)
# The step of a central difference in a shape parameter, as a share of the shape or of its root.
_RELATIVE_STEP = 1e-5


def tails(op: object, inputs: Sequence[Variable]) -> tuple[Variable, Variable]:
    """An incomplete gamma or beta function and one minus it, each with all its digits."""
    if isinstance(op, ps.BetaInc):
        a, b, x = inputs
        lower = Guarded(ps.betainc)(a, b, x)
        # Where 1 - x has rounded, a small `lower` still has the digits.
        return lower, pt.switch(lower < 0.5, 1 - lower, Guarded(ps.betainc)(b, a, 1 - x))
    lower, upper = Guarded(ps.gammainc)(*inputs), Guarded(ps.gammaincc)(*inputs)
    return (lower, upper) if isinstance(op, ps.GammaInc) else (upper, lower)


def _incomplete_slopes(op: object, inputs: Sequence[Variable], value: Variable) -> list[Variable]:
    """The derivatives. Shapes get central differences, as PyTensor's series fail on large ones."""
    *shapes, x = (var.astype("float64") for var in inputs)
    slopes = []
    for i, shape in enumerate(shapes):
        step = _RELATIVE_STEP * pt.minimum(shape, pt.sqrt(shape))
        up, down = (
            tails(op, [*shapes[:i], shape + move, *shapes[i + 1 :], x]) for move in (step, -step)
        )
        slopes.append(pt.switch(value < 0.5, up[0] - down[0], down[1] - up[1]) / (2 * step))
    log_density = (shapes[0] - 1) * pt.log(x)
    if isinstance(op, ps.BetaInc):
        log_density += (shapes[1] - 1) * pt.log1p(-x) - pt.special.betaln(*shapes)
    else:
        log_density -= x + pt.gammaln(shapes[0])
    return [*slopes, pt.exp(log_density) * (-1 if isinstance(op, ps.GammaIncC) else 1)]


class Guarded(private.ElemwiseWithGradients):
    def elementwise_gradients(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        if isinstance(self.scalar_op, INCOMPLETE):
            slopes = _incomplete_slopes(self.scalar_op, inputs, *outputs)
            found = [cotangents[0] * slope for slope in slopes]
        else:
            found = super().elementwise_gradients(inputs, outputs, cotangents)
        return [
            pt.switch(pt.isnan(x), 0, x) if isinstance(x.type, pt.TensorType) else x for x in found
        ]


def _meets_log(node: Apply) -> bool:
    def is_log(x: Variable) -> bool:
        op = op_of(x)
        return is_log(x.owner.inputs[0]) if isinstance(op, DimShuffle) else isinstance(op, ps.Log)

    return any(map(is_log, (*node.inputs, *node.outputs)))


def guard(graph: Variable, only_at_logs: bool = False) -> Variable:
    """A graph with guarded functions after its last matrix products.

    Guards `only_at_logs` let a rate be zero, and cost nothing behind a network.
    """

    def build(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        is_real = type(node.op) is Elemwise and "float" in node.outputs[0].dtype
        is_curved = is_real and not isinstance(node.op.scalar_op, _LINEAR)
        if is_curved and (not only_at_logs or _meets_log(node)):
            return Guarded(node.op.scalar_op).make_node(*inputs).outputs
        return reapply(node, inputs)

    products = {var: var for var in postorder([graph]) if is_product(var)}
    return substitute([graph], products, build)[0]
