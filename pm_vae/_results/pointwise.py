"""The log-likelihood of each row or of each observation, for ``az.loo``."""

from collections.abc import Sized
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from scipy.special import softmax

from pm_vae._anneal.weights import log_mean_exp
from pm_vae._base.limits import require_memory
from pm_vae._data.batch import rows_with
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Deterministic, Input, Quantity, Structure
from pm_vae._results import integrals, kernels
from pm_vae._results.climbing import Climb, FirstRung, climbs
from pm_vae._results.collect import all_of, label
from pm_vae._results.evidence import WEIGHTS, require_room_for_weights, warn_if_unnormalized
from pm_vae._results.refinement import chunks
from pm_vae._variational.fit import Fit

# The default number of draws with which a row's local variables are integrated out.
IMPORTANCE_DRAWS = 200
# For rows that have climbed: the densities that are held together, and the steps to their ratios.
_NUMBERS_AT_ONCE = 2**23
_ITERATIONS = 100


def _name(structure: Structure) -> str:
    """A row's terms share its local variables, so they have one joint likelihood."""
    observed = [site.name for site in structure.observed if site.per_row]
    return "_".join(observed or [term.name for term in structure.potentials if term.per_row])


def has_rows(structure: Structure) -> bool:
    """Whether anything is observed row by row."""
    return bool(_name(structure))


def require_observed(observed: Sized) -> None:
    if not observed:
        raise ValueError(
            "The log-likelihood of an observation needs an observed variable, and the model has "
            "only potentials. Leave it out, or write the likelihood with pm.CustomDist."
        )


def observations(structure: Structure) -> list[Quantity]:
    """Each observed variable's log density given all the free ones, as PyMC's would be."""
    found: list[Quantity] = []
    for site in structure.observed:
        assert site.observed is not None
        # A joint distribution has one density for its last axes together.
        n_kept = site.log_density.ndim - site.per_row
        shape, dims, joint = site.shape[:n_kept], site.dims[:n_kept], site.dims[n_kept:]
        holes = pt.isnan(site.observed).any(
            axis=list(range(site.log_density.ndim, site.observed.ndim))
        )
        value = pt.switch(holes, np.nan, site.log_density)
        user_dims = tuple(dim for dim in site.user_dims if dim not in joint)
        described = (site.name, value, site.per_row, shape, dims, user_dims)
        found.append(Deterministic(*described, couples_rows=False, within=site.within))
    return found


def without_holes(terms: xr.Dataset) -> xr.Dataset:
    """A variable with missing cells is flattened to those that were observed, as in PyMC."""
    variables = {}
    for name, array in terms.items():
        is_seen = ~np.isnan(array.to_numpy()[0, 0])
        if is_seen.all():
            variables[name] = array
        else:
            dim, coords = f"{name}_observed_dim_0", {x: terms[x] for x in ("chain", "draw")}
            values = array.to_numpy()[:, :, is_seen]
            variables[name] = xr.DataArray(values, coords | {dim: np.arange(is_seen.sum())})
    return xr.Dataset(variables)


def require_room(rows: Rows, n_draws: int, n_inner: int) -> None:
    shapes = {"log_likelihood": (n_draws, len(rows))}
    require_memory(shapes, "Pass fewer rows as data, or ask for fewer draws.")
    require_room_for_weights(min(len(rows), 256), n_inner)


def _relative(climb: Climb, numbers: np.ndarray, n_inner: int) -> np.ndarray:
    """Each global draw's log-likelihood less the first one's, by (draw, row).

    Draws of a row's posterior under many of them tell their ratios (Shirts and Chodera 2008).
    """
    given = replace(climb.densities, numbers=numbers)
    sources = np.arange(n_inner) * len(numbers) // n_inner
    points = np.concatenate([x for _, x in climb.points(numbers[sources])], axis=1)
    copies = (np.repeat(points[:, [i]], len(numbers), axis=1) for i in range(n_inner))
    # By (row, point, global draw).
    joint = softmax(np.stack([given(x)[0] for x in copies], axis=1), axis=2)
    ratios, of_sources = np.ones((len(joint), 1, len(numbers))), joint[:, :, sources]
    for _ in range(_ITERATIONS):
        mixture = of_sources @ (1 / ratios[:, :, sources]).mT
        ratios = np.maximum((1 / mixture).mT @ joint, 1e-300)
    return np.log(ratios[:, 0] / ratios[:, 0, :1]).T


def _by_ladder(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    n_inner = n_inner if fit.structure.locals else 1
    kernel = kernels.kernel(fit, WEIGHTS, rows.missing, n_inner, shared_globals=True)
    result, first = np.empty((n_draws, len(rows))), FirstRung(fit, len(rows))
    numbers = fit.program.global_numbers(seed, n_draws)
    for chunk in chunks(fit, rows, kernel.n_rows, seed):
        for count, shared in enumerate(numbers):
            log_weights = all_of(kernel.draws(fit, chunk, n_inner, seed, globals_of=shared))[None]
            result[count, chunk.rows] = log_mean_exp(log_weights)
            if not count:
                first.judge(chunk.rows, log_weights)
    size = max(1, _NUMBERS_AT_ONCE // (n_inner * n_draws))
    for climb in climbs(fit, rows, first.estimate, seed, numbers=numbers[:1]):
        result[:, climb.rows] = climb.found.estimate.log_integral
        for start in range(0, len(climb.rows) if n_draws > 1 else 0, size):
            some = climb.select(np.arange(start, min(start + size, len(climb.rows))))
            result[:, some.rows] += _relative(some, numbers, n_inner)
    return result


def _by_draw(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    """log p(row | global variables), by (draw, row), with the local variables integrated out.

    Every draw has the same local noise, so that its error does not pass for variation of the
    likelihood, which az.loo would count as parameters.
    """
    integrate = integrals.row_log_likelihoods if integrals.suits_a_lattice(fit) else _by_ladder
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
    fit: Fit, rows: Rows, shape: tuple[int, int], n_inner: int, seed: int, *, is_new: bool
) -> xr.Dataset:
    """By (chain, draw, row). A row of the fit with nothing observed has nothing to leave out."""
    structure, n_draws = fit.structure, shape[0] * shape[1]
    warn_if_unnormalized(fit)
    values = _by_draw(fit, rows, n_draws, n_inner, seed)
    if rows.dataset.joined:
        # The new observations are scored given the group's history.
        for past in rows.dataset.joined.pasts:
            history = Rows(past.rows, past.missing)
            values[:, past.groups] -= _by_draw(fit, history, n_draws, n_inner, seed)
    variables = {
        _name(structure): (("chain", "draw", structure.row_dim), values.reshape(*shape, -1))
    }
    found = label(structure, variables, rows.dataset)
    return found if is_new else found.isel({structure.row_dim: _has_data(structure, rows)})
