"""ArviZ's container, with the data and the labels that ``pm.sample`` would give it.

PyMC's predictive sampling holds those against the model's, and draws again from its prior whatever
depends on one that differs.
"""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants

from pm_vae._base import compat
from pm_vae._base.containers import InferenceData
from pm_vae._base.limits import require_memory
from pm_vae._base.types import Named
from pm_vae._base.validate import one_of, quoted, warn
from pm_vae._data.batch import Batch
from pm_vae._data.dataset import Dataset
from pm_vae._data.labels import has_labels, plain_labels
from pm_vae._data.rows import Rows
from pm_vae._graph.walk import postorder
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.improper import improper
from pm_vae._model.parameters import Parameter
from pm_vae._model.structure import Quantity, Structure
from pm_vae._model.support import measure_of
from pm_vae._results import pointwise, posterior
from pm_vae._results.collect import dims_of, label, shape_of
from pm_vae._results.forward import Forward
from pm_vae._variational.fit import Fit
from pm_vae._version import __version__

Variables = dict[str, tuple[Sequence[str], np.ndarray]]


@dataclass(frozen=True)
class Contents:
    """What a container is to hold."""

    # For each chain.
    n_draws: int
    names: Sequence[str] | None
    # What the log-likelihood is of, if it is wanted: "group" or "observation".
    unit: str | None
    # The importance draws with which a group's local variables are integrated out.
    n_inner: int = pointwise.IMPORTANCE_DRAWS
    n_chains: int = 1

    @property
    def total(self) -> int:
        return self.n_chains * self.n_draws


def names_of(var_names: Sequence[Named] | str | None) -> list[str] | None:
    if var_names is None:
        return None
    listed = [var_names] if isinstance(var_names, str) else var_names
    return [str(getattr(name, "name", name)) for name in listed]


def unit_of(log_likelihood: bool | str) -> str | None:
    if isinstance(log_likelihood, str):
        return one_of("log_likelihood", log_likelihood, ("group", "observation"))
    return "group" if log_likelihood else None


def _observed(fit: Fit, dataset: Dataset, inputs: Batch, seed: int) -> xr.Dataset:
    structure, variables = fit.structure, Variables()
    interpreter = Forward(fit, seed).interpreter(len(dataset), inputs, {})
    for site in structure.observed:
        values = interpreter.value(site.observed)
        is_whole = site.discrete and not np.isnan(values).any()
        dtype = "int64" if is_whole else "float64"
        variables[site.name] = (dims_of(structure, site), values.astype(dtype))
    return _in_user_order(label(structure, variables, dataset), structure.observed)


def _covariates(fit: Fit, inputs: Batch) -> Variables:
    structure = fit.structure
    return Variables(structure.constant_data) | {
        item.name: (dims_of(structure, item), values)
        for item, values in inputs.items()
        if item.keys and not structure.observers(item)
    }


def _declared_dims(fit: Fit, name: str, ndim: int) -> list[str]:
    given = [*fit.model.named_vars_to_dims.get(name, ()), *[None] * ndim]
    return [given[axis] or f"{name}_dim_{axis}" for axis in range(ndim)]


def _constants(fit: Fit, dataset: Dataset, inputs: Batch) -> Variables:
    """The containers that PyMC would list, as they were in the fit.

    A covariate that `data=` replaced has the rows of the fit, so that PyMC can see the change.
    """
    structure, ours = fit.structure, _covariates(fit, inputs)
    by_name = {key: item for item in structure.inputs for key in item.keys}
    lengths = {structure.row_dim: len(dataset)}
    lengths |= {axis.dim: dataset.length(axis) for axis in structure.observations}
    found = {name: x for name, x in ours.items() if name not in fit.model.named_vars}
    for name, now in find_constants(fit.model).items():
        values, item = np.array(fit.snapshot.get(name, now)), by_name.get(name)
        dims = _declared_dims(fit, name, values.ndim)
        fits = all(lengths.get(dim, n) == n for dim, n in zip(dims, values.shape))
        if item is not None:
            fits &= values.shape[item.axis] == dataset.length(item.within)
            fits &= dataset.is_declared or bool(structure.observers(item))
        if fits:
            found[name] = (dims, values)
        elif name in ours:
            found[name] = ours[name]
    return found


