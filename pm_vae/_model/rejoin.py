"""Undoing the split that PyMC makes of a variable whose observations hold NaN.

It leaves `<name>_observed` and `<name>_unobserved`, both flat, so that the rows are lost.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pm_vae._base import compat
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder
from pm_vae._model.views import view_of


def _cells(var: Variable, shape: tuple[int, ...], reader: ShapeReader) -> np.ndarray | None:
    """Which cells of an array of this shape an indexing node picks, if that is fixed."""
    entries = compat.indices(var.owner)
    if not all(isinstance(x, Variable) for x in entries) or not all(
        isinstance(leaf, Constant) for leaf in leaves(entries)
    ):
        return None
    cells = np.zeros(shape, bool)
    cells[tuple(reader(entries))] = True
    return cells


def _whole(part: Variable, seen: np.ndarray, reader: ShapeReader) -> Variable | None:
    """The distribution of all cells, from that of the cells that were `seen`."""
    op = op_of(part)
    if isinstance(op, PartialObservedRV):
        return part.owner.inputs[0]
    if not isinstance(op, RandomVariable) or op.ndim_supp:
        return None
    params = []
    for param, core_ndim in zip(part.owner.inputs[2:], op.ndims_params):
        if isinstance(op_of(param), compat.GET_ITEM) and reader.shape(param)[0] == seen.sum():
            source = param.owner.inputs[0]
            if reader.shape(source)[: seen.ndim] != seen.shape:
                return None
            cells = _cells(param, seen.shape, reader)
            if cells is None or np.any(cells != seen):
                return None
            params.append(source)
        elif set(reader.shape(param)[: param.ndim - core_ndim]) <= {1}:
            params.append(param.owner.inputs[0] if isinstance(op_of(param), DimShuffle) else param)
        else:
            return None
    return op.make_node(part.owner.inputs[0], seen.shape, *params).default_output()


def _rejoin(model: pm.Model, joined: Variable) -> None:
    name = joined.name
    reader = ShapeReader({})
    part = model.named_vars.get(f"{name}_observed")
    rest = model.named_vars.get(f"{name}_unobserved")
    others = [
        x
        for x in (*model.basic_RVs, *model.potentials, *model.deterministics)
        if x is not joined and x is not rest
    ]
    read = postorder(others, lambda var: () if var is joined else inputs_of(var))
    if part not in model.observed_RVs or rest is None or rest in read:
        return
    setter = next(
        x for x in reversed(list(postorder([joined]))) if isinstance(op_of(x), compat.SET_ITEM)
    )
    seen = _cells(setter, reader.shape(joined), reader)
    if seen is None:
        return
    rv = _whole(part, seen, reader)
    if rv is None:
        return
    values = np.full(seen.shape, np.nan)
    values[seen] = reader.value(model.rvs_to_values[part]).ravel()
    rv.name = name
    model.free_RVs = [x for x in model.free_RVs if x is not rest]
    model.deterministics = [x for x in model.deterministics if x is not joined]
    model.observed_RVs = [rv if x is part else x for x in model.observed_RVs]
    model.rvs_to_values = {**model.rvs_to_values, rv: pt.constant(values)}
    model.named_vars = {**model.named_vars, name: rv}
    aliases(model)[joined] = rv


def aliases(model: pm.Model) -> dict[Variable, Variable]:
    """The variables that a view's graphs read in place of those that are whole again."""
    return vars(model).get("pm_vae_aliases", {})


def rejoined(model: pm.Model) -> pm.Model:
    """A view of the model with such variables whole again."""
    view = view_of(model, pm_vae_aliases={})
    for joined in model.deterministics:
        _rejoin(view, joined)
    return view
