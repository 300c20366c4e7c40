"""Placeholders, with the rows first, for the leaves of a declared model."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle

from pm_vae._base import compat
from pm_vae._graph.axes import Axis, data_inputs
from pm_vae._graph.resize import Resizer
from pm_vae._graph.walk import leaves, op_of, postorder
from pm_vae._model.declared import Container, Declared
from pm_vae._model.refusals import Refusal
from pm_vae._model.structure import Input, Observations, Structure

_BITWISE = (ps.Invert, ps.AND, ps.OR, ps.XOR)


class Placeholders:
    """Tells the resizer what stands for each leaf, and gives the structure its inputs."""

    def __init__(
        self,
        declared: Declared,
        resize: Resizer,
        structure: Structure,
        observations: Mapping[Axis, Observations],
    ) -> None:
        self.declared = declared
        self.model = declared.model
        self.shape = resize.lengths_of
        self.resize = resize
        self.structure = structure
        self._observations = observations
        # The declared variable behind each input.
        self.sources: dict[Input, Variable] = {}
        structure.inputs += [axis.index for axis in observations.values()]
        joint = [
            *declared.rvs.values(),
            *declared.observations.values(),
            *declared.potentials.values(),
        ]
        others = [
            *(var for group in declared.extra.values() for var in group),
            *declared.deterministics.values(),
        ]
        densities = list(declared.densities.values())
        self.variables = list(postorder(joint + others + densities, resize.axes.parents))
        self.in_joint = set(postorder(joint + densities, resize.axes.parents))
        self._replace_parameters()
        self._replace_data()
        # For each random variable, its placeholder and the order of its axes there.
        self.values = {name: self._replace_value(name) for name in declared.rvs}

    def within(self, var: Variable) -> Observations | None:
        kind = self.resize.kind_of(var)
        return None if kind is None else self._observations.get(kind)

    def order(self, var: Variable, last: Sequence[int] = ()) -> list[int]:
        rows = self.resize.row_axes(var)[:1]
        order = rows + [axis for axis in range(var.ndim) if axis not in (*rows, *last)]
        return order + [axis for axis in last if axis not in rows]

    def describe(
        self, name: str, var: Variable, order: Sequence[int]
    ) -> tuple[bool, tuple[int, ...], tuple[str, ...], tuple[str, ...]]:
        """Whether a variable has rows, its shape and dims without them, and the user's dims."""
        per_row = bool(self.resize.row_axes(var))
        own = order[1:] if per_row else order
        given = self.declared.dims(name)
        dims = [
            (given[axis] if len(given) == var.ndim else None) or f"{name}_dim_{axis}"
            for axis in range(var.ndim)
        ]
        if name in self.declared.deterministics:
            # PyMC does not hold a Deterministic to the length of its dims, and Bambi relies on it.
            for axis in own:
                labels = self.structure.coords.get(dims[axis])
                if labels is not None and len(labels) != self.shape(var)[axis]:
                    dims[axis] = f"{name}_dim_{axis}"
        if per_row:
            within = self.within(var)
            dims[order[0]] = within.dim if within else self.structure.row_dim
        shape = tuple(self.shape(var)[axis] for axis in own)
        return per_row, shape, tuple(dims[axis] for axis in own), tuple(dims)

    def _replace_parameters(self) -> None:
        for parameter in self.structure.parameters:
            if self.resize.row_axes(parameter.origin):
                raise Refusal(
                    f"The point estimate {parameter.name!r} has one entry per row, so it cannot be "
                    "minibatched or applied to new rows. Make it a random variable."
                )
            self.resize.memo[parameter.origin] = parameter.variable

    def _replace_data(self) -> None:
        declared = self.declared
        structure = self.structure
        sources = [v for v in self.variables if v.owner is None or isinstance(op_of(v), ARange)]
        unnamed = []
        for var in sources:
            container = declared.containers.get(var)
            if not self.resize.row_axes(var):
                if container is not None:
                    self._replace_fixed(var, container)
            elif container is not None or var in declared.observations.values():
                self._replace_input(var, container or Container(None, declared.reader.value(var)))
            elif var not in self.resize.axes.counters and (isinstance(var, Constant) or var.owner):
                unnamed.append(var)
        for var in unnamed:
            values = declared.reader.value(var)
            axis = self.resize.row_axes(var)[0]
            if var.owner and not np.array_equal(values, self.resize.longer.value(var)):
                continue  # counts the rows, which `fault` reports
            first = np.take(values, [0], axis)
            within = self.within(var)
            alike = (i for i in structure.inputs if i.within is within and not i.is_index)
            twin = next((i for i in alike if np.array_equal(i.values, values)), None)
            # Zeros in the model are not the zeros that stand for its data.
            is_uniform = np.all(values == first)
            if twin is not None and not (is_uniform and var in self.in_joint):
                self.resize.memo[var] = self._as_declared(var, twin)
                is_contained = any(held.name == twin.name for held in declared.containers.values())
                twin.has_twin |= is_contained and var in self.in_joint
            elif is_uniform:
                self.resize.memo[var] = pt.broadcast_to(
                    self.resize.array_for(var, first), self.resize.shape(var)
                )
            else:
                self._replace_input(var, Container(None, values))

    def _replace_fixed(self, var: Variable, container: Container) -> None:
        if container.batch_size or container.values is None:
            raise Refusal(
                f"{container.name or 'A minibatch'!r} is a placeholder or minibatch, but its rows "
                "are not the rows of the observed data. Pass it whole, as pm.Data."
            )
        coded = container.categories is not None
        values = np.array(self.declared.reader.value(var) if coded else container.values)
        self.declared.reader.values[var] = values
        self.resize.longer.values.setdefault(var, values)
        self.resize.fixed.add(var)
        if container.name and container.name in self.model.named_vars:
            dims = self.describe(container.name, var, range(var.ndim))[3]
            self.structure.constant_data[container.name] = (dims, values)

    def _replace_input(self, var: Variable, container: Container) -> None:
        observers = [name for name, value in self.declared.observations.items() if value is var]
        keys = tuple(dict.fromkeys(filter(None, [container.name, *observers])))
        name = keys[0] if keys else f"array_{len(self.structure.inputs)}"
        if any(container.name in axis.index.keys[:1] for axis in self.structure.observations):
            raise Refusal(
                f"{container.name!r} is the index of the groups, and is also used as a number or "
                "for another array. Put a copy in a pm.Data of its own for that."
            )
        labelled = next((key for key in keys if self.declared.dims(key)), (name, *keys)[-1])
        order = self.order(var)
        _, shape, dims, _ = self.describe(labelled, var, order)
        variable = pt.TensorType("float64", (None, *shape))(name)
        item = Input(name, variable, shape, dims, container.values, keys, order[0])
        item.categories = container.categories
        item.within = self.within(var)
        item.source, item.convert = container.source, container.convert
        self.structure.inputs.append(item)
        self.sources[item] = var
        self.structure.batch_size = self.structure.batch_size or container.batch_size
        self.resize.memo[var] = self._as_declared(var, item)

    def _as_declared(self, var: Variable, item: Input) -> Variable:
        """An input in the layout of `var`. It stays floating-point unless it has to be whole."""
        value = pt.moveaxis(item.variable, 0, item.axis) if item.axis else item.variable
        if "float" not in var.dtype and var in self._must_be_whole():
            item.whole = True
            return value.astype("bool" if var.dtype == "bool" else "int64")
        return value

    def _must_be_whole(self) -> set[Variable]:
        uses: list[Variable] = []
        for var in self.variables:
            if isinstance(op_of(var), _BITWISE):
                uses += var.owner.inputs
            elif isinstance(op_of(var), compat.GET_ITEM + compat.SET_ITEM):
                uses += [i for i in compat.indices(var.owner) if isinstance(i, Variable)]

        def whole_parents(var: Variable) -> list[Variable]:
            makes_whole = isinstance(op_of(var), ps.Cast | ps.LogicalComparison)
            return [] if makes_whole else data_inputs(var)

        return set(postorder(uses, whole_parents))

    def _replace_value(self, name: str) -> tuple[Variable, list[int]]:
        var = self.declared.values[name]
        rv = self.declared.rvs[name]
        positions = list(range(rv.ndim))
        while isinstance(op_of(rv), DimShuffle) and rv.owner.op.is_transpose:
            positions = [positions[rv.owner.op.new_order.index(a)] for a in range(rv.ndim)]
            rv = rv.owner.inputs[0]
        order = self.order(var, last=positions[rv.ndim - getattr(rv.owner.op, "ndim_supp", 0) :])
        per_row, shape, *_ = self.describe(name, var, order)
        whole = "float" not in var.dtype
        is_observed = name in self.declared.observations
        dtype = "int64" if whole and not is_observed else "float64"
        value = pt.TensorType(dtype, (None, *shape) if per_row else shape)(name)
        declared = value.astype("int64") if whole else value
        in_order = order == sorted(order)
        self.resize.memo[var] = declared if in_order else declared.transpose(*np.argsort(order))
        return value, order

    def indices(self) -> Iterator[tuple[Variable, int]]:
        inputs = {item.variable for item in self.structure.inputs}
        for var in self.variables:
            if not isinstance(op_of(var), compat.GET_ITEM):
                continue
            entries = [entry for entry in compat.indices(var.owner) if entry is not None]
            for entry, length in zip(entries, self.shape(var.owner.inputs[0])):
                if isinstance(entry, Variable) and entry in self.resize.memo:
                    index = self.resize.memo[entry]
                    free = {leaf for leaf in leaves([index]) if not isinstance(leaf, Constant)}
                    if free & inputs and free <= inputs | {self.resize.n_rows}:
                        yield index, length