def _warn_of_holes(fit: Fit, constants: Variables) -> None:
    """NaN never equals itself, so PyMC takes a container with a missing cell as changed."""
    read = {var.name for var in postorder(fit.model.free_RVs)}
    holed = [name for name, (_, x) in constants.items() if name in read and np.isnan(x).any()]
    if holed:
        warn(
            f"{quoted(holed)} has missing cells, so pm.sample_posterior_predictive would draw the "
            "variables that depend on it from their prior. Give them dims in place of its shape, "
            "or use approx.impute(draws=...)."
        )


def _in_user_order(dataset: xr.Dataset, quantities: Sequence[Quantity]) -> xr.Dataset:
    ordered = {q.label: dataset[q.label].transpose(..., *q.user_dims) for q in quantities}
    return dataset.assign(ordered)


def _comparable(labels: np.ndarray) -> np.ndarray:
    """Times in microseconds, since NumPy finds nanoseconds unequal to the model's Timestamps."""
    plain = plain_labels(labels)
    if labels.dtype != object or plain.dtype.kind not in "mM":
        return labels
    coarse = plain.astype(f"{plain.dtype.kind}8[us]")
    return coarse if np.array_equal(coarse, plain) else labels


def _as_declared(fit: Fit, dataset: xr.Dataset) -> xr.Dataset:
    """With the model's own label objects, and PyMC's names for the axes that it left unnamed.

    An axis keeps its name where the data has brought labels for it, which the model lacks.
    """
    declared = {dim: np.asarray(x) for dim, x in fit.model.coords.items() if x is not None}
    same = {
        dim: labels
        for dim, labels in declared.items()
        if dim in dataset.coords
        if np.array_equal(plain_labels(labels), dataset[dim].to_numpy())
    }
    dataset = dataset.assign_coords({dim: _comparable(x) for dim, x in same.items() if x.ndim == 1})
    variables = {}
    for name, array in dataset.items():
        own = [dim for dim in array.dims if dim not in ("chain", "draw")]
        if name in fit.model.named_vars and len(own) == fit.model[name].ndim:
            for dim, theirs in zip(own, _declared_dims(fit, str(name), len(own))):
                is_unnamed = theirs != dim and theirs not in fit.model.coords
                if is_unnamed and (dim in same or not has_labels(array[dim].to_numpy())):
                    array = array.assign_coords({dim: np.arange(array.sizes[dim])})
                    array = array.rename({dim: theirs})
        variables[name] = array
    return xr.Dataset(variables) if variables else dataset


def checks(
    found: Calibration,
    model: pm.Model,
    parameters: Sequence[Parameter],
    weights: Mapping[str, np.ndarray],
    n_held_out: int = 0,
) -> xr.Dataset:
    """The group `calibration`, with any estimates, and what `compare` must know of the model."""
    variables: dict[str, Any] = {k: x for k, x in vars(found).items() if isinstance(x, int | float)}
    for p in (p for p in parameters if p.name in found.standard_errors):
        value = p.constrained(weights[p.name])
        dims = [f"{p.name}_dim_{axis}" for axis in range(value.ndim)]
        variables[f"{p.name}_estimate"] = (dims, value)
        variables[f"{p.name}_standard_error"] = (dims, found.standard_errors[p.name])
    attrs = {
        "method": found.method,
        "warnings": "\n".join(found.warnings),
        "improper": quoted(improper(model)),
        "potentials": quoted([str(x.name) for x in model.potentials]),
        "measures": json.dumps({x.name: measure_of(x) for x in model.observed_RVs}),
        "held_out": n_held_out,
    }
    return xr.Dataset(variables, attrs=attrs)


def _chains(fit: Fit, dataset: Dataset, draws: posterior.Draws, contents: Contents) -> xr.Dataset:
    structure, leading = fit.structure, (contents.n_chains, contents.n_draws)
    variables = {
        q.label: (("chain", "draw", *dims_of(structure, q)), x.reshape(*leading, *x.shape[1:]))
        for q, x in draws.items()
    }
    found = _in_user_order(label(structure, variables, dataset), list(draws))
    return found.assign_coords(chain=np.arange(leading[0]), draw=np.arange(leading[1]))


