"""What a file keeps of the labels and starting values, some of which belong to single rows."""

import zlib
from dataclasses import replace

import numpy as np

from pm_vae._data.labels import has_labels, plain_labels
from pm_vae._data.sample import Scale
from pm_vae._model.structure import Structure
from pm_vae._problem.offsets import least_offset
from pm_vae._problem.scaling import Scaling
from pm_vae._q.program import Program


def column_labels(structure: Structure) -> dict[str, np.ndarray]:
    """The labels of the data's columns, by which new data is aligned."""
    columns = {dim for item in structure.inputs for dim in item.dims}
    units = {structure.row_dim, *(axis.dim for axis in structure.observations)}
    return {dim: plain_labels(x) for dim, x in structure.coords.items() if dim in columns - units}


def label_digests(structure: Structure) -> dict[str, int]:
    """One number for each labelled dim of the global variables, whose levels may be people."""
    dims = {dim for site in structure.globals for dim in site.dims}
    return {
        dim: zlib.crc32(repr(plain_labels(labels).astype(str).tolist()).encode())
        for dim, labels in structure.coords.items()
        if dim in dims and has_labels(labels)
    }


def scaling(program: Program) -> Scaling:
    """The program's scaling, without the start of each entry of a global variable.

    That start is the prior's centre, which may be a measurement. Training reads only the entries
    that are origins, and the largest, which decides the precision.
    """
    starts = dict(program.scaling.variables)
    offset = least_offset(program.structure, program.scaling)
    for site in program.structure.globals:
        centre = starts[site.name].centre
        is_read = np.abs(centre) >= min(offset, np.abs(centre).max(initial=0))
        starts[site.name] = Scale(np.where(is_read, centre, 0.0), np.ones_like(centre))
    return replace(program.scaling, variables=starts)
