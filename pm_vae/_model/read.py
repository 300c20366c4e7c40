"""Turning a declared model into a `Structure`, or saying why it cannot be minibatched."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.transforms import ChainedTransform, _default_transform
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pm_vae import _compat
from pm_vae._graph import random
from pm_vae._graph.axes import data_inputs
from pm_vae._graph.walk import leaves, op_of, postorder
from pm_vae._model.declared import Container, Declared
from pm_vae._model.parameters import Parameters
from pm_vae._model.potentials import summands
from pm_vae._model.rows import find_rows
from pm_vae._model.structure import Deterministic, Input, Quantity, Site, Structure

_BITWISE = (ps.Invert, ps.AND, ps.OR, ps.XOR)


def coupled_rows(name: str, cause: str) -> ValueError:
    return ValueError(
        f"The rows of {name!r} depend on each other{cause}, so a minibatch would give a wrong "
        "answer. Make each row depend only on its own data and latent variables and on global "
        "variables; compute statistics of the data beforehand with NumPy, or use pm.sample."
    )


def _orient(rv: Variable, order: Sequence[int]) -> Variable | None:
    """`rv.transpose(order)` as a distribution, if the transposition can go into its parameters."""
    while isinstance(op_of(rv), DimShuffle) and rv.owner.op.is_transpose:
        order = [rv.owner.op.new_order[axis] for axis in order]
        rv = rv.owner.inputs[0]
    op = op_of(rv)
    if list(order) == sorted(order):
        return rv if random.is_random(op) else None
    if not isinstance(op, RandomVariable):
        return None
    n_batch = rv.ndim - op.ndim_supp
    batch = list(order[:n_batch])
    if sorted(batch) != list(range(n_batch)):
        return None
    rng, size, *params = rv.owner.inputs
    size = pt.stack([size[axis] for axis in batch]) if hasattr(size, "ndim") else size
    params = [p.transpose(*batch, *range(n_batch, p.ndim)) for p in params]
    return op.make_node(rng, size, *params).default_output()


class _Reader:
    def __init__(self, declared: Declared, parameters: Parameters) -> None:
        self.declared, self.model, self.shape = declared, declared.model, declared.reader.shape
        self.resize, dim = find_rows(declared)
        coords = {d: np.asarray(c) for d, c in self.model.coords.items() if c is not None}
        self.structure = Structure(
            self.resize.n_rows, dim or "row", coords, parameters, self.resize.axes.n_rows
        )
        self.structure.total_sizes = declared.total_sizes
        roots = [
            *declared.rvs.values(),
            *declared.observations.values(),
            *declared.potentials.values(),
            *(var for group in declared.extra.values() for var in group),
            *declared.deterministics.values(),
        ]
        self.variables = list(postorder(roots, data_inputs))

    def read(self) -> Structure:
        structure, declared = self.structure, self.declared
        self._replace_parameters()
        self._replace_data()
        placeholders = {name: self._replace_value(name) for name in declared.rvs}
        structure.sites = [self._site(name, *placeholders[name]) for name in declared.rvs]
        for name, potential in declared.potentials.items():
            structure.potentials += self._potential(name, potential)
        for name, group in declared.extra.items():
            structure.written_q[name] = [self._guide(name, v, placeholders[name][1]) for v in group]
        for name, var in declared.deterministics.items():
            order = self._order(var)
            value = self.resize([var])[0].transpose(order)
            couples_rows = self.resize.fault([var]) is not None
            quantity = self._describe(name, var, order)
            structure.deterministics.append(Deterministic(name, value, *quantity, couples_rows))
        structure.indices = list(self._indices())
        per_row = (var for var in self.variables if self.resize.row_axes(var))
        sizes = [math.prod(self.shape(var)) // self.resize.axes.n_rows for var in per_row]
        structure.width = max(sizes, default=1)
        return structure

    def _order(self, var: Variable, last: Sequence[int] = ()) -> list[int]:
        rows = self.resize.row_axes(var)[:1]
        order = rows + [axis for axis in range(var.ndim) if axis not in (*rows, *last)]
        return order + [axis for axis in last if axis not in rows]

    def _describe(
        self, name: str, var: Variable, order: Sequence[int]
    ) -> tuple[bool, tuple[int, ...], tuple[str, ...], tuple[str, ...]]:
        per_row = bool(self.resize.row_axes(var))
        given = self.declared.dims(name)
        dims = [
            (given[axis] if len(given) == var.ndim else None) or f"{name}_dim_{axis}"
            for axis in range(var.ndim)
        ]
        if per_row:
            dims[order[0]] = self.structure.row_dim
        own = order[per_row:]
        shape = tuple(self.shape(var)[axis] for axis in own)
        return per_row, shape, tuple(dims[axis] for axis in own), tuple(dims)

    def _replace_parameters(self) -> None:
        for parameter in self.structure.parameters:
            if self.resize.row_axes(parameter.origin):
                raise ValueError(
                    f"The point estimate {parameter.name!r} has one entry per row, so it cannot be "
                    "minibatched or applied to new rows. Make it a random variable."
                )
            self.resize.memo[parameter.origin] = parameter.variable

    def _replace_data(self) -> None:
        declared, structure = self.declared, self.structure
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
            values, axis = declared.reader.value(var), self.resize.row_axes(var)[0]
            if var.owner and not np.array_equal(values, self.resize.longer.value(var)):
                continue  # counts the rows, which `fault` reports
            first = np.take(values, [0], axis)
            twin = next((i for i in structure.inputs if np.array_equal(i.values, values)), None)
            if twin is not None:
                self.resize.memo[var] = self._as_declared(var, twin)
            elif np.all(values == first):
                self.resize.memo[var] = pt.broadcast_to(first, self.resize.shape(var))
            else:
                self._replace_input(var, Container(None, values))

    def _replace_fixed(self, var: Variable, container: Container) -> None:
        if container.batch_size or container.values is None:
            raise ValueError(
                f"{container.name or 'A minibatch'!r} is a placeholder or minibatch, but its rows "
                "are not the rows of the observed data. Pass it whole, as pm.Data."
            )
        values = self.declared.reader.values[var] = np.array(container.values)
        self.resize.longer.values.setdefault(var, values)
        self.resize.fixed.add(var)
        if container.name and container.name in self.model.named_vars:
            dims = self._describe(container.name, var, range(var.ndim))[3]
            self.structure.constant_data[container.name] = (dims, values)

    def _replace_input(self, var: Variable, container: Container) -> None:
        observers = [name for name, value in self.declared.observations.items() if value is var]
        keys = tuple(dict.fromkeys(filter(None, [container.name, *observers])))
        name = keys[0] if keys else f"array_{len(self.structure.inputs)}"
        labelled = next((key for key in keys if self.declared.dims(key)), (name, *keys)[-1])
        order = self._order(var)
        _, shape, dims, _ = self._describe(labelled, var, order)
        variable = pt.tensor(name, dtype="float64", shape=(None, *shape))
        item = Input(name, variable, shape, dims, container.values, keys, order[0])
        item.categories = container.categories
        self.structure.inputs.append(item)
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
        uses: list[Any] = []
        for var in self.variables:
            if isinstance(op_of(var), _BITWISE):
                uses += var.owner.inputs
            elif isinstance(op_of(var), _compat.GET_ITEM + _compat.SET_ITEM):
                uses += [i for i in _compat.indices(var.owner) if isinstance(i, Variable)]

        def whole_parents(var: Variable) -> list[Variable]:
            makes_whole = isinstance(op_of(var), ps.Cast | ps.LogicalComparison)
            return [] if makes_whole else data_inputs(var)

        return set(postorder(uses, whole_parents))

    def _replace_value(self, name: str) -> tuple[Variable, list[int]]:
        var, rv = self.declared.values[name], self.declared.rvs[name]
        positions = list(range(rv.ndim))
        while isinstance(op_of(rv), DimShuffle) and rv.owner.op.is_transpose:
            positions = [positions[rv.owner.op.new_order.index(a)] for a in range(rv.ndim)]
            rv = rv.owner.inputs[0]
        order = self._order(var, last=positions[rv.ndim - getattr(rv.owner.op, "ndim_supp", 0) :])
        per_row, shape, *_ = self._describe(name, var, order)
        whole = "float" not in var.dtype
        is_observed = name in self.declared.observations
        dtype = "int64" if whole and not is_observed else "float64"
        value = pt.tensor(name, dtype=dtype, shape=(None, *shape) if per_row else shape)
        declared = value.astype("int64") if whole else value
        in_order = order == sorted(order)
        self.resize.memo[var] = declared if in_order else declared.transpose(*np.argsort(order))
        return value, order

    def _template(self, name: str, var: Variable) -> Variable:
        fault = self.resize.fault([var])
        if fault is not None:
            sources = [self.declared.containers.get(v, v).name for v in leaves([fault])]
            names = [
                source
                for source in sources
                if source in self.model.named_vars
                and any(map(self.resize.row_axes, self._stand_ins(source)))
            ]
            through = f" of {', '.join(map(repr, names))}" if names else ""
            op = fault.owner.op if fault.owner else "its shape"
            raise coupled_rows(name, f" (through {op}{through})")
        (template,) = self.resize([var])
        for part in postorder([template]):
            op = op_of(part)
            nested = part.owner.inputs if part.owner else ()
            inner = next((op_of(x) for x in nested if random.is_random(op_of(x))), None)
            if inner and not (random.is_random(op) or getattr(op, "is_transpose", False)):
                user = next((v for v in postorder([template]) if _is_dropout(v)), part)
                raise ValueError(
                    f"{name!r} depends on random numbers ({inner}, used by {user.owner.op}) that "
                    "are not a variable of the model, so it has no density. Remove random layers "
                    "such as Dropout, or declare the noise as a named variable."
                )
        return template

    def _stand_ins(self, name: Any) -> list[Variable]:
        held = [var for var, c in self.declared.containers.items() if c.name == name]
        return held or [self.declared.values[name]]

    def _site(self, name: str, value: Variable, order: list[int]) -> Site:
        declared, original = self.declared, self.model[name]
        if name.endswith("_unobserved") and f"{name[:-11]}_observed" in declared.rvs:
            raise ValueError(
                f"PyMC has flattened {name[:-11]!r} because its observations hold NaN. Declare the "
                "model on complete rows, such as np.nan_to_num(x), and pass data=x to the fit."
            )
        rv = _orient(self._template(name, declared.rvs[name]), order)
        if rv is None:
            raise ValueError(
                f"{name!r} has its rows on axis {order[0]}, or is not a plain distribution. "
                "Declare it as a PyMC distribution with the rows first."
            )
        site = Site(name, value, *self._describe(name, declared.values[name], order), rv)
        if name in declared.observations:
            observed = self._template(name, declared.observations[name])
            site.observed = observed if order == sorted(order) else observed.transpose(order)
            return site
        with warnings.catch_warnings(action="ignore"):  # PyMC gave its advice with the model
            site.transform = _default_transform(rv.owner.op, rv)
        chosen = self.model.rvs_to_transforms[original]
        if chosen is not None and not hasattr(original.type, "dims"):
            site.truncated = isinstance(chosen, ChainedTransform) or (
                type(chosen) is not type(site.transform)
            )
            site.transform = chosen
        site.initval = self.model.rvs_to_initial_values.get(original)
        return site

    def _potential(self, name: str, potential: Variable) -> list[Quantity]:
        totals: dict[bool, Variable] = {}
        for part, factors in summands(potential, self.resize):
            per_row = bool(self.resize.row_axes(part))
            term = self._template(name, part).transpose(self._order(part))
            term = term.reshape((self.resize.n_rows, -1)).sum(axis=1) if per_row else term.sum()
            for factor in factors:
                term = term * self._template(name, factor)
            totals[per_row] = totals[per_row] + term if per_row in totals else term
        return [Quantity(name, term, per_row, (), (), ()) for per_row, term in totals.items()]

    def _guide(self, name: str, var: Variable, order: list[int]) -> Variable:
        template = self._template(f"local_rv[{name}]", var)
        if template.ndim != len(order):
            order = list(range(template.ndim))
        oriented = _orient(template, order)
        return template.transpose(order) if oriented is None else oriented

    def _indices(self) -> Any:
        inputs = {item.variable for item in self.structure.inputs}
        for var in self.variables:
            if not isinstance(op_of(var), _compat.GET_ITEM):
                continue
            entries = [entry for entry in _compat.indices(var.owner) if entry is not None]
            for entry, length in zip(entries, self.shape(var.owner.inputs[0])):
                if isinstance(entry, Variable) and entry in self.resize.memo:
                    index = self.resize.memo[entry]
                    free = {leaf for leaf in leaves([index]) if not isinstance(leaf, Constant)}
                    if free & inputs and free <= inputs | {self.resize.n_rows}:
                        yield index, length


def _is_dropout(var: Variable) -> bool:
    return "Dropout" in type(op_of(var)).__name__


def read(declared: Declared, parameters: Parameters) -> Structure:
    return _Reader(declared, parameters).read()