def require_drawable(
    structure: Structure, rows: Rows, contents: Contents, is_new: bool = False
) -> None:
    """Raise now what `groups` would raise after its work."""
    copies = {item.name: (2, *shape_of(rows.dataset, item)) for item in rows.dataset.tables}
    require_memory(copies, "Pass fewer rows as data.")
    wanted = posterior.chosen(structure, rows, contents.names, is_new)
    if contents.unit == "group" and pointwise.has_rows(structure):
        pointwise.require_room(rows, contents.total, contents.n_inner)
    elif contents.unit:
        pointwise.require_observed(structure.observed)
        wanted += pointwise.observations(structure)
    posterior.shapes_of(structure, rows, wanted, contents.total)


def _log_likelihood(
    fit: Fit, rows: Rows, terms: posterior.Draws, contents: Contents, seed: int, is_new: bool
) -> xr.Dataset:
    """That of each observation if there are `terms`, and else of each row or group."""
    if not is_new and fit.structure.used_parameters:
        warn(
            "The model has point estimates, which az.loo cannot leave a row out of, so its "
            "result is too optimistic. Compare such fits on held-out rows, with pv.compare."
        )
    if terms:
        found = _chains(fit, rows.dataset, terms, contents)
        return found if is_new else pointwise.without_holes(_as_declared(fit, found))
    shape = (contents.n_chains, contents.n_draws)
    found = pointwise.log_likelihood(fit, rows, shape, contents.n_inner, seed, is_new=is_new)
    return found if is_new or fit.structure.observations else _as_declared(fit, found)


def groups(fit: Fit, rows: Rows, contents: Contents, seed: int) -> dict[str, xr.Dataset]:
    structure, dataset = fit.structure, rows.dataset
    is_new = fit.split is None or rows is not fit.split.given
    require_drawable(structure, rows, contents, is_new)
    wanted, of_observations = posterior.chosen(structure, rows, contents.names, is_new), []
    if contents.unit and not (contents.unit == "group" and pointwise.has_rows(structure)):
        of_observations = pointwise.observations(structure)
    draws = posterior.draw(fit, rows, wanted + of_observations, contents.total, seed)
    terms = {quantity: draws.pop(quantity) for quantity in of_observations}
    inputs = dataset.whole()
    observed = _observed(fit, dataset, inputs, seed)
    if is_new:
        local = {q: x for q, x in draws.items() if q.per_row}
        shared = {q: x for q, x in draws.items() if not q.per_row}
        covariates = label(structure, _covariates(fit, inputs), dataset)
        found = {
            "posterior": _as_declared(fit, _chains(fit, dataset, shared, contents)),
            "predictions": _chains(fit, dataset, local, contents),
            "predictions_constant_data": xr.merge([observed, covariates]),
        }
    else:
        constants = _constants(fit, dataset, inputs)
        _warn_of_holes(fit, constants)
        found = {
            "posterior": _as_declared(fit, _chains(fit, dataset, draws, contents)),
            "observed_data": _as_declared(fit, observed),
            "constant_data": _as_declared(fit, label(structure, constants, dataset)),
        }
    if contents.unit:
        name = "predictions_log_likelihood" if is_new else "log_likelihood"
        found[name] = _log_likelihood(fit, rows, terms, contents, seed, is_new)
    if fit.calibration:
        estimates = (structure.plain_parameters, fit.weights)
        n_held_out = len(fit.split.given) - fit.n_train if fit.split else 0
        found["calibration"] = checks(fit.calibration, fit.model, *estimates, n_held_out)
    return found


def assembled(groups: Mapping[str, xr.Dataset]) -> InferenceData:
    attrs = {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "arviz_version": compat.arviz_version(),
        "inference_library": "pm_vae",
        "inference_library_version": __version__,
    }
    kept = {name: x for name, x in groups.items() if x.data_vars or name == "posterior"}
    return compat.inference_data({name: x.assign_attrs(attrs) for name, x in kept.items()})
