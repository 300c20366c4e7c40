"""The log-likelihood of each row given each draw of the global variables, for ``az.loo``."""

import numpy as np
import xarray as xr

from pm_vae._base.limits import require_memory
from pm_vae._data.batch import rows_with
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Input, Structure
from pm_vae._results import integrals, kernels
from pm_vae._results.bounds import (
    WEIGHTS,
    log_mean_exp,
    require_room_for_weights,
    warn_if_unnormalized,
)
from pm_vae._results.collect import all_of, label
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

# The default number of draws with which a row's local variables are integrated out.
IMPORTANCE_DRAWS = 200


def _name(structure: Structure) -> str:
    """A row's terms share its local variables, so they have one joint likelihood."""
    observed = [site.name for site in structure.observed if site.per_row]
    return "_".join(observed or [term.name for term in structure.potentials if term.per_row])


def require_possible(structure: Structure, rows: Rows, n_draws: int, n_inner: int) -> None:
    if not _name(structure):
        because = structure.whole_because or "nothing in it is observed row by row"
        raise ValueError(
            f"log_likelihood=True leaves one row out, but the model has no rows, since {because}. "
            "Leave it out, and call pm.compute_log_likelihood on the result."
        )
    shapes = {"log_likelihood": (n_draws, len(rows))}
    require_memory(shapes, "Pass fewer rows as data, or ask for fewer draws.")
    require_room_for_weights(min(len(rows), 256), n_inner)


def _by_importance(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    n_inner = n_inner if fit.structure.locals else 1
    kernel = kernels.kernel(fit, WEIGHTS, rows.missing, n_inner, shared_globals=True)
    result = np.empty((n_draws, len(rows)))
    for chunk in chunks(fit, rows, kernel.n_rows, seed):
        for number in range(n_draws):
            draws = kernel.draws(fit, chunk, n_inner, seed, globals_of=number)
            result[number, chunk.rows] = log_mean_exp(all_of(draws)["weight"])
    return result


def _by_draw(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    """log p(row | global variables), by (draw, row), with the local variables integrated out.

    Every draw has the same local noise, so that its error does not pass for variation of the
    likelihood, which az.loo would count as parameters.
    """
    integrate = integrals.row_log_likelihoods if integrals.suits_a_lattice(fit) else _by_importance
    found = integrate(fit, rows, n_draws if fit.structure.globals else 1, n_inner, seed)
    return np.broadcast_to(found, (n_draws, len(rows))).copy()


def _outcomes(structure: Structure) -> list[Input]:
    """The data that the likelihood explains. For a potential, that may be any that it reads."""
    graphs = [site.observed for site in structure.observed]
    graphs += [term.value for term in structure.potentials]
    return [item for item in structure.inputs_of(graphs) if not item.is_index]


def _has_data(structure: Structure, rows: Rows) -> np.ndarray:
    outcomes, found = _outcomes(structure), np.zeros(len(rows), bool)
    for part in rows.dataset.chunks():
        batch = rows.dataset.raw(part)
        for item in outcomes:
            found[part] |= rows_with(~np.isnan(batch[item]), item, batch, part.stop - part.start)
    return found if found.any() else ~found


def log_likelihood(
    fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int, *, is_new: bool
) -> xr.Dataset:
    """Of the fit's own rows, those with nothing observed have nothing to leave out."""
    structure = fit.structure
    warn_if_unnormalized(fit)
    values = _by_draw(fit, rows, n_draws, n_inner, seed)
    if rows.dataset.joined:
        # The new observations are scored given the group's history.
        for past in rows.dataset.joined.pasts:
            history = Rows(past.rows, past.missing)
            values[:, past.groups] -= _by_draw(fit, history, n_draws, n_inner, seed)
    variables = {_name(structure): (("chain", "draw", structure.row_dim), values[None])}
    found = label(structure, variables, rows.dataset)
    return found if is_new else found.isel({structure.row_dim: _has_data(structure, rows)})
