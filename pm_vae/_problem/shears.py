"""The standard units of the weights that multiply raw covariates, such as birth years and incomes.

A step in these units is the step that the model would take on centred and scaled covariates. The
model, and its weights' meaning, stay as they were written.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum

from pm_vae._data.batch import Batch, count
from pm_vae._data.sample import moments
from pm_vae._graph import stable
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder
from pm_vae._model.parameters import Fixed, Parameter
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.offsets import chains_above
from pm_vae._problem.points import Point, as_declared
from pm_vae._problem.rawness import RAW, is_matrix_product, raw_columns, raw_covariates

Unknown = Site | Parameter


class Shear(NamedTuple):
    """Slopes that move in units of their covariates, and the intercepts that make up for that."""

    slopes: Unknown
    # One for each input of a layer, or else for each slope.
    units: np.ndarray
    # For each intercept, the centre of the covariates by (unit, entry of the intercept). A last
    # axis of 1 moves all its entries alike, or those of a layer each with its own output.
    centres: Mapping[Unknown, np.ndarray]


def _scale(values: np.ndarray, is_centred: bool) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the unit of each column, which are 0 and 1 unless it is raw."""
    centre, spread = moments(np.where(np.isinf(values), np.nan, values))
    is_raw = raw_columns(values)
    is_moved = is_raw & is_centred & (spread > 1e-12 * np.abs(centre))
    unit = np.where(is_moved, spread, np.hypot(centre, spread))
    return np.where(is_moved, centre, 0), np.where(is_raw, unit, 1)


