"""A model of series with another number of steps, and whether it is still the same model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pm_vae._data.sample import Scale
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.stretch import Unstretchable, continued
from pm_vae._model.refusals import Refusal
from pm_vae._model.series import total_by_step
from pm_vae._model.structure import Input, Quantity, Structure
from pm_vae._model.timing import FEWEST_STEPS
from pm_vae._model.twins import completed
from pm_vae._problem.outcomes import n_classes
from pm_vae._problem.scaling import Scaling
from pm_vae._problem.unconstrained import unconstrained_shape, value_at

# No axis of a model is likely to have this length by chance.
_ROWS = 3


def fewest_steps(structure: Structure) -> int:
    assert structure.series is not None
    return max(FEWEST_STEPS, 2 * structure.series.reach + 1)


def time_dims(structure: Structure) -> set[str]:
    named: list[Input | Quantity] = [*structure.inputs, *structure.sites, *structure.deterministics]
    return {x.dims[x.time_axis - 1] for x in named if x.time_axis}


def continued_labels(labels: np.ndarray, length: int) -> np.ndarray:
    """The labels of steps, carried on where they are even. Any others give way to a count."""
    if length <= len(labels):
        return labels[:length]
    index = pd.Index(labels)
    if isinstance(index, pd.DatetimeIndex) and (frequency := pd.infer_freq(index)):
        return pd.date_range(index[0], periods=length, freq=frequency).to_numpy()
    if index.dtype.kind in "iuf" and np.allclose(np.diff(labels, 2), 0):
        return continued(labels, 0, length)
    return np.arange(length)


def _read(structure: Structure, n_steps: int) -> Structure:
    assert structure.series is not None
    found, dims = structure.series.read(n_steps), time_dims(structure)
    found.coords = {
        dim: continued_labels(labels, n_steps) if dim in dims else labels
        for dim, labels in structure.coords.items()
    }
    twinned = [item.name for item in structure.twins]
    return completed(found, [item for item in found.inputs if item.name in twinned])


class _Values(NamedTuple):
    """They are found by name, whichever length they have."""

    parameters: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    latents: dict[str, np.ndarray]


def _cut(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    whole = values.shape[: values.ndim - len(shape)] + shape
    return values[tuple(map(slice, whole))]


def _terms(structure: Structure, values: _Values, n_steps: int) -> dict[str, np.ndarray]:
    """Each term's total over the first steps, at the values that `values` has for its names."""
    point = Interpreter({structure.n_rows: np.int64(_ROWS)})
    point.values |= {p.variable: values.parameters[p.name] for p in structure.parameters}
    for item in structure.inputs:
        point.values[item.variable] = _cut(values.inputs[item.name], item.shape)
    for site in structure.sites:
        if site.observed is not None:
            point.values[site.value] = point.value(site.observed)
        elif site.discrete:
            point.values[site.value] = _cut(values.latents[site.name], site.shape)
        else:
            free = _cut(values.latents[site.name], unconstrained_shape(site))
            placeholder = site.value.type.clone(shape=(None,) * free.ndim)()
            point.values[placeholder] = free
            point.values[site.value] = point.value(value_at(site, placeholder, site.transform))
    found = {term.name: np.sum(point.value(term.value)) for term in structure.potentials}
    for site in structure.sites:
        if site.time_axis:
            own = site.chain.log_density(site.value) if site.chain else None
            own = total_by_step(site.log_density, site) if own is None else own
            found[site.name] = point.value(own)[:, :n_steps]
        else:
            found[site.name] = point.value(site.log_density)
    return found


def _made_up(structure: Structure) -> _Values:
    rng, values = np.random.default_rng(0), _Values({}, {}, {})
    for p in structure.parameters:
        start = p.declaration.initializer(rng)
        values.parameters[p.name] = start + rng.normal(0, 0.1, p.shape)
    for item in structure.inputs:
        is_whole = item.whole or any(site.discrete for site in structure.observers(item))
        cells = rng.uniform(0.1, 0.9, (_ROWS, *item.shape))
        values.inputs[item.name] = np.round(cells) if is_whole else cells
    for site in structure.latents:
        rows = (_ROWS,) if site.per_row else ()
        if site.discrete:
            values.latents[site.name] = rng.integers(n_classes(site), size=(*rows, *site.shape))
        else:
            values.latents[site.name] = rng.normal(0, 0.3, (*rows, *unconstrained_shape(site)))
    return values


def _reason(structure: Structure) -> str | None:
    fewest = fewest_steps(structure)
    other = structure.n_steps - 1 if structure.n_steps > fewest else structure.n_steps + 1
    try:
        pair = sorted([structure, _read(structure, other)], key=lambda x: x.n_steps)
        values = _made_up(pair[1])
        short, long = (_terms(x, values, pair[0].n_steps) for x in pair)
    except Unstretchable as error:
        return str(error)
    except (Refusal, ValueError, TypeError, IndexError, AssertionError):
        return "its graph has that number of steps built in"
    for name, term in short.items():
        is_alike = np.shape(term) == np.shape(long[name])
        if not (is_alike and np.allclose(term, long[name], equal_nan=True)):
            return f"{name!r} reads later steps than its own, or all of them at once"
    return None


def fixed_because(structure: Structure) -> str | None:
    """Why a model of series holds for its own number of steps alone, if it does.

    The analysis of axes cannot see everything, so the terms are compared at two lengths.
    """
    assert structure.series is not None
    return structure.series.known(_reason, lambda: _reason(structure))


def too_long(n_steps: int, most: int, reason: str) -> ValueError:
    return ValueError(
        f"This needs {n_steps:,} steps, but the fit cannot go beyond its {most:,}, since {reason}. "
        "Declare the model on data that is padded with NaN to the length that you need."
    )


def with_steps(structure: Structure, n_steps: int) -> Structure:
    if n_steps == structure.n_steps:
        return structure
    assert structure.series is not None
    try:
        if reason := fixed_because(structure):
            raise Unstretchable(reason)
        return structure.series.known((structure, n_steps), lambda: _read(structure, n_steps))
    except (Unstretchable, Refusal) as error:
        cause = error if isinstance(error, Unstretchable) else error.__cause__
        if not isinstance(cause, Unstretchable):
            raise
        raise too_long(n_steps, structure.n_steps, str(cause)) from None


def scaling_for(structure: Structure, scaling: Scaling, n_steps: int) -> Scaling:
    """The same scaling for series of another length. It is alike at every step."""

    def stretched(scales: dict[str, Scale], named: Sequence[Input | Quantity]) -> dict[str, Scale]:
        axes, first = {x.name: x.time_axis for x in named}, np.zeros(n_steps, int)
        return {
            name: Scale(*(x.take(first, axis - 1) for x in scale))
            if (axis := axes.get(name))
            else scale
            for name, scale in scales.items()
        }

    return replace(
        scaling,
        inputs=stretched(dict(scaling.inputs), structure.inputs),
        log_inputs=stretched(dict(scaling.log_inputs), structure.inputs),
        variables=stretched(dict(scaling.variables), structure.sites),
    )
