"""Visiting and copying graphs."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar.basic import Cast
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.shape import SpecifyShape

from pm_vae._base import compat
from pm_vae._graph import scan

Parents = Callable[[Variable], Sequence[Variable]]
Builder = Callable[[Apply, list[Variable]], Sequence[Variable]]


def inputs_of(var: Variable) -> Sequence[Variable]:
    return var.owner.inputs if var.owner else ()


def postorder(outputs: Iterable[Variable], parents: Parents = inputs_of) -> Iterator[Variable]:
    """Each variable once, after its parents. Gradient graphs are too deep for recursion."""
    seen: set[Variable] = set()
    stack = [(var, False) for var in reversed(list(outputs))]
    while stack:
        var, ready = stack.pop()
        if ready:
            yield var
        elif var not in seen:
            seen.add(var)
            stack.append((var, True))
            stack.extend((parent, False) for parent in reversed(parents(var)))


def leaves(outputs: Iterable[Variable]) -> list[Variable]:
    return [var for var in postorder(outputs) if var.owner is None]


def op_of(var: Variable) -> object:
    """The Op that makes `var`; for an elementwise one, its scalar Op."""
    if var.owner is None:
        return None
    return var.owner.op.scalar_op if isinstance(var.owner.op, Elemwise) else var.owner.op


def remake(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """Apply a node's Op to inputs of other dtypes or static shapes."""
    op = node.op
    if isinstance(op, compat.SELF_BUILDING):
        outputs = node.op(*inputs)  # some take no return_list
        return outputs if isinstance(outputs, list | tuple) else [outputs]
    if isinstance(op, Einsum):
        return [pt.einsum(op.subscripts, *inputs)]
    if isinstance(op, OpFromGraph):
        inner = [var.type() for var in inputs]
        return wrap(op, inputs, inner, inline(node, inner))
    if isinstance(op, Scan):
        given = scan.parts(op, inputs)
        inner = [var.type() for var in (*scan.entries(op, given, lambda x, _: x[0]), *given.fixed)]
        return scan.assemble(node, given, inner, inline(node, inner))
    if isinstance(op, MakeVector) and inputs:
        return [pt.stack(inputs)]
    if isinstance(op, CAReduce) and inputs[0].dtype != node.inputs[0].dtype:
        op = type(op)(axis=op.axis)
    return op.make_node(*inputs).outputs


def wrap(
    op: OpFromGraph, inputs: list[Variable], inner: list[Variable], outputs: list[Variable]
) -> Sequence[Variable]:
    """An Op like `op`, with another graph from `inner` to `outputs`, applied to `inputs`."""
    op = copy.copy(op)
    OpFromGraph.__init__(op, inner, outputs, inline=True, on_unused_input="ignore")
    return Apply(op, inputs, [output.type() for output in outputs]).outputs


def reapply(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """Like `remake`, but keep the node itself, or its output types, where the inputs allow."""
    if all(new is old for new, old in zip(inputs, node.inputs)):
        return node.outputs
    if all(old.type.is_super(new.type) for new, old in zip(inputs, node.inputs)):
        return Apply(node.op, inputs, [output.type() for output in node.outputs]).outputs
    return remake(node, inputs)


def duplicate(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A fresh copy of a node, for rewrites that work in place."""
    return node.clone_with_new_inputs(inputs).outputs


def substitute(
    outputs: Sequence[Variable], memo: dict[Variable, Variable], build: Builder = reapply
) -> list[Variable]:
    """Copy a graph with the replacements in `memo`, which collects the copies.

    Sharing one memo between calls keeps shared subgraphs shared.
    """
    for var in postorder(outputs, lambda var: () if var in memo else inputs_of(var)):
        if var in memo or var.owner is None:
            continue
        inputs = [memo.get(parent, parent) for parent in var.owner.inputs]
        for old, new in zip(var.owner.outputs, build(var.owner, inputs)):
            memo.setdefault(old, new)
    return [memo.get(var, var) for var in outputs]


def inline(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """The inner graph of an `OpFromGraph` or `Scan` node, on other inputs."""

    def build(part: Apply, new: list[Variable]) -> Sequence[Variable]:
        if isinstance(part.op, SpecifyShape):
            # PyTensor pins the lengths that the old inputs had. Only a length of 1 has a meaning.
            ones = [axis for axis, length in enumerate(part.outputs[0].type.shape) if length == 1]
            return [pt.specify_broadcastable(new[0], *ones)]
        return remake(part, new)

    return substitute(node.op.inner_outputs, dict(zip(node.op.inner_inputs, inputs)), build)


def one_step(node: Apply) -> tuple[list[Variable], list[Variable]]:
    """The entries and the outputs of some step of a scan, as graphs on the scan's inputs."""
    entries = scan.some_entries(node)
    return entries, inline(node, entries + scan.parts(node.op, node.inputs).fixed)


def uncast(var: Variable) -> Variable:
    """The variable as it was before any changes of dtype."""
    while isinstance(op_of(var), Cast) or isinstance(getattr(op_of(var), "scalar_op", 0), Cast):
        var = var.owner.inputs[0]
    return var
