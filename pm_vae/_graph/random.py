"""One view of PyTensor's random variables and PyMC's symbolic ones."""

from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType, constant, zeros
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pm_vae._base.compat import infer_shape
from pm_vae._graph import scan
from pm_vae._graph.walk import inline, one_step, reapply, substitute


def is_random(op: object) -> bool:
    return isinstance(op, RandomVariable | SymbolicRandomVariable)


def is_derived(op: object) -> bool:
    """Whether this is a `CustomDist` whose density PyMC derives from the user's graph."""
    return isinstance(op, CustomSymbolicDistRV) and op.inline_logprob


def has_own_logp(op: object) -> bool:
    """Whether this is a `CustomDist` with the user's logp, which need not keep to a signature."""
    return isinstance(op, CustomDistRV | CustomSymbolicDistRV) and not is_derived(op)


def size_position(node: Apply) -> int | None:
    """Which input is the `size`, if any is."""
    op = node.op
    if isinstance(op, RandomVariable) or hasattr(op, "base_rv_op"):
        return 1
    if op.extended_signature is None:
        return None
    return op.get_input_output_type_idxs(op.extended_signature)[0][1]


def parameters(node: Apply) -> list[tuple[Variable, int]]:
    """Each parameter with its number of core dimensions."""
    op = node.op
    if isinstance(op, RandomVariable) or op.extended_signature is not None:
        return [
            (var, min(core_ndim, var.ndim))
            for var, core_ndim in zip(op.dist_params(node), op.ndims_params)
        ]
    size = size_position(node)
    return [
        (var, min(op.ndim_supp, var.ndim))
        for position, var in enumerate(node.inputs)
        if position != size and isinstance(var.type, TensorType)
    ]


def draws(node: Apply) -> tuple[Variable, int]:
    """The output that holds the draws, with its number of core dimensions."""
    return node.default_output(), node.op.ndim_supp


def params(rv: Variable) -> list[Variable]:
    """The parameters of a distribution, in its Op's order."""
    return [var for var, _ in parameters(rv.owner)]


def _lengths(var: Variable) -> tuple[Variable, ...]:
    """A shape whose static lengths are constants: shape inference broadcasts only a visible 1."""
    static = enumerate(getattr(var.type, "shape", ()))
    return tuple(var.shape[i] if n is None else constant(n, dtype="int64") for i, n in static)


def undrawn(graph: Variable) -> Variable:
    """A graph with zeros in place of random variables that only lend it their shape."""

    def build(node: Apply, inputs: list[Variable]) -> list[Variable]:
        outputs = list(reapply(node, inputs))
        if is_random(node.op):
            node = outputs[0].owner
            rv = node.default_output()
            if isinstance(node.op, RandomVariable):
                shape = infer_shape(node, list(map(_lengths, node.inputs)))[rv.index]
            else:
                shape = tuple(undrawn(inline(node, node.inputs)[rv.index]).shape)
            outputs[rv.index] = zeros(shape, rv.dtype)
        elif isinstance(node.op, Scan) and any(isinstance(x.type, RandomType) for x in inputs):
            node = outputs[0].owner
            given = scan.parts(node.op, node.inputs)
            outputs[: len(given.buffers)] = given.buffers
            for output, target in zip(one_step(node)[1], scan.targets(node)):
                if target.index >= len(given.buffers) and isinstance(target.type, TensorType):
                    shape = (given.n_steps, *undrawn(output).shape)
                    outputs[target.index] = zeros(shape, target.dtype)
        return outputs

    return substitute([graph], {}, build)[0]
