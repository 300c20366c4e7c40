"""What a model is made of, as graphs that hold for any number of rows.

These graphs are templates: their leaves are placeholders for the inputs, for the values of random
variables and for the number of rows. Rows always run along the first axis. Where
the rows are groups, some graphs have the groups' observations there instead.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import private
from pm_vae._base.cache import Cache
from pm_vae._base.types import TableLike
from pm_vae._graph.walk import leaves
from pm_vae._model.chain import Chain, chain_of
from pm_vae._model.densities import log_density
from pm_vae._model.networks import network_weights
from pm_vae._model.parameters import Parameter, Parameters


@dataclass(eq=False)
class Input:
    """An array with one entry per row. `shape` and `dims` leave out the rows."""

    name: str
    variable: Variable
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    values: Any
    # The keys that `data=` accepts for it: none for an array written straight into the graph.
    keys: tuple[str, ...]
    # Where the rows are in the user's array.
    axis: int = 0
    # Used as an index or a flag, so its values must be whole.
    whole: bool = False
    # The labels that the user's data holds in place of 0, 1, 2, ...
    categories: Any = None
    # The model also holds a plain array with its values, which new data replaces too.
    has_twin: bool = False
    # Where it has one entry per observation of a group, rather than per row.
    within: "Observations | None" = None
    # The column of a frame, or the layer of an AnnData, that holds it in new data.
    source: str | None = None
    # What makes numbers of the user's data, where that holds times.
    convert: Callable[[TableLike], TableLike] | None = None
    # Where the rows are series: the axis of their steps, with the rows first, or 0 for none.
    time_axis: int = 0

    @property
    def is_index(self) -> bool:
        return self.within is not None and self.within.index is self


class Factor(NamedTuple):
    """What groups a model: an axis of one of its free variables."""

    variable: str
    axis: int


@dataclass(eq=False)
class Observations:
    """An axis of long data, each of whose entries belongs to one row.

    In a batch, `index` holds the position of each one's row. One that only fills the batch up
    holds -1 less that position, and counts for nothing.
    """

    dim: str
    index: Input
    n_rows: Variable
    # The most numbers that any variable holds for one observation.
    width: int = 1

    @cached_property
    def length(self) -> Variable:
        return self.index.variable.shape[0]

    @cached_property
    def owners(self) -> Variable:
        index = self.index.variable
        return pt.maximum(index, -1 - index).astype("int64")

    def summed(self, x: Variable) -> Variable:
        """Each row's sum over its observations."""
        is_real = pt.shape_padright(self.index.variable >= 0, x.ndim - 1)
        zeros = pt.zeros((self.n_rows, *x.type.shape[1:]))
        return pt.inc_subtensor(zeros[self.owners], pt.switch(is_real, x, 0.0))

    def total(self, term: Variable) -> Variable:
        """Each row's sum over all the elements of its observations."""
        return self.summed(term.reshape((self.length, -1)).sum(axis=1) if term.ndim > 1 else term)


