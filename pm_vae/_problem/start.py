"""Where any method starts: each variable's centre and unit, on the unconstrained scale."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Constant, Variable

from pm_vae._base.validate import quoted
from pm_vae._data.batch import Batch
from pm_vae._data.sample import Scale, moments
from pm_vae._graph import random
from pm_vae._graph.walk import leaves, op_of
from pm_vae._model.agreement import require_rows
from pm_vae._model.refusals import Refusal, blaming
from pm_vae._model.structure import Site, Structure
from pm_vae._problem.points import FEW_ROWS, Point, as_declared
from pm_vae._problem.problem import Problem
from pm_vae._problem.unconstrained import typical, unconstrained

# The starting values that the user has given, by the names of global variables.
Given = Mapping[str, ArrayLike]


def require_globals(structure: Structure, given: Given) -> None:
    names = [site.name for site in structure.globals]
    if unknown := [name for name in given if name not in names]:
        raise ValueError(
            f"start has {quoted(unknown)}, but only global variables have a starting value. Use "
            f"{quoted(names) or 'no start'}."
        )


def at_priors(
    structure: Structure, sample: Batch, weights: Mapping[str, np.ndarray], given: Given
) -> dict[str, Scale]:
    """Each continuous variable at its `given` or initial value, or at the centre of its prior."""
    declared, filled = as_declared(structure, sample)
    point = Point(declared, filled, weights, FEW_ROWS)
    finite = (np.where(np.isinf(x), np.nan, x) for item, x in filled.items() if not item.is_index)
    data_scale = max([1.0, *(float(moments(x)[1].max()) for x in finite)])
    starts = {}
    for site in declared.sites:
        with blaming(site.name):
            centre = _begin(site, given.get(site.name, site.initval), point)
            if centre is None:
                continue
            unit = np.minimum(_prior_scale(site, point), data_scale) * np.ones_like(centre)
            if site.per_row:
                centre, unit = centre.mean(axis=0), unit.mean(axis=0)
            if site.time_axis:
                # The start must hold for series of any length.
                means = (x.mean(axis=site.time_axis - 1, keepdims=True) for x in (centre, unit))
                centre, unit = [x + np.zeros_like(centre) for x in means]
            starts[site.name] = Scale(centre, unit)
    require_rows(declared, point.values)
    return starts | of_twins(structure, sample, {})


def of_twins(
    structure: Structure, sample: Batch, of_inputs: Mapping[str, Scale]
) -> dict[str, Scale]:
    """A twin starts where its observed cells lie. Without a `sample`, their scale tells that."""
    found = {}
    for item, site in structure.twins.items():
        centre, unit = np.zeros(site.shape), np.ones(site.shape)
        if item in sample and isinstance(site.transform, LogTransform):
            centre, unit = moments(np.log(np.where(sample[item] > 0, sample[item], np.nan)))
        elif site.transform is None and not site.discrete:
            centre, unit = moments(sample[item]) if item in sample else of_inputs[item.name]
        found[site.name] = Scale(np.asarray(centre), np.where(unit > 0, unit, 1.0))
    return found


def _as_array(given: ArrayLike | str | Variable | None, point: Point) -> np.ndarray | None:
    """An initial value in numbers. A strategy, such as "prior", or an expression has none."""
    if isinstance(given, Variable):
        is_fixed = all(isinstance(leaf, Constant) for leaf in leaves([given]))
        return point.value(given) if is_fixed else None
    return None if isinstance(given, str | None) else np.asarray(given)


def _begin(site: Site, given: ArrayLike | str | Variable | None, point: Point) -> np.ndarray | None:
    """Put a variable at its start. For a continuous latent one, return that unconstrained."""
    initial = _as_array(given, point)
    if site.observed is not None:
        point.put(site, point.value(site.observed))
    elif initial is None:
        point.put(site, point.value(typical(site)))
    elif site.per_row and initial.ndim > len(site.shape):
        point.put(site, initial[np.linspace(0, len(initial) - 1, point.n_rows).astype(int)])
    else:
        point.put(site, initial)
    if site.observed is not None or site.discrete:
        return None
    centre = point.value(unconstrained(site, site.value))
    if not np.isfinite(centre).all() and site.truncated and initial is None:
        # An ordering, for one, excludes the centre of the prior.
        centre = np.zeros_like(centre)
        point.put_unconstrained(site, centre)
    if not np.isfinite(centre).all():
        raise Refusal(
            f"{site.name!r} has an initial value that is not finite or is outside its support. "
            "Check the parameters of its prior, or give it an initval."
        )
    return centre


def _prior_scale(site: Site, point: Point) -> np.ndarray:
    if site.transform is None and isinstance(op_of(site.rv), pm.Normal | pm.Laplace | pm.StudentT):
        return point.value(random.params(site.rv)[-1])
    return np.ones(())


def from_globals(
    problem: Problem, centres: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
) -> Problem:
    """The problem with its global values moved, and each local variable at its prior there."""
    problem = problem.moved_to(centres, weights)
    structure, sample = problem.structure, problem.examples
    point = Point(*as_declared(structure, sample), problem.weights, FEW_ROWS)
    for site in structure.sites:
        if site in structure.globals:
            point.put_unconstrained(site, centres[site.name])
        elif not site.per_row:
            point.put(site, point.value(site.observed))
    given = {site.name: point.value(site.value) for site in structure.globals}
    starts = at_priors(structure, sample, problem.weights, given)
    scaling = replace(problem.scaling, variables=starts)
    return replace(problem, scaling=scaling).moved_to(centres, {})
