"""From a user's model and data to a `Problem`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from pm_vae._base.limits import require_room_for
from pm_vae._base.types import DataLike, TableLike
from pm_vae._data.arrow import opened
from pm_vae._data.binding import bind, column_labels
from pm_vae._data.dataset import Dataset
from pm_vae._data.extent import warn_of_empty_columns
from pm_vae._data.rows import Split
from pm_vae._data.sample import sample
from pm_vae._model.counts import list_counts
from pm_vae._model.declared import Declared
from pm_vae._model.grouping import read_model
from pm_vae._model.parameters import Parameters, first_weights
from pm_vae._model.refusals import Refusal
from pm_vae._model.rejoin import rejoined
from pm_vae._model.structure import Factor, Structure
from pm_vae._model.support import support_of
from pm_vae._model.twins import completable, completed
from pm_vae._problem import scaling, shears, start
from pm_vae._problem.biases import output_biases
from pm_vae._problem.checks import require_sound
from pm_vae._problem.offsets import centred_on_data
from pm_vae._problem.problem import Problem
from pm_vae._problem.split import split
from pm_vae._problem.start import Given
from pm_vae._runners.base import Runner

# A local variable must fit in memory for at least this many rows.
_FEWEST_ROWS_IN_MEMORY = 8


@dataclass(frozen=True)
class Source:
    """What the user has passed about the model and its rows, none of which a file can hold."""

    model: pm.Model
    data: DataLike | None = None
    validation: DataLike | float | None = None
    group: str | Factor | None = None
    start: Given = field(default_factory=dict)
    more_obj_params: Sequence[Variable] = ()
    more_replacements: Mapping[Variable, TableLike] = field(default_factory=dict)
    # From `local_rv`: the graphs of each hand-written q, and all the variables that it names.
    written_q: Mapping[str, Sequence[Variable]] = field(default_factory=dict)
    local_names: Collection[str] = ()
    # The variables for which the model itself has chosen a q.
    with_own_q: Collection[str] = ()
    # Whether bounded counts are read as categories, which only the marginal method can use.
    lists_counts: bool = False

    def __post_init__(self) -> None:
        # Opened once, so that each column is decoded once.
        object.__setattr__(self, "data", opened(self.data))

    def shape_of_data(self, names: Sequence[str]) -> tuple[int, ...] | None:
        """The shape of what `data` holds under any of these names."""
        if not isinstance(self.data, Mapping):
            return None if self.data is None else np.shape(self.data)
        given = {getattr(key, "name", key): values for key, values in self.data.items()}
        return next((np.shape(given[name]) for name in names if name in given), None)


def _require_supported_latents(structure: Structure, local_names: Collection[str]) -> None:
    for site in structure.latents:
        shape = (_FEWEST_ROWS_IN_MEMORY, *site.shape) if site.per_row else site.shape
        require_room_for(site.name, shape)
        if not site.per_row and site.name in local_names:
            raise ValueError(
                f"{site.name!r} is in local_rv but does not have one entry per data row. Give it "
                "the rows as its first axis, or leave it out to fit it as a global variable."
            )
        is_simple = site.per_row and support_of(site.rv).kind in ("binary", "categories")
        if site.discrete and not is_simple:
            raise Refusal(
                f"{site.name!r} is a discrete {'local' if site.per_row else 'global'} variable "
                f"({site.distribution}). Only local Bernoulli and Categorical variables can be "
                "fitted; marginalize it, for example with pm.Mixture, or use pv.sample."
            )
        if getattr(site.transform, "name", None) == "circular":
            raise Refusal(
                f"{site.name!r} is circular, and a Gaussian q has no density on the circle. Use "
                "default_transform=pm.distributions.transforms.Interval(-np.pi, np.pi)."
            )


def read_structure(
    source: Source, advises_groups: bool = True, may_be_series: bool = True
) -> Structure:
    """With `advises_groups`, a model that could be grouped and is not gets a warning."""
    parameters = Parameters(source.more_obj_params)
    declared = Declared(
        rejoined(source.model),
        source.written_q,
        source.more_replacements,
        parameters,
        source.shape_of_data,
        may_be_series,
    )
    structure = read_model(declared, parameters, source.group, source.local_names, advises_groups)
    if source.lists_counts:
        list_counts(structure, declared)
    _require_supported_latents(structure, source.local_names)
    return structure


def with_twins(structure: Structure, source: Source, holed: Collection[str]) -> Structure:
    """The structure with a twin for each input in `holed`, and each observed variable with a q."""
    inputs = [item for item in structure.inputs if item.name in holed]
    for site in structure.observed:
        if site.name in (*source.local_names, *source.with_own_q):
            own = [item for item in structure.inputs if item.variable is site.observed]
            if not completable(structure, own):
                raise ValueError(
                    f"{site.name!r} in local_rv is not a free variable of the model, nor an "
                    "observed one that others depend on and that could be missing. Leave it out."
                )
            inputs += own
    return completed(structure, completable(structure, inputs))


def _dataset(source: Source, structure: Structure) -> Dataset:
    if structure.whole_because and not (source.data is None and source.validation is None):
        raise ValueError(
            f"The model can only be fitted whole, since {structure.whole_because}. Leave out data "
            "and validation."
        )
    dataset = bind(structure, source.data, structure.fit_inputs)
    for name, size in structure.total_sizes.items():
        length = dataset.length(next(x.within for x in structure.sites if x.name == name))
        if size != length:
            raise ValueError(
                f"{name!r} has total_size={size}, but the data has {length} rows. Remove "
                "total_size: the fit counts the rows itself."
            )
    return dataset


def read_rows(
    source: Source, structure: Structure, seed: int, runner: Runner
) -> tuple[Structure, Split]:
    """The checked rows, and the structure with the labels that they give to its columns."""
    dataset = _dataset(source, structure)
    structure = replace(structure, coords=structure.coords | column_labels(dataset, structure))
    return structure, split(structure, dataset, source.validation, seed, runner)


def _with_columns_of(earlier: Structure, structure: Structure) -> Structure:
    """The earlier labels go to the columns that the model leaves without, so that data aligns."""
    labels = {
        dim: earlier.coords[dim]
        for item in structure.inputs
        for dim, length in zip(item.dims, item.shape)
        if len(earlier.coords.get(dim, ())) == length
    }
    return replace(structure, coords=labels | structure.coords)


def read_problem(source: Source, seed: int, runner: Runner, earlier: Problem | None) -> Problem:
    """Read the model and its rows, check them, and find their start.

    The problem of an `earlier` fit lends its columns' labels, and which inputs may be missing.
    """
    structure = read_structure(source, may_be_series=not earlier or bool(earlier.structure.series))
    if earlier:
        structure = _with_columns_of(earlier.structure, structure)
    structure, rows = read_rows(source, structure, seed, runner)
    masked_before = {item.name for item in earlier.masked} if earlier else set()
    holed = rows.given.missing | (rows.validation or rows.given).missing
    structure = with_twins(structure, source, masked_before | {item.name for item in holed})
    masked = {*rows.given.missing, *structure.twins}
    masked |= {item for item in structure.inputs if item.name in masked_before}

    start.require_globals(structure, source.start)
    examples = sample(rows.train.dataset)
    weights = first_weights(structure.parameters, seed) | output_biases(structure, examples)
    weights = shears.standardized(weights, shears.of_layers(structure, examples))
    starts = start.at_priors(structure, examples, weights, source.start)
    require_sound(structure, examples, weights, starts)
    starts = centred_on_data(structure, examples, weights, starts, source.start)
    if not (weights or structure.latents):
        raise ValueError(
            "The model has nothing to fit. Give it a free variable, or a point estimate made with "
            "pv.param."
        )
    warn_of_empty_columns(structure, rows.train, examples)
    units = replace(scaling.of_inputs(structure, examples), variables=starts)
    return Problem(
        source.model, structure, rows, len(rows.train), frozenset(masked), examples, units, weights
    )
