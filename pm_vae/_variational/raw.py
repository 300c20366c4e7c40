"""Models whose global values lie on awkward scales, as slopes on birth years and incomes do.

An optimizer with one rate for each number would crawl along their ridges. So such a fit starts at
the mode of the marginal posterior of some rows, and takes its steps in the units of the curvature.
"""

import math
from dataclasses import dataclass

import numpy as np

from pm_vae._integrate.lattice import work_per_row
from pm_vae._integrate.protocol import Integral
from pm_vae._integrate.solutions import Solutions
from pm_vae._marginal.method import obstacle
from pm_vae._marginal.modes import nearest_mode
from pm_vae._marginal.search import Search
from pm_vae._problem import start
from pm_vae._problem.layout import Layout
from pm_vae._problem.problem import Problem
from pm_vae._problem.rawness import raw_covariates
from pm_vae._q.form import Preconditioner
from pm_vae._runners.base import Runner
from pm_vae._variational.settings import Settings


@dataclass(frozen=True)
class Limits:
    """Which models start at their mode, and what finding it may cost.

    Attributes
    ----------
    count
        Larger counts pin their rate down so sharply that the first steps' size is lost.
    global_values
        With more, the curvature would cost too much.
    work, fewest_rows
        Numbers in one evaluation, which decide on how many rows the mode is found.
    shifts
        Each start of the search moves the transformed values by one of these.
    """

    count: float = 900.0
    global_values: int = 100
    work: int = 2**19
    fewest_rows: int = 200
    shifts: tuple[float, ...] = (0, -5, -10)


LIMITS = Limits()


def has_raw_scales(problem: Problem) -> bool:
    structure, sample = problem.structure, problem.examples
    counts = [x for x in structure.model_inputs if any(s.discrete for s in structure.observers(x))]
    is_huge = any(np.nanmax(sample[item], initial=0) > LIMITS.count for item in counts)
    return is_huge or bool(raw_covariates(structure, sample))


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
    # A positive rate that starts near 1 may flatten all that it does to a raw covariate.
    shifts = LIMITS.shifts if layout.is_bounded.any() else LIMITS.shifts[:1]
    density, starts = search.joint(), (search.start + x * layout.is_bounded for x in shifts)
    peaks = [x for x in (nearest_mode(density, at, search.rng) for at in starts) if x.is_mode]
    if not peaks:
        return problem, Preconditioner()
    # A later start must win clearly, so that the declared one decides between mirror images.
    peak = max(peaks, key=lambda x: x.value + (x is peaks[0]))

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
