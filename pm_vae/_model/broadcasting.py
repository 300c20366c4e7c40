"""Finding a column of N rows that meets a vector of N rows, which pairs every row with all."""

from pytensor.graph.basic import Variable

from pm_vae._base.validate import warn
from pm_vae._graph import random
from pm_vae._graph.axes import data_inputs
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import op_of, postorder
from pm_vae._model.refusals import Mistake

_FIX = "Give both the same shape, for example with ravel()."


def check_likelihood(name: str, rv: Variable, observed: Variable, reader: ShapeReader) -> None:
    op = op_of(rv)
    shape = reader.shape(observed)
    if not random.is_random(op) or random.is_derived(op) or rv.owner.op.ndim_supp or not shape:
        return
    for var, core_ndim in random.parameters(rv.owner):
        own = reader.shape(var)[: var.ndim - core_ndim]
        padded = (1,) * (len(own) - len(shape)) + shape
        if shape[0] > 1 and (shape[0], 1) in zip(own[::-1], padded[::-1]):
            raise Mistake(
                f"{name!r} has observations of shape {shape} and a parameter of shape {own}, so "
                f"PyMC compares each row with the parameters of all rows. {_FIX}"
            )


def check_potential(name: str, potential: Variable, reader: ShapeReader) -> None:
    """Warn, and do not refuse, since a potential may be meant for all pairs."""
    variables = list(postorder([potential], data_inputs))
    given = {reader.shape(var) for var in variables if var.owner is None}
    vector_lengths = [shape[0] for shape in given if len(shape) == 1 and shape[0] > 1]
    for n in vector_lengths:
        if (n, 1) in given and (n, n) not in given and (n, n) in map(reader.shape, variables):
            warn(f"{name!r} pairs each row of a ({n}, 1) array with all of a ({n},) array. {_FIX}")
