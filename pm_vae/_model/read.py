"""Turning a declared model into a `Structure`, or saying why it cannot be minibatched."""

import math
import warnings
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import ChainedTransform, logodds
from pymc.logprob.transforms import Transform
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise

from pm_vae._base import private
from pm_vae._graph import masks, random
from pm_vae._graph.axes import Axis
from pm_vae._graph.orient import orient
from pm_vae._graph.resize import Resizer
from pm_vae._graph.stretch import Stretcher, Time, Unstretchable
from pm_vae._graph.walk import leaves, op_of, postorder, substitute
from pm_vae._model import broadcasting
from pm_vae._model.declared import Declared
from pm_vae._model.densities import robust
from pm_vae._model.gathers import bare
from pm_vae._model.groups import find_groups
from pm_vae._model.labelled import Lowered, is_labelled
from pm_vae._model.parameters import Parameters
from pm_vae._model.placeholders import Placeholders
from pm_vae._model.potentials import scale_by_hand, summands
from pm_vae._model.refusals import CoupledRows, Mistake, Refusal, blaming, coupled_rows
from pm_vae._model.rows import find_rows, local_names
from pm_vae._model.structure import Deterministic, Factor, Observations, Quantity, Site, Structure
from pm_vae._model.support import with_floor
from pm_vae._model.timing import as_series, time_of