def _at_zero(structure: Structure, sample: Batch) -> dict[Variable, np.ndarray]:
    """The rows, with every unknown at zero. Linear terms are the same at any other point."""
    n_rows = min(count(sample), max(RAW.fewest_rows, RAW.numbers // structure.width))
    zeros = {p.name: np.zeros(p.shape) for p in structure.parameters}
    point = Point(structure, sample, zeros, n_rows)
    for site in structure.sites:
        point.put(site, 0 if site.observed is None else point.value(site.observed))
    return {var: x for var, x in point.values.items() if var.owner is None}


def _linear_in(graph: Variable, unknowns: Collection[Variable]) -> set[Variable]:
    """The unknowns that reach `graph` through sums, and through products with data alone."""
    if graph in unknowns:
        return {graph}
    op, operands = op_of(graph), inputs_of(graph)
    if isinstance(op, ps.Mul | ps.TrueDiv) or is_matrix_product(graph):
        reading = [x for x in operands if not set(leaves([x])).isdisjoint(unknowns)]
        is_divisor = isinstance(op, ps.TrueDiv) and reading == operands[1:]
        operands = reading if len(reading) == 1 and not is_divisor else []
    elif stable.is_rearranged(graph) or isinstance(op, Sum):
        operands = operands[:1]
    elif not isinstance(op, ps.Add | ps.Sub | ps.Neg):
        return set()
    return {var for operand in operands for var in _linear_in(operand, unknowns)}


def _predictors(graphs: Sequence[Variable], raw: Collection[Variable]) -> Iterator[Variable]:
    """The sums and products of raw covariates, each as far as it goes before any other function."""
    linear = set(raw)
    for var in postorder(graphs):
        op, read = op_of(var), [x for x in inputs_of(var) if x in linear]
        is_arithmetic = isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Mul | ps.TrueDiv | Sum)
        is_of_data = isinstance(op, ps.Pow | ps.Sqr) and set(leaves(read)) <= set(raw)
        if not read or "float" not in getattr(var, "dtype", "") + read[0].dtype:
            continue
        if is_arithmetic or is_of_data or is_matrix_product(var) or stable.is_rearranged(var):
            linear.add(var)
        else:
            yield from read
    yield from (graph for graph in graphs if graph in linear)


def _of_layers(
    structure: Structure,
    graphs: Sequence[Variable],
    raw: Collection[Variable],
    known: Mapping[Variable, np.ndarray],
    held: Collection[Unknown],
) -> Iterator[Shear]:
    own = [p for p in structure.parameters if p.declaration.role != "value"]
    weights = {p.variable: p for p in (*own, *structure.network_weights)}
    nodes = list(postorder(graphs))
    for var in filter(is_matrix_product, nodes):
        inputs, matrix = inputs_of(var)
        read = set(leaves([inputs]))
        if matrix not in weights or matrix.ndim != 2 or read & set(weights) or not read & set(raw):
            continue
        sums = [x for x in nodes if isinstance(op_of(x), ps.Add) and var in inputs_of(x)]
        others = leaves(y for x in sums for y in inputs_of(x) if y is not var)
        biases = [weights[x] for x in others if x in weights and x.ndim == 1]
        biases = [p for p in biases if p.shape == matrix.type.shape[1:] and p not in held][:1]
        values = Interpreter(known).value(inputs)
        centre, unit = _scale(values.reshape(-1, values.shape[-1]), bool(biases))
        yield Shear(weights[matrix], unit, dict.fromkeys(biases, centre[:, None]))


def _variable(unknown: Unknown) -> Variable:
    return unknown.value if isinstance(unknown, Site) else unknown.variable


def _columns(
    predictor: Variable, unknown: Unknown, known: Mapping[Variable, np.ndarray]
) -> np.ndarray:
    """The design by (entry of the unknown, of the predictor), or its sum over a large unknown."""
    size, start = math.prod(unknown.shape), Interpreter(known).value(predictor)
    moves = np.eye(size) if size <= RAW.most_slopes else np.ones((1, size))
    moved = ({**known, _variable(unknown): x.reshape(unknown.shape)} for x in moves)
    return np.array([np.ravel(Interpreter(x).value(predictor) - start) for x in moved])


def _intercept(
    column: np.ndarray, designs: Mapping[Unknown, np.ndarray]
) -> tuple[Unknown, int | None, np.ndarray] | None:
    """An entry of an unknown, or all of one, that is 1 wherever the column is not 0, and where."""
    found = []
    for unknown, design in designs.items():
        entries = enumerate(design) if len(design) == math.prod(unknown.shape) else ()
        for entry, other in (*entries, (None, design.sum(axis=0))):
            where = np.isclose(other, 1)
            if np.all(where | np.isclose(other, 0)) and where[column != 0].all():
                found.append((unknown, entry, where))
    # The narrowest: a group's own intercept for its slope, and a treatment for its interaction.
    return min(found, key=lambda x: (x[2].sum(), x[1] is None), default=None)


def _of_predictor(
    designs: Mapping[Unknown, np.ndarray],
    movable: Mapping[Variable, Site],
    held: Collection[Unknown],
) -> Iterator[Shear]:
    intercepts = {x: design for x, design in designs.items() if x not in held}
    for unknown, design in designs.items():
        units = np.ones(len(design))
        centres: dict[Unknown, np.ndarray] = {}
        for i, column in enumerate(design):
            if not raw_columns(column[column != 0, None]).any():
                continue
            found = _intercept(column, intercepts) if len(design) == _size(unknown) else None
            where = column != 0 if found is None else found[2]
            (centre,), (units[i],) = _scale(column[where, None], found is not None)
            if found is None:
                continue
            target, entry, _ = found
            width = _size(target) if len(designs[target]) > 1 else 1
            table = centres.setdefault(target, np.zeros((len(design), width)))
            table[i, slice(None) if entry is None else entry] = centre
            # The mean of intercepts that all move must move with them.
            if entry is None and isinstance(target, Site):
                for parent in next(chains_above(target, movable), []):
                    centres.setdefault(parent, np.zeros((len(design), 1)))[i] = centre
        if np.any(units != 1):
            yield Shear(unknown, np.resize(units, _size(unknown)), centres)


def _size(unknown: Unknown) -> int:
    return math.prod(unknown.shape)


def _graphs(structure: Structure) -> list[Variable]:
    written = [graph for graphs in structure.written_q.values() for graph in graphs]
    potentials = [potential.value for potential in structure.potentials]
    return [*(site.rv for site in structure.sites), *potentials, *written]


def of_layers(structure: Structure, sample: Batch, held: Collection[Unknown] = ()) -> list[Shear]:
    """Those of the layers that read raw covariates. No bias in `held` makes up for a weight."""
    structure, sample = as_declared(structure, sample)
    raw = raw_covariates(structure, sample)
    if not raw:
        return []
    found = _of_layers(structure, _graphs(structure), raw, _at_zero(structure, sample), held)
    return list({shear.slopes: shear for shear in found}.values())


def of_slopes(structure: Structure, sample: Batch, held: Collection[Unknown] = ()) -> list[Shear]:
    """Those of the global values, without a transform, that are slopes in a linear predictor."""
    structure, sample = as_declared(structure, sample)
    raw = raw_covariates(structure, sample)
    if not raw:
        return []
    known = _at_zero(structure, sample)
    sites = {site.value: site for site in structure.globals if site.transform is None}
    plain = [p for p in structure.plain_parameters if p.declaration.role == "value"]
    free: dict[Variable, Unknown] = {p.variable: p for p in plain if not p.declaration.transform}
    free |= sites
    every = {
        *(site.value for site in structure.latents),
        *(p.variable for p in structure.parameters),
    }
    found: dict[Unknown, Shear] = {}
    for predictor in dict.fromkeys(_predictors(_graphs(structure), raw)):
        linear = _linear_in(predictor, every)
        designs = {x: _columns(predictor, x, known) for var, x in free.items() if var in linear}
        if all(np.isfinite(design).all() for design in designs.values()):
            for shear in _of_predictor(designs, sites, held):
                found.setdefault(shear.slopes, shear)
    return list(found.values())


def _is_given(unknown: Unknown) -> bool:
    return (
        isinstance(unknown, Parameter)
        and unknown.declaration.role == "weight"
        and (isinstance(unknown.declaration.initializer, Fixed))
    )


def standardized(
    weights: Mapping[str, np.ndarray], layers: Sequence[Shear]
) -> dict[str, np.ndarray]:
    """First weights under which each layer starts as it would on standardized inputs."""
    weights = dict(weights)
    # Weights that the user has given a value are meant for the inputs as they are.
    for layer in (x for x in layers if not _is_given(x.slopes)):
        matrix = weights[layer.slopes.name] = weights[layer.slopes.name] / layer.units[:, None]
        for bias, centre in layer.centres.items():
            weights[bias.name] = weights[bias.name] - (centre.T @ matrix)[0]
    return weights
