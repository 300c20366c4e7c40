"""The posterior that `sample` keeps beside a fit."""

import logging
from dataclasses import dataclass

from pm_vae._api.calibrate import calibrated, given_the_estimates
from pm_vae._base.validate import warn
from pm_vae._data.rows import Rows
from pm_vae._integrate import lattice
from pm_vae._model.networks import has_hidden_layer
from pm_vae._results import climbing
from pm_vae._variational.fit import Fit

_log = logging.getLogger("pymc")


@dataclass(frozen=True)
class Reach:
    """What `sample` takes on unasked.

    Attributes
    ----------
    draws
        The effective number of global draws that it aims at.
    with_globals, without_globals
        For a model with a network: the most rows times values in a row times the network's width.
        Each is some minutes' work.
    """

    draws: int = 1000
    with_globals: int = 2**22
    without_globals: int = 2**26


REACH = Reach()


def _obstacle(fit: Fit, rows: Rows) -> str | None:
    structure = fit.structure
    if has_hidden_layer({site.value: site for site in structure.globals}, structure.joint_density):
        return "the weights of a network are among its global variables"
    if lattice.obstacle(structure) and not climbing.can_climb(fit):
        return lattice.obstacle(structure)
    if not structure.has_network:
        return None
    work = sum(site.size for site in structure.locals) * fit.program.width
    if structure.globals and work * fit.n_train > REACH.with_globals:
        return f"its {fit.n_train:,} rows would take long. approx.calibrate() takes them on"
    if work * len(rows) > REACH.without_globals:
        return f"{len(rows):,} rows would take long. Pass fewer, or sample from approx.calibrate()"
    return None


def _found(fit: Fit) -> Fit | str:
    if not fit.structure.globals:
        return given_the_estimates(fit)
    _log.info("Calibrating the fit, once. calibrate=False gives q's own draws.")
    try:
        found = calibrated(fit, REACH.draws, fit.settings.seed, progressbar=False)
    except ValueError as error:
        return f"calibration failed. {str(error).rstrip('.')}"
    if found is None:
        raise KeyboardInterrupt
    return found


def posterior_of(fit: Fit, rows: Rows) -> Fit:
    """The calibrated fit. Where that is out of reach, the fit itself, with a warning."""
    if fit.calibration or not fit.structure.latents:
        return fit
    found: Fit | str | None = _obstacle(fit, rows)
    if found is None:
        found = fit.of_state("posterior", lambda: _found(fit))
    if isinstance(found, Fit):
        if fit.structure.globals:
            # PyMC's predictive functions must read the point estimates that go with the draws.
            found.update_model()
        return found
    warn(
        f"These are q's own draws, whose spread can be far too small, since {found}. "
        "calibrate=False asks for them without this warning."
    )
    return fit