class _Reader:
    def __init__(
        self,
        declared: Declared,
        parameters: Parameters,
        whole: bool = False,
        factor: Factor | None = None,
        stretched: tuple[Stretcher, str] | None = None,
    ) -> None:
        self.declared = declared
        self.model = declared.model
        observations: dict[Axis, Observations] = {}
        self.resize: Resizer
        dim: str | None
        if stretched:
            self.resize, dim = stretched
        elif factor is None:
            self.resize, dim = find_rows(declared, whole)
        else:
            self.resize, dim, observations = find_groups(declared, factor)
        self.shape = self.resize.lengths_of
        coords = {d: np.asarray(c) for d, c in self.model.coords.items() if c is not None}
        self.structure = Structure(
            self.resize.n_rows, dim or "row", coords, parameters, self.resize.axes.n_rows
        )
        self.structure.total_sizes = declared.total_sizes
        self.structure.factor = factor
        self.structure.observations = list(observations.values())
        self.placeholders = Placeholders(declared, self.resize, self.structure, observations)
        self._leaves = dict(self.resize.memo)

    def read(self) -> Structure:
        structure = self.structure
        declared = self.declared
        placeholders = self.placeholders
        for name, rv in declared.rvs.items():
            with blaming(name):
                structure.sites.append(self._site(name, *placeholders.values[name]))
                self._keep_checks(name, declared.densities.get(name, rv))
            structure.references[name] = partial(self._reference_density, name)
        for name, potential in declared.potentials.items():
            with blaming(name):
                broadcasting.check_potential(name, potential, declared.reader)
                scale = scale_by_hand(name, potential, self.resize, declared)
                structure.potentials += self._potential(name, potential, scale)
                self._keep_checks(name, potential)
            if scale is None:
                structure.references[name] = partial(self._reference, potential)
        for name, group in declared.extra.items():
            with blaming(f"local_rv[{name}]"):
                order = placeholders.values[name][1]
                structure.written_q[name] = [self._guide(name, var, order) for var in group]
        for name, var in declared.deterministics.items():
            with blaming(name):
                order = placeholders.order(var)
                value = self.resize([var])[0].transpose(order)
                couples_rows = self.resize.fault([var]) is not None
                quantity = placeholders.describe(name, var, order)
            derived = Deterministic(
                name, value, *quantity, couples_rows, within=placeholders.within(var)
            )
            structure.deterministics.append(derived)
        structure.indices = list(placeholders.indices())
        self._measure_widths()
        return structure

    def _measure_widths(self) -> None:
        """Note the most numbers that any variable holds for one row, and for one observation."""
        structure = self.structure
        for var in self.placeholders.variables:
            kind = self.resize.kind_of(var)
            if kind is None:
                continue
            size = math.prod(self.shape(var))
            structure.width = max(structure.width, size // structure.declared_rows)
            within = self.placeholders.within(var)
            if within:
                within.width = max(within.width, size // self.resize.axes.length(kind))

    def _reference(self, graph: Variable) -> Variable:
        """A declared graph on our placeholders, and otherwise as it is."""
        memo = {var: pt.constant(self.declared.reader.value(var)) for var in self.resize.fixed}
        dim_lengths = self.declared.dim_lengths
        if self.structure.row_dim in dim_lengths:
            memo[dim_lengths[self.structure.row_dim]] = self.resize.n_rows
        for axis in self.structure.observations:
            if axis.dim in dim_lengths:
                memo[dim_lengths[axis.dim]] = axis.length
        memo |= self._leaves
        entries = self.resize.axes.gathers.values()
        # PyMC may copy what lies between an index and its use, so the index is replaced too.
        memo |= {x: self.resize.index(x) for entry in entries for x in (bare(entry), entry)}
        for var in leaves([graph]):
            if var in self.declared.containers and var not in memo:
                # It only lends its shape, or is the length of a dim.
                is_length = var.ndim == 0 and var in self.declared.reader.values
                value = self.declared.reader.values[var] if is_length else 0
                memo[var] = pt.full(self.resize.shape(var), value, var.dtype)
        return substitute([graph], memo)[0]

    def _reference_density(self, name: str) -> Variable:
        rv = self.declared.rvs[name]
        order = self.placeholders.values[name][1]
        density = self._reference(random.undrawn(pm.logp(rv, self.declared.values[name])))
        if density.ndim == len(order):
            return density.transpose(order)
        return density if order == sorted(order) else density.sum()

    def _keep_checks(self, name: str, graph: Variable) -> None:
        """Keep the checks of the user's graph beside the templates, which have none."""
        for var in postorder([graph], self.resize.axes.parents):
            if isinstance(op_of(var), CheckAndRaise):
                conditions = var.owner.inputs[1:]
                self.resize.axes.add(conditions)
                read = [x for x in postorder(conditions, self.resize.axes.parents) if not x.owner]
                varying = [
                    x for x in read if not (isinstance(x, Constant) or x in self.resize.fixed)
                ]
                # Those without any are about shapes, which are ours to set.
                is_relevant = varying or isinstance(var.owner.op, CheckParameterValue)
                if is_relevant and all(x in self._leaves for x in varying):
                    self.structure.checks.append((name, var.owner.op(0, *self.resize(conditions))))

    def _template(self, name: str, var: Variable) -> Variable:
        fault = self.resize.fault([var])
        if fault is not None:
            sources = [self.declared.containers.get(v, v).name or "" for v in leaves([fault])]
            names = [
                source
                for source in sources
                if source in self.model.named_vars
                and any(map(self.resize.row_axes, self._stand_ins(source)))
            ]
            through = f" of {', '.join(map(repr, names))}" if names else ""
            error = coupled_rows(name, f" (through {_short_name(fault)}{through})")
            error.is_split = masks.is_subset(fault)
            raise error
        (template,) = self.resize([var])
        for part in postorder([template]):
            op = op_of(part)
            nested = part.owner.inputs if part.owner else ()
            inner = next((op_of(x) for x in nested if random.is_random(op_of(x))), None)
            if inner and not (random.is_random(op) or getattr(op, "is_transpose", False)):
                user = next((v for v in postorder([template]) if _is_dropout(v)), part)
                raise Mistake(
                    f"{name!r} depends on random numbers (used by {_short_name(user)}) that are "
                    "not a variable of the model, so it has no density. Remove random layers "
                    "such as Dropout, or declare the noise as a named variable."
                )
        return template

    def _stand_ins(self, name: str) -> list[Variable]:
        held = [var for var, c in self.declared.containers.items() if c.name == name]
        return held or [self.declared.values[name]]

    def _site(self, name: str, value: Variable, order: list[int]) -> Site:
        declared = self.declared
        original = self.model[name]
        stem = name.removesuffix("_unobserved")
        if stem != name and f"{stem}_observed" in declared.rvs:
            raise Refusal(
                f"{stem!r} holds NaN, so PyMC has flattened it. Declare the "
                "model on complete rows, such as np.nan_to_num(x), and pass data=x to the fit."
            )
        if name in declared.observations:
            graphs = (declared.rvs[name], declared.observations[name])
            broadcasting.check_likelihood(name, *graphs, declared.reader)
        rv = orient(self._template(name, declared.rvs[name]), order)
        if rv is None:
            raise Refusal(
                f"{name!r} has its rows on axis {order[0]}, or is not a plain distribution. "
                "Declare it as a PyMC distribution with the rows first."
            )
        site = Site(
            name, value, *self.placeholders.describe(name, declared.values[name], order), rv
        )
        site.within = self.placeholders.within(declared.values[name])
        if site.within and name not in declared.observations:
            raise Refusal(
                f"{name!r} has one entry per observation, but the local variables of a grouped fit "
                "have one per group. Leave out group, so that each observation is a row."
            )
        if name in declared.densities:
            site.own_density = self._own_density(name)
        if name in declared.observations:
            observed = self._template(name, declared.observations[name])
            site.observed = observed if order == sorted(order) else observed.transpose(order)
            return site
        with warnings.catch_warnings(action="ignore"):  # PyMC gave its advice with the model
            site.transform = private.default_transform(rv)
        chosen = self.model.rvs_to_transforms[original]
        if chosen is not None and not is_labelled(original):
            site.truncated = isinstance(chosen, ChainedTransform) or (
                type(chosen) is not type(site.transform)
            )
            site.transform = chosen
        elif chosen is not None:
            site.truncated = chosen.name != getattr(site.transform, "name", None)
            if site.truncated or chosen.name == "interval":
                site.transform = Lowered(chosen, [original.type.dims[axis] for axis in order])
        if site.transform is None and not site.discrete:
            site.transform = _lacking_transform(site)
        site.initval = self.model.rvs_to_initial_values.get(original)
        if not isinstance(site.initval, str | Variable | None) and order != sorted(order):
            shape = declared.reader.shape(declared.values[name])
            site.initval = np.broadcast_to(site.initval, shape)
            site.initval = site.initval.transpose(order)
        site.rv, site.ruled_out = with_floor(rv, [item.variable for item in self.structure.inputs])
        return site

    def _own_density(self, name: str) -> Variable | None:
        """The user's logp by row, if it sums over the rows or holds an array with rows."""
        density = self.declared.densities[name]
        rows = self.resize.row_axes
        if not rows(self.declared.values[name]):
            return None
        if rows(density):
            if any(isinstance(leaf, Constant) and rows(leaf) for leaf in leaves([density])):
                return robust(
                    self._template(name, density).transpose(self.placeholders.order(density))
                )
            return None
        own = self.placeholders.within(self.declared.values[name])
        parts = self._potential(name, density, None, own)
        self.structure.potentials += [part for part in parts if not part.per_row]
        return next((part.value for part in parts if part.per_row), None)

    def _potential(
        self, name: str, potential: Variable, scale: float | None, kept: Observations | None = None
    ) -> list[Quantity]:
        """A potential as a term for each row, a global term, or both.

        `scale` is the factor by which the user has made a minibatch stand for all rows.
        Observations are summed for each row, but for those of the axis `kept`.
        """
        totals: dict[bool, Variable] = {}
        for part, factors in summands(potential, self.resize):
            per_row = bool(self.resize.row_axes(part))
            term = robust(self._template(name, part)).transpose(self.placeholders.order(part))
            length = self.resize.length(part)
            within = self.placeholders.within(part)
            term = term.reshape((length, -1)).sum(axis=1) if per_row else term.sum()
            if within is not None and within is not kept:
                term = within.summed(term)
            for factor in factors:
                if scale and self.resize.is_fixed(factor):
                    term = term * self.declared.reader.value(factor)
                else:
                    term = term * self._template(name, factor)
            if per_row and scale:
                term = term / scale
            totals[per_row] = totals[per_row] + term if per_row in totals else term
        return [Quantity(name, term, per_row, (), (), ()) for per_row, term in totals.items()]

    def _guide(self, name: str, var: Variable, order: list[int]) -> Variable:
        template = self._template(f"local_rv[{name}]", var)
        if template.ndim != len(order):
            order = list(range(template.ndim))
        oriented = orient(template, order)
        return template.transpose(order) if oriented is None else oriented


def _lacking_transform(site: Site) -> Transform | None:
    """The transform for a prior that PyMC gives none, if a Gaussian q would leave its support."""
    op = op_of(site.rv)
    if isinstance(op, pm.Wishart):
        raise Refusal(
            f"{site.name!r} is a Wishart without a transform, so q would draw matrices that are "
            "not positive definite. Use pm.LKJCholeskyCov."
        )
    if isinstance(op, (pm.Censored, private.HurdleRV)):
        raise Refusal(
            f"{site.name!r} has mass on single points, which a continuous q lacks. Build it from "
            "a continuous variable, with pm.math.clip or a Bernoulli switch."
        )
    return logodds if site.distribution == "LogitNormal" else None


def _is_dropout(var: Variable) -> bool:
    return "Dropout" in type(op_of(var)).__name__


def _short_name(var: Variable) -> str:
    op = op_of(var)
    if random.is_random(op):
        return private.print_name(op, "a distribution")
    return type(getattr(op, "core_op", op)).__name__ if var.owner else "the number of rows"


def read_grouped(declared: Declared, parameters: Parameters, factor: Factor) -> Structure:
    return _Reader(declared, parameters, factor=factor).read()


def _with_steps(declared: Declared, like: Structure, time: Time, n_steps: int) -> Structure:
    """The model that `like` was read from, with another number of steps."""
    for name, var in declared.values.items():
        if time.axes_of(var) and not time.resizer.row_axes(var):
            raise Unstretchable(f"{name!r} has an entry for each of its {time.n_steps} steps")
    for p in like.parameters:
        if time.axes_of(p.origin):
            raise Unstretchable(f"{p.name!r} has an entry for each of its {time.n_steps} steps")
    reader = _Reader(declared, like.parameters, stretched=(Stretcher(time, n_steps), like.row_dim))
    read_again = partial(_with_steps, declared, like, time)
    return as_series(reader.read(), reader.placeholders, time, read_again)


def read(declared: Declared, parameters: Parameters) -> Structure:
    """The model by rows; or whole, if they depend on each other and no encoder is lost by it."""
    reader = _Reader(declared, parameters)
    try:
        structure = reader.read()
    except CoupledRows as error:
        has_locals = local_names(declared, reader.resize) and not error.is_split
        if has_locals or declared.extra or not declared.holds_all_data():
            raise
        structure = _Reader(declared, parameters, whole=True).read()
        structure.whole_because = error.reason
        return structure
    time = time_of(structure, reader.placeholders) if declared.may_be_series else None
    if time is None:
        return structure
    read_again = partial(_with_steps, declared, structure, time)
    return as_series(structure, reader.placeholders, time, read_again)
