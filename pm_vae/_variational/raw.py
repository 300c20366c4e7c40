"""Models whose global values lie on awkward scales, as slopes on birth years and incomes do.

An optimizer with one rate for each number would crawl along their ridges. So such a fit starts at
the mode of the marginal posterior of some rows, and takes its steps in the units of the curvature.
"""

import math
from dataclasses import replace

import numpy as np

from pm_vae._data.batch import Batch
from pm_vae._data.sample import moments
from pm_vae._integrate.lattice import cost, first_rule
from pm_vae._marginal.search import Search
from pm_vae._model.structure import Structure
from pm_vae._problem.layout import Layout
from pm_vae._q.form import Form
from pm_vae._variational.fit import Fit

_MOST_VALUES, _MOST_WORK = 100, 2**19
# A covariate is raw beyond this size or below its inverse, or this many of its sds from zero.
_LARGE, _OFFSET = 30.0, 5.0


def _is_raw(values: np.ndarray) -> bool:
    centre, spread = moments(np.where(np.isinf(values), np.nan, values))
    size, varies = np.hypot(centre, spread), spread > 1e-12 * np.abs(centre)
    is_tiny = (size > 0) & (np.nanmax(np.abs(values), axis=0, initial=0) < 1 / _LARGE)
    return bool(np.any((size > _LARGE) | is_tiny | (varies & (np.abs(centre) > _OFFSET * spread))))


def has_raw_scales(structure: Structure, sample: Batch) -> bool:
    codes = structure.inputs_of(index for index, _ in structure.indices)
    for item in (x for x in structure.model_inputs if not (x.is_index or x in codes)):
        sites = structure.observers(item)
        # Counts of millions pin their rate down so sharply that the first steps' size is lost.
        is_huge = any(s.discrete for s in sites) and np.nanmax(sample[item], initial=0) > _LARGE**2
        if is_huge or (not sites and _is_raw(sample[item])):
            return True
    return False


def from_curvature(fit: Fit) -> tuple[dict[str, np.ndarray], Form] | None:
    """Starting weights, and a form in the units there. None where no clear mode is found."""
    layout, form = Layout.of(fit), fit.program.form
    is_plain = len(layout.free) == len(fit.structure.used_parameters)
    if not (is_plain and 0 < len(layout.names) <= _MOST_VALUES) or layout.obstacle(fit):
        return None
    rows = fit.train_rows("be fitted")
    some = rows.spread(max(200, _MOST_WORK // cost(fit, first_rule(fit))))
    search = Search(fit, some, layout, fit.settings.seed, lambda: None)
    peak = search.nearest(search.start)
    if not peak.is_mode:
        return None
    count = layout.n_variables
    # The variables given the point estimates, and for a q without correlations given each other.
    inverse = np.linalg.inv(peak.root / peak.sd[:, None])[:, :count]
    precision, basis = inverse.T @ inverse * len(rows) / len(some), None
    if count:
        precision = precision if form.full_rank else np.diag(np.diag(precision))
        basis = peak.sd[:count, None] * np.linalg.cholesky(np.linalg.inv(precision))
    steps = peak.root * math.sqrt(len(some) / min(len(some), fit.settings.batch_size))
    return layout.split(peak.point), replace(form, basis=basis, steps=steps)
