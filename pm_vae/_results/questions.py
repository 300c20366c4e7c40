"""From the `data` of a result's method to checked rows, and a fit that can answer for them."""

from collections.abc import Mapping

from pm_vae._base.validate import one_of
from pm_vae._data.known import with_history
from pm_vae._data.rows import Rows
from pm_vae._model.structure import Structure
from pm_vae._variational.conditions import require_valid_on
from pm_vae._variational.fit import Fit
from pm_vae._variational.widening import widened


def _is_by_dim(structure: Structure, data: object, rows: Rows) -> bool:
    """Whether the index came under the name of the groups' dim, and not of its ``pm.Data``."""
    if isinstance(data, Mapping):
        return structure.row_dim in data
    frame = rows.dataset.frames.get(structure.observations[0].index)
    return frame is not None and structure.row_dim in frame.columns


def ready_for(fit: Fit, rows: Rows) -> Fit:
    fit = widened(fit, rows)
    require_valid_on(fit, rows)
    return fit


def questioned(
    fit: Fit, data: object, known: bool | None = False, tells_of_fitted: bool = False
) -> tuple[Fit, Rows]:
    """`known` and `tells_of_fitted` are as for `with_history`."""
    structure = fit.structure
    if one_of("known", known, (None, True, False)) and not structure.observations:
        raise ValueError("known=True names groups, but this fit has none. Leave it out.")
    rows = fit.rows(data, will_widen=True)
    if data is None:
        return fit, rows
    if structure.observations and (known or known is None) and rows is not data:
        own = fit.split.sources if fit.split else []
        is_by_dim = _is_by_dim(structure, data, rows)
        rows = with_history(
            structure, rows, own, known, is_by_dim=is_by_dim, tells_of_fitted=tells_of_fitted
        )
    return ready_for(fit, rows), rows
