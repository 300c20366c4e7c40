"""What a fit hands to an integrator, and what a calibrated fit asks of one."""

import numpy as np

from pm_vae._data.rows import Rows
from pm_vae._integrate.lattice import Lattice, obstacle
from pm_vae._integrate.protocol import DrawsByChunk, Integral, Spread
from pm_vae._integrate.rules import Rule
from pm_vae._integrate.solutions import RowModes, Solutions
from pm_vae._problem.layout import Layout
from pm_vae._problem.unconstrained import size_of
from pm_vae._results import kernels, symbolic
from pm_vae._results.climbing import UNCONSTRAINED, Climber
from pm_vae._results.forward import Forward
from pm_vae._results.series_draws import series_draws
from pm_vae._variational.fit import Fit

# Draws from an encoder, whose mean is the guess of where a row's posterior lies.
_DRAWS_FOR_A_GUESS = 10
# With more values in a row, a lattice of a few hundred points is no better than draws from q.
_MOST_VALUES_FOR_A_LATTICE = 6
# From so many importance draws on, the first lattice is doubled, and again as they double.
_DRAWS_FOR_A_DOUBLING = 128


def _start(fit: Fit, rows: Rows, seed: int) -> Solutions:
    """The solutions in hand. For other rows behind a network, only the encoder can guess."""
    structure, guesses = fit.structure, None
    if structure.has_network and fit.state.step and structure.continuous_locals:
        guesses = kernels.means(fit, UNCONSTRAINED, rows, _DRAWS_FOR_A_GUESS, seed)[None]
    start = Solutions.unsolved(structure, len(rows), guesses)
    if fit.solutions and fit.split and rows is fit.split.given:
        return start.with_rows(fit.split.train.dataset.origins(None), fit.solutions)
    return start


def _row_modes(fit: Fit, rows: Rows) -> RowModes | None:
    """The modes in hand. Rows that were held out have not been searched for any."""
    if not (fit.row_modes and fit.split and rows is fit.split.given and len(rows) == fit.n_train):
        return None
    places = fit.split.train.dataset.origins(None)[fit.row_modes.rows]
    return fit.row_modes._replace(rows=places)


def integral_of(fit: Fit, rows: Rows, seed: int, *, with_estimates: bool) -> Integral:
    """Without estimates among its global values, it holds them where the fit has them."""
    problem = fit.problem
    layout, start = Layout.of(problem, with_estimates), _start(fit, rows, seed)
    modes = _row_modes(fit, rows)
    return Integral(problem, rows, layout, fit.runner, seed, start, fit.compiled, modes)


def trained_covariance(fit: Fit) -> np.ndarray | None:
    """The covariance of the global variables' q, if training has given it a meaning."""
    return symbolic.cov(fit) if fit.state.step else None


def local_draws(fit: Fit, rows: Rows, n_draws: int, seed: int) -> DrawsByChunk:
    """Draws of the local variables from their posterior, given each global draw."""
    assert fit.program.posterior is not None
    numbers = fit.program.global_numbers(seed, n_draws)
    if obstacle(fit.structure) and fit.program.shaped:
        found = series_draws(fit, rows, n_draws, seed, may_repeat=False)
        return ((part, iter([{site: x[site][:, numbers] for site in x}])) for part, x in found)
    if obstacle(fit.structure):
        climbs = Climber(fit, rows.missing, seed)(rows, np.arange(len(rows)))
        return ((slice(x.rows[0], x.rows[-1] + 1), x.draws(numbers)) for x in climbs)
    thetas = Forward(fit, seed).calibrated(numbers)
    lattice = Lattice(integral_of(fit, rows, seed, with_estimates=False))
    spread = Spread(symbolic.mean(fit), fit.program.posterior.chol)
    return lattice.with_row_modes(spread.mean).draw(thetas, spread)


def suits_a_lattice(fit: Fit) -> bool:
    """Whether `row_log_likelihoods` is better for this fit than importance draws from its q."""
    size = size_of(fit.structure.continuous_locals)
    is_small = 0 < size <= _MOST_VALUES_FOR_A_LATTICE and not fit.structure.has_network
    return is_small and fit.program.posterior is not None


def row_log_likelihoods(fit: Fit, rows: Rows, n_draws: int, n_inner: int, seed: int) -> np.ndarray:
    """log p(row | global draw) by (draw, row), from a lattice that grows with `n_inner`."""
    thetas = Forward(fit, seed).calibrated(fit.program.global_numbers(seed, n_draws))
    first = Rule.first(size_of(fit.structure.continuous_locals))
    rule = Rule(first.n_points << (n_inner // _DRAWS_FOR_A_DOUBLING).bit_length())
    lattice = Lattice(integral_of(fit, rows, seed, with_estimates=False), rule)
    integrator = lattice.suited_to(thetas[0]).with_row_modes(symbolic.mean(fit))
    return np.array([integrator.log_marginal(theta, gradient=False).rows for theta in thetas])
