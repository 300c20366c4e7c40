"""The rungs for a row, on NumPy densities whose integrals are known."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pm_vae._anneal import annealing, ladder, solve, weights
from pm_vae._base import hashed


@dataclass(frozen=True)
class Same:
    """One density for every row."""

    evaluate: object
    keys: np.ndarray

    def __call__(self, points):
        values, gradients = self.evaluate(points)
        return np.nan_to_num(values, nan=-np.inf, neginf=-np.inf), np.nan_to_num(gradients)

    def select(self, rows):
        return replace(self, keys=self.keys[rows])


def rows_of(evaluate, count, seed=0):
    return Same(evaluate, hashed.key(seed, np.arange(count)))


def climbed(densities, size, effort=None, mean=0.0):
    shape = (len(densities.keys), size)
    with np.errstate(all="ignore"):
        start = solve.starts(densities, np.full(shape, mean), np.ones(shape), 0.0, 2.0)
    return ladder.climbed(densities, start, effort or ladder.Effort())


class SkewedAndMixed:
    """Logarithms of gamma variables, mixed by a matrix. The integral is 1."""

    def __init__(self, size, shape=1.5):
        self.shape = shape
        self.mixing = (
            np.eye(size) + np.random.default_rng(0).normal(size=(size, size)) / size**0.5 / 2
        )
        self.constant = np.linalg.slogdet(self.mixing)[1] - size * special.gammaln(shape)

    def __call__(self, points):
        x = points @ self.mixing
        values = (self.shape * x - np.exp(x)).sum(axis=-1) + self.constant
        return values, (self.shape - np.exp(x)) @ self.mixing.T

    def draws(self, rng, *shape):
        x = np.log(rng.gamma(self.shape, size=(*shape, len(self.mixing))))
        return x @ np.linalg.inv(self.mixing)


@settings(max_examples=15)
@given(st.lists(st.floats(-3, 1), min_size=1, max_size=20), st.integers(0, 100))
def test_a_gaussian_at_any_scale_and_distance_needs_no_annealing(powers, seed):
    rng, size = np.random.default_rng(seed), len(powers)
    root = 10.0 ** np.array(powers)[:, None] * np.linalg.qr(rng.normal(size=(size, size)))[0]
    mean, inverse = 30 * rng.normal(size=size), np.linalg.inv(root)

    def evaluate(points):
        noise = (points - mean) @ inverse
        return -(noise**2).sum(axis=-1) / 2, -noise @ inverse.T

    found = climbed(rows_of(evaluate, 2), size).estimate
    exact = np.log(10) * sum(powers) + size * np.log(2 * np.pi) / 2
    assert (found.rung == weights.SOLVED).all()
    np.testing.assert_allclose(found.log_integral, exact, atol=0.08)


@pytest.mark.parametrize(("size", "rung"), [(2, weights.SOLVED), (30, weights.ANNEALED)])
def test_two_stated_errors_cover_the_integral(size, rung):
    found = climbed(rows_of(SkewedAndMixed(size), 100), size).estimate
    assert np.median(found.rung) == rung and found.is_reliable.all()
    assert np.mean(np.abs(found.log_integral) < 2 * found.error) >= 0.9
    assert abs(found.log_integral.mean()) < 0.1 and found.error.mean() < 0.25


def test_rows_with_more_values_than_a_block_are_annealed():
    found = climbed(rows_of(SkewedAndMixed(150, 20.0), 2), 150).estimate
    np.testing.assert_array_less(np.abs(found.log_integral), 3 * found.error)
    assert found.is_reliable.all()


def test_a_mode_that_the_start_does_not_see_is_weighed():
    means, shares = np.array([[-2.0, -2], [2, 1]]), np.array([0.2, 0.8])

    def evaluate(points):
        terms = stats.norm.logpdf(points[..., None, :], means, 0.2).sum(axis=-1) + np.log(shares)
        pulls = special.softmax(terms, axis=-1)[..., None] * (means - points[..., None, :]) / 0.04
        return special.logsumexp(terms, axis=-1), pulls.sum(axis=-2)

    found = climbed(rows_of(evaluate, 20), 2, mean=-2.0)
    np.testing.assert_allclose(found.estimate.log_integral, 0, atol=0.15)
    assert np.mean(found.points[..., 0] > 0) == pytest.approx(0.8, abs=0.03)


def test_the_error_covers_a_mode_on_a_hard_bound():
    def evaluate(points):
        return np.where((points > 0).all(axis=-1), -points.sum(axis=-1), -np.inf), 0 * points - 1

    found = climbed(rows_of(evaluate, 30), 2, mean=1.0).estimate
    assert abs(found.log_integral.mean()) < found.error.mean() < 0.3
    assert np.mean(np.abs(found.log_integral) < 2 * found.error) >= 0.9


@pytest.mark.parametrize(("n_steps", "width"), [(2, (0.3, 5)), (60, (0, 0.1))])
def test_annealing_both_ways_closes_in_on_the_integral(n_steps, width, rng):
    truth = SkewedAndMixed(30)
    densities = rows_of(truth, 60)
    found = climbed(densities, 30, ladder.Effort(runs=0))
    angles = annealing.tuned_angles(densities, found.q, found.points)
    exact = np.repeat(truth.draws(rng, 60, 1), 8, axis=1)
    forth = annealing.annealed(densities, found.q, angles, 8, n_steps).log_weights
    back = annealing.annealed_back(densities, found.q, angles, exact, n_steps)
    lower, upper = weights.log_mean_exp(forth).mean(), -weights.log_mean_exp(back).mean()
    assert lower < 0.03 and upper > -0.03
    assert width[0] < upper - lower < width[1]


def test_no_row_depends_on_its_company():
    densities, some = rows_of(SkewedAndMixed(20), 6), np.array([4, 1])
    whole, part = climbed(densities, 20), climbed(densities.select(some), 20)
    np.testing.assert_allclose(part.estimate.log_integral, whole.estimate.log_integral[some])
