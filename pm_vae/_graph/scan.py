"""The parts of a scan: running it, one step of it as a plain graph, and putting it together."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import pytensor
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan

from pm_vae._base.types import Array

T = TypeVar("T")
# The buffers of the recurrent outputs, and the states that leave no trace, such as generators.
Carry = tuple[list[Array], list[Array]]


class Parts(NamedTuple, Generic[T]):
    """A scan's inputs by their role. `lengths` are those of the outputs that do not recur."""

    n_steps: T
    sequences: list[T]
    buffers: list[T]
    states: list[T]
    lengths: list[T]
    fixed: list[T]


def taps(op: Scan) -> list[Sequence[int]]:
    return [*op.info.mit_mot_in_slices, *op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]


def _written(op: Scan) -> list[tuple[int, int]]:
    """The buffer of each recurrent output of a step, and how far ahead of the step it lies."""
    given = op.info.mit_mot_out_slices
    return [
        (i, tap - min(own))
        for i, own in enumerate(taps(op))
        for tap in (given[i] if i < len(given) else [0])
    ]


def parts(op: Scan, inputs: Sequence[T]) -> Parts[T]:
    info = op.info
    rest = iter(inputs[1:])
    n_states = len(inputs) - 1 - info.n_seqs - len(taps(op)) - info.n_nit_sot - info.n_non_seqs
    counts = (info.n_seqs, len(taps(op)), n_states, info.n_nit_sot, info.n_non_seqs)
    return Parts(inputs[0], *([next(rest) for _ in range(count)] for count in counts))


def entries(op: Scan, given: Parts[T], at: Callable[[T, int], T]) -> list[T]:
    """What changes from step to step. `at(x, k)` is the entry of x that lies k after the step."""
    past = [at(x, tap - min(own)) for x, own in zip(given.buffers, taps(op)) for tap in own]
    return [*(at(x, 0) for x in given.sequences), *past, *given.states]


def some_entries(node: Apply) -> list[Variable]:
    """The entries of a step whose number is not a constant, so that they are not folded."""
    step = pytensor.shared(0)
    return entries(node.op, parts(node.op, node.inputs), lambda x, _: x[step])


def targets(node: Apply) -> list[Variable]:
    """The output of the scan that each output of a step goes to."""
    recurrent = [node.outputs[i] for i, _ in _written(node.op)]
    return recurrent + list(node.outputs[len(taps(node.op)) :])


def advance(
    op: Scan,
    given: Parts[Any],
    step: "int | Array",
    evaluate: Callable[[list[Array]], Sequence[Array]],
    put: Callable[..., Array],
) -> tuple[Carry, list[Array], "Array | bool"]:
    """Take one step. Return the new carry, the outputs that do not recur, and whether to stop."""
    found = iter(evaluate(entries(op, given, lambda x, k: x[(step + k) % len(x)]) + given.fixed))
    buffers = list(given.buffers)
    for i, ahead in _written(op):
        buffers[i] = put(buffers[i], (step + ahead) % len(buffers[i]), next(found))
    others = [next(found) for _ in given.lengths]
    states = [next(found) for _ in given.states]
    return (buffers, states), others, next(found, False)


def assemble(
    node: Apply, given: Parts[Variable], inputs: list[Variable], outputs: list[Variable]
) -> Sequence[Variable]:
    """A scan like that of `node` on `given`, with another step from `inputs` to `outputs`."""
    op = node.op
    outputs = list(outputs)
    for position, (i, _) in enumerate(_written(op)):
        buffer = given.buffers[i]
        output = outputs[position].astype(given.buffers[i].dtype)
        ones = [axis for axis, length in enumerate(buffer.type.shape[1:]) if length == 1]
        outputs[position] = pytensor.tensor.specify_broadcastable(output, *ones)
    info = type(op.info)(**{**vars(op.info), "n_non_seqs": len(given.fixed)})
    scan = Scan(inputs, outputs, info, mode=op.mode, truncate_gradient=op.truncate_gradient)
    return scan.make_node(given.n_steps, *(x for group in given[1:] for x in group)).outputs
