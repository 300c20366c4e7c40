"""A model's graphs as the user declared them, cut loose from the model.

Every random variable and data container is replaced by a stand-in, and `pm.dims` graphs are
lowered to tensors. Nothing here knows yet which axis holds the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.simulator import SimulatorRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.random.type import RandomType

from pm_vae._base.types import Categories, TableLike
from pm_vae._graph import masks, random
from pm_vae._graph.interpret import Interpreter, ShapeReader
from pm_vae._graph.walk import duplicate, inputs_of, leaves, op_of, postorder, substitute, uncast
from pm_vae._model.labelled import as_distribution, is_labelled, lower, with_dims
from pm_vae._model.parameters import Parameters
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._model.rejoin import aliases


@dataclass(eq=False)
class Container:
    """Data behind a stand-in. A minibatch has more rows in `values` than in the graph."""

    name: str | None
    values: Any
    batch_size: int | None = None
    categories: Categories | None = None
    source: str | None = None
    convert: Callable[[TableLike], TableLike] | None = None


def _stand_in(var: Variable) -> tuple[Variable, Variable]:
    """A tensor like `var`, and that tensor in the form that can replace `var`."""
    tensor = pt.TensorType(var.type.dtype, var.type.shape)(var.name)  # pt.tensor refuses some names
    return tensor, _like(var, tensor)


def _like(var: Variable, tensor: Variable) -> Variable:
    return with_dims(tensor, var.type.dims) if is_labelled(var) else tensor


def _container(source: object) -> Container:
    if not isinstance(source, Variable):
        return Container(None, source)
    if isinstance(op_of(source), MinibatchOp):
        whole = _container(source.owner.inputs[source.index])
        batch_size = ShapeReader({}).shape(source)[0]
        return Container(whole.name, whole.values, batch_size)
    values = Interpreter({}).value(source)
    # pv.Data keeps data that pm.Data cannot hold beside the array that stands for it.
    stored, original = getattr(source.tag, "pm_vae_data", (None, None))
    name = source.name if isinstance(source, SharedVariable) else None
    if stored is not values:  # pm.set_data has put other rows there
        return Container(name, values)
    tag = source.tag
    return Container(
        name, original, None, tag.pm_vae_categories, tag.pm_vae_source, tag.pm_vae_convert
    )


class Declared:
    """The graphs of `model`, and of `extra` (hand-written q), on stand-ins.

    `shape_of_data` gives the shape of what `data=` holds for a name, for bare placeholders.
    Unless it `may_be_series`, a chain in each row is read like any other variable.
    """

    def __init__(
        self,
        model: pm.Model,
        extra: Mapping[str, Sequence[Variable]],
        replacements: Mapping[Variable, object],
        parameters: Parameters,
        shape_of_data: Callable[[Sequence[str]], tuple[int, ...] | None],
        may_be_series: bool = True,
    ) -> None:
        self.may_be_series = may_be_series
        self.model = model
        self._shape_of_data = shape_of_data
        self.reader = ShapeReader({})
        self.containers: dict[Variable, Container] = {}
        self.dim_lengths: dict[str, Variable] = {}
        self.total_sizes: dict[str, int] = {}
        self._memo: dict[Variable, Variable] = {}

        named = set(model.basic_RVs)
        whole = aliases(model)

        def parents(var: Variable) -> Sequence[Variable]:
            return [whole[var]] if var in whole else inputs_of(var)

        rvs = [var for var in postorder(model.basic_RVs, parents) if var in named]
        # PyMC casts observations to the distribution's dtype, which truncates.
        observations = {rv.name: uncast(model.rvs_to_values[rv]) for rv in model.observed_RVs}
        # With total_size, PyMC's ordered distributions leave one that is no array.
        deterministics = [var for var in model.deterministics if hasattr(var.type, "ndim")]
        derived = [*model.potentials, *deterministics]
        others = [*observations.values(), *derived, *(v for vs in extra.values() for v in vs)]

        def is_source(var: Variable) -> bool:
            return var.owner is None or var in replacements or isinstance(op_of(var), MinibatchOp)

        everything = postorder([*rvs, *others], lambda v: () if is_source(v) else parents(v))
        sources = [var for var in everything if is_source(var)]
        parameters.find(sources)
        for var in (*replacements, *parameters.listed):
            if var not in sources:
                option = "more_replacements" if var in replacements else "more_obj_params"
                raise ValueError(
                    f"{var} is in {option} but in neither the model nor local_rv. Remove it."
                )
        for var in sources:
            if var not in parameters.found and not isinstance(var.type, RandomType):
                names = [name for name, value in observations.items() if value is var]
                self._replace(var, replacements.get(var), [var.name, *names])

        self.values: dict[str, Variable] = {}
        for rv in rvs:
            self.values[rv.name], self._memo[rv] = _stand_in(rv)
        self._memo |= {joined: self._memo[rv] for joined, rv in whole.items()}
        graphs = lower([*map(self._distribution, rvs), *self._copy(others)])
        first = len(rvs) + len(observations)
        for i in range(first, first + len(model.potentials)):
            graphs[i] = masks.summed_in_place(graphs[i])
        copies = iter(masks.as_indices(graphs, self._known))
        self.rvs = {rv.name: as_distribution(next(copies)) for rv in rvs}
        self.observations = {name: next(copies) for name in observations}
        self.potentials = {var.name: next(copies) for var in model.potentials}
        self.deterministics = {var.name: next(copies) for var in deterministics}
        self.extra = {name: [next(copies) for _ in group] for name, group in extra.items()}
        # The user's own logp, which may do anything with the rows.
        self.densities: dict[str, Variable] = {}
        for name, rv in self.rvs.items():
            if isinstance(op_of(rv), (SimulatorRV, pm.PolyaGamma)):
                raise Refusal(
                    f"{name!r} has a distribution whose density has no gradient. Use another one, "
                    "or pm.sample_smc."
                )
            if any(map(is_labelled, postorder([rv]))):
                raise Refusal(
                    f"{name!r} uses a part of pm.dims that has no form without labels. Declare it "
                    "with the plain version, such as pm.CustomDist, on the .values of its inputs."
                )
            with blaming(name):
                self.reader.shapes[self.values[name]] = self.reader.shape(rv)
                if random.has_own_logp(op_of(rv)):
                    self.densities[name] = random.undrawn(pm.logp(rv, self.values[name]))

    def _replace(self, var: Variable, replacement: object, names: Sequence[str]) -> None:
        """Give a leaf its stand-in. `names` are those under which `data=` may hold its values."""
        if isinstance(var, Constant) and replacement is None:
            if is_labelled(var):
                self._memo[var] = _like(var, pt.constant(var.data))
            return
        tensor, self._memo[var] = _stand_in(var)
        is_placeholder = var.owner is None and not isinstance(var, SharedVariable | Constant)
        container = _container(None if is_placeholder else var)
        if replacement is not None:
            container = _container(replacement)
        container.name = var.name or container.name
        self.containers[tensor] = container

        if isinstance(var, SharedVariable):
            self.reader.values[tensor] = var.get_value(borrow=True)
            self.dim_lengths.update(
                (dim, tensor) for dim, length in self.model.dim_lengths.items() if length is var
            )
            return
        shape = (
            self._shape_of_data(names) if container.values is None else np.shape(container.values)
        )
        if shape is None and None in var.type.shape:
            raise ValueError(
                f"The model depends on the placeholder {var}, which has no data. Pass "
                "more_replacements={placeholder: data} or data=..., or use pm.Data."
            )
        if shape is None:
            shape = var.type.shape
        if len(shape) != var.type.ndim:
            raise ValueError(
                f"The placeholder {var} has {var.type.ndim} dimensions but its data has shape "
                f"{shape}. Reshape the data."
            )
        shape = (container.batch_size or shape[0], *shape[1:]) if shape else ()
        self.reader.shapes[tensor] = tuple(s or n for s, n in zip(var.type.shape, shape))

    def _copy(self, outputs: Sequence[Variable]) -> list[Variable]:
        return substitute(outputs, self._memo, duplicate)

    def _distribution(self, rv: Variable) -> Variable:
        if isinstance(op_of(rv), MinibatchRandomVariable):
            total_size = Interpreter({}).value(rv.owner.inputs[1])
            if total_size is not None:
                self.total_sizes[rv.name] = int(total_size)
            rv = rv.owner.inputs[0]
        return duplicate(rv.owner, self._copy(rv.owner.inputs))[rv.index]

    def _known(self, var: Variable) -> np.ndarray | None:
        """The value of a graph of constants and of data that the model holds in full."""
        if all(isinstance(x, Constant) or self._is_held(x) for x in leaves([var])):
            return self.reader.value(var)
        return None

    def _is_held(self, var: Variable) -> bool:
        held = self.containers.get(var)
        return (
            held is not None
            and var in self.reader.values
            and np.shape(held.values) == self.reader.shape(var)
        )

    def other_rows(self) -> tuple[int, ...] | None:
        """The shape of one of the arrays in `data=`, if there are any."""
        names = [held.name for held in self.containers.values() if held.name]
        return self._shape_of_data([*names, *self.observations])

    def holds_all_data(self) -> bool:
        """Whether the declared graphs are the whole model, with no rows or cells to come."""
        return self.other_rows() is None and all(
            self._is_held(var) and not np.isnan(self.reader.value(var)).any()
            for var in self.containers
        )

    def dims(self, name: str | None) -> Sequence[str | None]:
        """A variable's dims; for an observed one without any, those of its data."""
        known = self.model.named_vars_to_dims
        held = self.containers.get(self.observations.get(name))
        return known.get(name) or known.get(held and held.name, ())