@dataclass(eq=False)
class Quantity:
    """Something with a name and a shape. Where `per_row`, `shape` and `dims` leave out the rows."""

    name: str
    value: Variable
    per_row: bool
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    # All its dimensions, in the user's order.
    user_dims: tuple[str, ...]
    # As for an input.
    within: Observations | None = field(default=None, kw_only=True)
    time_axis: int = field(default=0, kw_only=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        """Its name in options and results."""
        return self.name


@dataclass(eq=False)
class Deterministic(Quantity):
    couples_rows: bool


@dataclass(eq=False)
class Site(Quantity):
    """A random variable: `rv` is its distribution, `value` the placeholder for its value."""

    rv: Variable
    transform: Any = None
    # A transform that is not the default one, such as an ordering, cuts off part of the prior.
    truncated: bool = False
    initval: Any = None
    observed: Variable | None = None
    # For a discrete prior with zeros: logits that are far from 0 for the outcomes without mass.
    ruled_out: Variable | None = None
    # The user's logp, where it has to be taken apart to hold for any number of rows.
    own_density: Variable | None = None
    # For a twin: the name of the observed variable that it completes, and the input of that.
    completes: str | None = None
    data: Variable = None

    @property
    def label(self) -> str:
        return self.completes or self.name

    @property
    def discrete(self) -> bool:
        return "float" not in self.rv.dtype

    @property
    def distribution(self) -> str:
        op = self.rv.owner.op
        return private.print_name(op, op.name)

    @cached_property
    def chain(self) -> Chain | None:
        found = chain_of(self.rv, self.shape) if self.time_axis and self.observed is None else None
        return found if found and found.axis == self.time_axis else None

    @cached_property
    def log_density(self) -> Variable:
        if self.own_density is not None:
            return self.own_density
        # Data is checked against the support when it is read.
        is_data = self.observed is not None and self.observed.owner is None
        return log_density(self.rv, self.value, in_support=is_data)


class Series(NamedTuple):
    """The rows of a model with a chain in each."""

    n_steps: int
    # How many steps back any term reads a local variable.
    reach: int
    # It reads the same model with another number of steps, and without twins.
    read: Callable[[int], "Structure"]
    # What has been read so, and what has been found out by it.
    known: Cache


@dataclass(eq=False)
class Structure:
    n_rows: Variable
    row_dim: str
    coords: dict[str, np.ndarray]
    parameters: Parameters
    declared_rows: int
    inputs: list[Input] = field(default_factory=list)
    # Parents come first.
    sites: list[Site] = field(default_factory=list)
    # A potential may have a part for each row and a global part, under one name.
    potentials: list[Quantity] = field(default_factory=list)
    deterministics: list[Deterministic] = field(default_factory=list)
    # Hand-written q, by the name of its variable.
    written_q: dict[str, list[Variable]] = field(default_factory=dict)
    # Indices made from inputs, each with the length of the axis that it indexes.
    indices: list[tuple[Variable, int]] = field(default_factory=list)
    constant_data: dict[str, tuple[tuple[str, ...], np.ndarray]] = field(default_factory=dict)
    total_sizes: dict[str, int] = field(default_factory=dict)
    batch_size: int | None = None
    # The most numbers that any variable holds for one row.
    width: int = 1
    # PyMC's checks inside parameters and potentials, by the variable that they belong to.
    checks: list[tuple[str, Variable]] = field(default_factory=list)
    # For each term, what builds PyMC's graph of it as declared, on our placeholders.
    references: dict[str, Callable[[], Variable]] = field(default_factory=dict)
    # For a model that is fitted whole, with only global variables: why it has no rows.
    whole_because: str | None = None
    # Where the rows are groups: by what, under which name, and the axes of their observations.
    factor: Factor | None = None
    group: str | None = None
    observations: list[Observations] = field(default_factory=list)
    # The local variables that complete partly observed inputs, in the order in which q draws them.
    twins: dict[Input, Site] = field(default_factory=dict)
    # The structure without them, where there are any.
    as_declared: "Structure | None" = None
    series: Series | None = None

    @property
    def n_steps(self) -> int:
        """The length of a series, padding included. Any other row counts as one step."""
        return self.series.n_steps if self.series else 1

    @property
    def latents(self) -> list[Site]:
        return [site for site in self.sites if site.observed is None]

    @property
    def locals(self) -> list[Site]:
        return [site for site in self.latents if site.per_row]

    @property
    def declared_locals(self) -> list[Site]:
        return [site for site in self.locals if not site.completes]

    @property
    def continuous_locals(self) -> list[Site]:
        return [site for site in self.locals if not site.discrete]

    @property
    def discrete_locals(self) -> list[Site]:
        return [site for site in self.locals if site.discrete]

    def local_parents(self, site: Site) -> list[Site]:
        """What a q is given by default. A twin is drawn first, and encoders read it as data."""
        parents = [] if site.completes else self.sites_of([site.rv])
        return [x for x in parents if x in self.declared_locals]

    def twin_of(self, site: Site) -> Site | None:
        return next((x for x in self.twins.values() if x.completes == site.name), None)

    @property
    def globals(self) -> list[Site]:
        return [site for site in self.latents if not site.per_row]

    @property
    def observed(self) -> list[Site]:
        return [site for site in self.sites if site.observed is not None]

    def inputs_of(self, graphs: Iterable[Variable]) -> list[Input]:
        used = set(leaves(graphs))
        return [item for item in self.inputs if item.variable in used]

    def sites_of(self, graphs: Iterable[Variable]) -> list[Site]:
        used = set(leaves(graphs))
        return [site for site in self.sites if site.value in used]

    @property
    def joint_density(self) -> list[Variable]:
        return (
            [site.rv for site in self.sites]
            + [site.own_density for site in self.sites if site.own_density is not None]
            + [site.observed for site in self.observed]
            + [potential.value for potential in self.potentials]
        )

    @cached_property
    def used_parameters(self) -> list[Parameter]:
        """The point estimates and weights of the joint density, without those of a q."""
        used = set(leaves(self.joint_density))
        return [p for p in self.parameters if p.variable in used]

    @cached_property
    def network_weights(self) -> list[Parameter]:
        """Those of `used_parameters` that belong to a network, which has a hidden layer."""
        transitions = [site.chain.transition.graph for site in self.locals if site.chain]
        return network_weights(self.used_parameters, self.joint_density + transitions)

    @property
    def has_network(self) -> bool:
        return bool(self.network_weights)

    @property
    def plain_parameters(self) -> list[Parameter]:
        """Those of `used_parameters` that belong to no network."""
        return [p for p in self.used_parameters if p not in self.network_weights]

    @cached_property
    def model_inputs(self) -> list[Input]:
        """The inputs that the joint density reads."""
        return self.inputs_of(self.joint_density + [x.index.variable for x in self.observations])

    @cached_property
    def fit_inputs(self) -> list[Input]:
        """The inputs that the joint density or a hand-written q reads."""
        guided = self.inputs_of(graph for graphs in self.written_q.values() for graph in graphs)
        return [item for item in self.inputs if item in self.model_inputs or item in guided]

    @cached_property
    def within(self) -> dict[object, Observations]:
        """The axis of each input and variable that is by observation, and of its placeholder."""
        found: dict[object, Observations] = {}
        for item in self.inputs:
            if item.within:
                found[item] = found[item.variable] = item.within
        for site in self.sites:
            if site.within:
                found[site] = found[site.value] = site.within
        return found

    def shape_of(self, quantity: Quantity) -> tuple[Variable | int, ...]:
        """The whole shape of a template with rows or observations."""
        return (quantity.within.length if quantity.within else self.n_rows, *quantity.shape)

    def observers(self, item: Input) -> list[Site]:
        """The variables whose observations are exactly this input."""
        return [site for site in self.observed if site.observed is item.variable]
