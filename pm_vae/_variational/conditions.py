"""Holding a fit to PyMC's conditions on parameters, which the compiled step leaves out.

Outside them a formula may exceed any probability, and an optimizer walks straight there.
"""

from functools import partial
from typing import cast

import numpy as np

from pm_vae._base.validate import warn
from pm_vae._data.rows import Rows, Split
from pm_vae._graph.interpret import Interpreter
from pm_vae._model.refusals import Refusal
from pm_vae._model.validity import invalid_parameters
from pm_vae._variational.fit import Fit
from pm_vae._variational.values import values_of

_FIX = (
    "Keep that parameter in range for every value of the variables, with a link such as exp, "
    "sigmoid or softmax, or a transform in pv.param."
)


def broken_condition(
    fit: Fit, *, at_centre: bool, thorough: bool, hidden: bool, rows: Rows | None = None
) -> str | None:
    """At the centre of q or at a draw. `hidden` leaves out rows whose density is not finite."""
    structure = fit.structure
    numbers = 2**20 if thorough and not structure.has_network else 2**15
    numbers = 2**12 if fit.program.joint else numbers  # solving takes many passes
    values = values_of(fit, rows or cast(Split, fit.split).train, numbers, at_centre)
    joint, n_rows = fit.program.joint, values.n_rows
    is_judged = thorough and at_centre
    if count := int(values.per_row[joint.solution.unsettled].sum()) if joint and is_judged else 0:
        warn(
            f"In {count:,} of {n_rows:,} rows or groups that were tried, the search for the "
            "local variables did not settle, so their results may be far off. See approx.gaps()."
        )

    kept = np.ones(n_rows, bool)
    broken = invalid_parameters(structure, values.among(kept))
    if broken is None or not hidden:
        return broken
    # A step with such a row is skipped and counted, so it does no silent harm.
    interpreter = Interpreter(values.among(kept))
    terms = [
        (site.per_row, site.within.total(site.log_density) if site.within else site.log_density)
        for site in structure.sites
    ]
    for has_rows, term in terms + [(p.per_row, p.value) for p in structure.potentials]:
        kept &= (
            np.isfinite(interpreter.value(term)).reshape(n_rows if has_rows else 1, -1).all(axis=1)
        )
    return invalid_parameters(structure, values.among(kept)) if kept.any() else None


def require_valid(fit: Fit, is_last: bool = False) -> None:
    if broken := broken_condition(fit, at_centre=True, thorough=is_last, hidden=True):
        raise Refusal(f"{broken} at step {fit.state.step:,}, so the fit would be wrong. {_FIX}")
    is_random = is_last and fit.structure.latents and fit.state.step
    if not is_random:
        return
    if broken := broken_condition(fit, at_centre=False, thorough=True, hidden=True):
        warn(f"{broken} at some draws from q, so the ELBO and the evidence are too high. {_FIX}")


def require_valid_on(fit: Fit, rows: Rows) -> None:
    """New rows can take a parameter out of a range that it kept on the training rows."""
    check = partial(broken_condition, fit, at_centre=True, thorough=True, rows=rows)
    if broken := check(hidden=False):
        if check(hidden=True):
            raise ValueError(f"{broken} on these rows, so their scores would be wrong. {_FIX}")
        warn(f"{broken} on some of these rows, whose results mean nothing. {_FIX}")
