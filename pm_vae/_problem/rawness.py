"""Which covariates are raw, as birth years and incomes are."""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.math import Dot

from pm_vae._data.batch import Batch
from pm_vae._data.sample import moments
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder
from pm_vae._model.structure import Structure


@dataclass(frozen=True)
class Rawness:
    """What counts as raw, and how much is looked at.

    Attributes
    ----------
    size
        A column is raw beyond this size, or below its inverse.
    offset
        It is also raw this many of its sds from zero.
    numbers, fewest_rows
        About how many numbers of the rows the units are measured on.
    most_slopes
        A larger array is measured as a whole, not entry by entry.
    """

    size: float = 30.0
    offset: float = 5.0
    numbers: int = 2**20
    fewest_rows: int = 256
    most_slopes: int = 1000


RAW = Rawness()


def raw_columns(values: np.ndarray) -> np.ndarray:
    values = np.where(np.isinf(values), np.nan, values)
    centre, spread = moments(values)
    size, varies = np.hypot(centre, spread), spread > 1e-12 * np.abs(centre)
    is_tiny = (size > 0) & (np.nanmax(np.abs(values), axis=0, initial=0) < 1 / RAW.size)
    return (size > RAW.size) | is_tiny | (varies & (np.abs(centre) > RAW.offset * spread))


def is_matrix_product(var: Variable) -> bool:
    op = op_of(var)
    return isinstance(getattr(op, "core_op", op), Dot)


def raw_constants(structure: Structure) -> list[Variable]:
    """Arrays that all rows share and that multiply a slope, such as the years of a panel."""
    estimates = {p.variable for p in structure.parameters}
    slopes = {site.value for site in structure.latents}
    slopes |= {p.variable for p in structure.plain_parameters if not p.declaration.transform}

    def is_fixed(x: Variable) -> bool:
        return all(
            isinstance(v, Constant | SharedVariable) and v not in estimates for v in leaves([x])
        )

    found = []
    for var in postorder([site.rv for site in structure.sites]):
        if not (isinstance(op_of(var), ps.Mul) or is_matrix_product(var)):
            continue
        fixed, read = list(filter(is_fixed, inputs_of(var))), set(leaves([var]))
        # A builder's units multiply weights that are in standard units already.
        for x in fixed if read & slopes and read & estimates <= slopes else ():
            values = np.squeeze(Interpreter({}).value(x)).astype("float64")
            if (
                values.size > 1
                and np.ptp(values)
                and raw_columns(values.reshape(len(values), -1)).any()
            ):
                found.append(x)
    return found


def raw_covariates(structure: Structure, sample: Batch) -> list[Variable]:
    codes = structure.inputs_of(index for index, _ in structure.indices)
    covariates = [x for x in structure.model_inputs if not (x.is_index or structure.observers(x))]
    own = [x.variable for x in covariates if x not in codes and raw_columns(sample[x]).any()]
    return own + raw_constants(structure)
