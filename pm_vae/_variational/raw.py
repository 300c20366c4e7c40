"""Models whose global values lie on awkward scales, as slopes on birth years and incomes do.

An optimizer with one rate for each number would crawl along their ridges. So such a fit starts at
the mode of the marginal posterior of some rows, and takes its steps in the units of the curvature.
"""

import math
from dataclasses import dataclass

import numpy as np

from pm_vae._data.sample import moments
from pm_vae._integrate.lattice import work_per_row
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.solutions import Solutions
from pm_vae._marginal.method import obstacle
from pm_vae._marginal.modes import nearest_mode
from pm_vae._marginal.search import Search
from pm_vae._problem import start
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._q.form import Preconditioner
from pm_vae._runners.base import Runner
from pm_vae._variational.settings import Settings


@dataclass(frozen=True)
class Limits:
    """Which models start at their mode, and what finding it may cost.

    Attributes
    ----------
    size
        A covariate is raw beyond this size, or below its inverse. A count is beyond its square.
    offset
        A covariate is also raw this many of its sds from zero.
    global_values
        With more, the curvature would cost too much.
    work, fewest_rows
        Numbers in one evaluation, which decide on how many rows the mode is found.
    """

    size: float = 30.0
    offset: float = 5.0
    global_values: int = 100
    work: int = 2**19
    fewest_rows: int = 200


LIMITS = Limits()


def _is_raw(values: np.ndarray) -> bool:
    centre, spread = moments(np.where(np.isinf(values), np.nan, values))
    size, varies = np.hypot(centre, spread), spread > 1e-12 * np.abs(centre)
    is_tiny = (size > 0) & (np.nanmax(np.abs(values), axis=0, initial=0) < 1 / LIMITS.size)
    is_offset = varies & (np.abs(centre) > LIMITS.offset * spread)
    return bool(np.any((size > LIMITS.size) | is_tiny | is_offset))


def has_raw_scales(problem: Problem) -> bool:
    structure = problem.structure
    codes = structure.inputs_of(index for index, _ in structure.indices)
    for item in structure.model_inputs:
        if item.is_index or item in codes:
            continue
        sites, values = structure.observers(item), problem.examples[item]
        # Counts of millions pin their rate down so sharply that the first steps' size is lost.
        is_huge = any(s.discrete for s in sites) and np.nanmax(values, initial=0) > LIMITS.size**2
        if is_huge or (not sites and _is_raw(values)):
            return True
    return False


def at_the_mode(
    problem: Problem, settings: Settings, runner: Runner
) -> tuple[Problem, Preconditioner]:
    """The problem started at its mode, and the units there. Without a clear mode it stays."""
    layout, structure = Layout.of(problem), problem.structure
    is_affordable = 0 < layout.size <= LIMITS.global_values and not obstacle(problem, layout)
    if structure.has_network or not is_affordable:
        return problem, Preconditioner()
    rows = problem.train_rows("be fitted")
    some = rows.spread(max(LIMITS.fewest_rows, LIMITS.work // work_per_row(problem)))
    unsolved = Solutions.unsolved(structure, len(some))
    search = Search(Integral(problem, some, layout, runner, settings.seed, unsolved))
    peak = nearest_mode(search.joint(), search.start, search.rng)
    if not peak.is_mode:
        return problem, Preconditioner()

    count, basis = layout.n_variables, None
    if count:
        # The variables given the point estimates, and for a q without correlations each other too.
        inverse = np.linalg.inv(peak.factor / peak.sd[:, None])[:, :count]
        precision = inverse.T @ inverse * len(rows) / len(some)
        if settings.global_guide != "fullrank":
            precision = np.diag(np.diag(precision))
        basis = peak.sd[:count, None] * np.linalg.cholesky(np.linalg.inv(precision))
    steps = peak.factor * math.sqrt(len(some) / min(len(some), settings.batch_size))
    centres, weights = layout.by_variable(peak.point), layout.by_estimate(peak.point[count:])
    return start.from_globals(problem, centres, weights), Preconditioner(basis, steps)
