"""The marginal method's algorithms, on NumPy targets whose answers are known."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pm_vae._anneal.moves import Chance, Position, moved
from pm_vae._base import hashed
from pm_vae._integrate.rules import Rule
from pm_vae._marginal import bridge, modes, nuts, reweighting, stencil
from pm_vae._marginal.accuracy import accuracy
from pm_vae._marginal.convergence import convergence
from pm_vae._marginal.density import LogDensity
from pm_vae._marginal.estimates import with_variables_integrated_out
from pm_vae._marginal.maximum import maximum
from pm_vae._marginal.peak import Peak
from pm_vae._marginal.proposal import Proposal
from pm_vae._marginal.run import Run


def unbounded(evaluate, size):
    return LogDensity(evaluate, np.zeros(size, bool))


def gaussian(mean, precision):
    def evaluate(x):
        gradient = precision @ (mean - x)
        return (x - mean) @ gradient / 2, gradient

    return unbounded(evaluate, len(mean))


def log_gamma(shapes):
    """The logarithms of gamma variables. The density's integral is the product of Γ(shape)."""
    return LogDensity(
        lambda x: (shapes @ x - np.exp(x).sum(), shapes - np.exp(x)), np.ones(len(shapes), bool)
    )


def each(value):
    return lambda points: np.array([value(x) for x in points])


def two_modes(second_weight):
    centres, log_weights = np.array([-1.0, 2.5]), np.log([1, second_weight])

    def evaluate(x):
        logs = log_weights + stats.norm.logpdf(x[0], centres, 0.2)
        return special.logsumexp(logs), np.array([special.softmax(logs) @ (centres - x[0]) / 0.04])

    return unbounded(evaluate, 1)


def assert_follows_log_gamma(found, shapes):
    for draws, shape in zip(found.draws.T, shapes):
        truth, levels = stats.loggamma(shape), [0.025, 0.5, 0.975]
        error = np.quantile(draws, levels) - truth.ppf(levels)
        np.testing.assert_array_less(np.abs(error), 0.25 * truth.std())
    error = found.checks.log_marginal_likelihood - special.gammaln(shapes).sum()
    assert abs(error) < 4 * found.checks.log_marginal_likelihood_error < 0.2


@settings(max_examples=20)
@given(st.lists(st.integers(-4, 4), min_size=1, max_size=6), st.integers(0, 99))
def test_a_peak_is_found_at_any_scales(powers, seed):
    rng, sd = np.random.default_rng(seed), 10.0 ** np.array(powers)
    mixing = np.eye(len(sd)) + 0.3 * np.tril(rng.normal(size=(len(sd), len(sd))), -1)
    correlation = mixing @ mixing.T
    mean = 20 * sd * rng.normal(size=len(sd))
    density = gaussian(mean, np.linalg.inv(correlation) / np.outer(sd, sd))
    peak = density.peak_from(np.zeros(len(sd)))
    assert peak.is_mode
    np.testing.assert_allclose(peak.point / sd, mean / sd, atol=0.05)
    found = peak.factor @ peak.factor.T / np.outer(sd, sd)
    np.testing.assert_allclose(found, correlation, atol=0.01)


@pytest.mark.parametrize(("weight", "has_rival"), [(2.0, True), (1000.0, False)])
def test_the_highest_mode_is_found_from_a_lower_one(weight, has_rival, rng):
    density = two_modes(weight)
    found = modes.highest_mode(density, density, 10, np.array([-1.0]), rng)
    assert found.highest.point == pytest.approx([2.5], abs=0.01)
    assert found.highest.log_mass == pytest.approx(np.log(weight), abs=0.01)
    assert (found.rival is not None) == has_rival


def test_weights_mend_a_skewed_posterior(rng):
    shapes = np.array([4.0, 10.0])
    density = log_gamma(shapes)
    peak = density.peak_from(np.zeros(2))
    found, _ = reweighting.around(density, each(lambda x: density(x)[0]), peak, 1, 1000, 4000, rng)
    assert found.checks.method == "reweighted"
    assert_follows_log_gamma(found, shapes)


def test_a_costly_gaussian_needs_no_weights(rng):
    mean, cov = np.array([3.0, -1.0]), np.array([[1.0, 0.9], [0.9, 1.0]])
    density = gaussian(mean, np.linalg.inv(cov))
    found, _ = reweighting.around(density, None, density.peak_from(mean), 2**20, 1000, 4000, rng)
    assert found.checks.method == "gaussian"
    np.testing.assert_allclose(np.cov(found.draws.T), cov, atol=0.08)
    log_volume = np.linalg.slogdet(2 * np.pi * cov)[1] / 2
    assert found.checks.log_marginal_likelihood == pytest.approx(log_volume, abs=1e-3)


def test_weights_give_up_on_a_funnel(rng):
    def value(x):
        return stats.norm.logpdf(x[0], 0, 3) + stats.norm.logpdf(x[1:], 0, np.exp(x[0] / 2)).sum()

    guess = gaussian(np.zeros(10), np.eye(10)).peak_from(np.zeros(10))
    assert reweighting.reweighted(each(value), guess, 1000, 4000, rng) is None


def test_nuts_reaches_a_long_tail(rng):
    shapes = np.array([0.7, 2.0])
    start = Peak(np.zeros(2), 0, np.eye(2), False)
    found = nuts.sampled(log_gamma(shapes), start, Run(2000, 2, 2000, 1), ["a", "b"], rng)
    assert not found.checks.warnings
    assert_follows_log_gamma(found, shapes)


def test_a_ridge_is_told_from_a_peak():
    # Only the sum of the last two entries matters.
    precision = np.array([[4.0, 0, 0], [0, 1, 1], [0, 1, 1]])
    density = gaussian(np.array([1.0, 2, 3]), precision)
    found = maximum(density, density.peak_from(np.zeros(3)).point, density.is_bounded)
    assert found.is_loose.tolist() == [False, True, True]
    assert found.peak.point[1:].sum() == pytest.approx(5, abs=0.05)
    assert found.peak.sd[0] == pytest.approx(0.5, rel=0.01)


def test_a_variance_beside_an_unknown_mean_is_the_unbiased_one(rng):
    """With the mean integrated out, the maximum divides by n - 1, where the joint one has n."""
    y = rng.normal(3, 2, 6)

    def evaluate(theta):
        distances = (y - theta[0]) / np.exp(theta[1])
        gradient = [distances.sum() / np.exp(theta[1]), distances @ distances - len(y)]
        return -distances @ distances / 2 - len(y) * theta[1], np.array(gradient)

    joint, start = LogDensity(evaluate, np.array([False, True])), np.log([y.std()])
    peak = joint.given(start).peak_from(np.zeros(1))
    found, peak = with_variables_integrated_out(joint, peak, start, rng)
    assert np.exp(found.peak.point[0]) == pytest.approx(y.std(ddof=1), rel=0.02)
    assert peak.point == pytest.approx([y.mean()], abs=0.02)


def test_noise_in_a_gradient_is_measured_in_posterior_sds(rng):
    # Noise of sd s in the gradient moves the mean of a posterior of sd t by s t sds.
    gradients, rows = 0.05 * rng.normal(size=(4000, 1)), np.zeros((4000, 30))
    assert accuracy(gradients, rows, np.array([[4.0]])).error == pytest.approx(0.2, rel=0.05)


def test_the_stated_error_of_the_evidence_is_its_scatter(rng):
    """Mirrored draws of a symmetric posterior have equal weights, and count once."""
    density = gaussian(np.zeros(3), np.eye(3))
    peak = density.peak_from(np.zeros(3))
    runs = [
        reweighting.reweighted(each(lambda x: -x @ x / 2), peak, 300, 10, rng) for _ in range(150)
    ]
    scatter = np.std([run.checks.log_marginal_likelihood for run in runs])
    stated = np.mean([run.checks.log_marginal_likelihood_error for run in runs])
    assert stated == pytest.approx(scatter, rel=0.15)


@pytest.mark.parametrize("size", [3, 6, 10, 19])
def test_a_larger_lattice_integrates_better(size):
    def error(count):
        points, log_volumes = Rule(count).points(hashed.key(np.arange(40)), size)
        return special.logsumexp(stats.norm.logpdf(points).sum(axis=2) + log_volumes, axis=1).std()

    # Independent points would gain a factor of 5.7.
    assert error(8192) < error(256) / 5.7


@pytest.mark.parametrize("seed", range(5))
def test_weights_keep_the_tail_of_a_scale_that_reaches_zero(seed):
    """The scale is Normal(2, 1) above zero, so its logarithm has a thin but long lower tail."""

    def values(points):
        return -((np.exp(points[:, 0]) - 2) ** 2) / 2 + points[:, 0]

    peak = stencil.find_peak(values, np.zeros(1), np.ones(1, bool))
    found = reweighting.reweighted(values, peak, 2000, 8000, np.random.default_rng(seed))
    cumulative = stats.truncnorm(-2, np.inf, 2).cdf(
        np.quantile(np.exp(found.draws), [0.025, 0.975])
    )
    np.testing.assert_allclose(cumulative, [0.025, 0.975], atol=0.01)


@settings(max_examples=20)
@given(st.integers(0, 999), st.floats(0.3, 5))
def test_a_fitted_proposal_draws_from_its_own_density(seed, shape):
    rng, grid = np.random.default_rng(seed), np.linspace(-400, 100, 200_001)
    sample = np.log(rng.gamma(shape, size=(300, 1)))
    q = Proposal.plain(np.zeros(1), np.eye(1)).matched(sample, np.full(300, 1 / 300), 300)
    cumulative = np.cumsum(np.exp(q.log_density(grid[:, None]))) * 0.0025
    assert cumulative[-1] == pytest.approx(1, abs=1e-3)
    levels = np.interp(q.draw(rng, 8000)[::2, 0], grid, cumulative)
    assert stats.kstest(levels, "uniform").statistic < 0.035


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(1, 4))
def test_scouts_have_the_weights_that_their_density_gives(seed, size):
    q = Proposal.plain(np.zeros(size), np.eye(size))._replace(scouts=0.25)
    draws = q.draw(np.random.default_rng(seed), 40_000)
    # This target is three times as wide as the proposal along one axis.
    target = stats.norm(0, np.r_[3, np.ones(size - 1)])
    weights = np.exp(target.logpdf(draws).sum(axis=1) - q.log_density(draws))
    assert weights.mean() == pytest.approx(1, abs=0.04)
    assert np.mean(weights * (draws[:, 0] < -6)) == pytest.approx(stats.norm.cdf(-2), rel=0.35)


@settings(max_examples=20)
@given(st.lists(st.integers(-3, 2), min_size=1, max_size=4), st.integers(0, 99))
def test_a_peak_is_found_from_values_alone(powers, seed):
    rng, sd = np.random.default_rng(seed), 10.0 ** np.array(powers)
    mixing = np.eye(len(sd)) + 0.5 * np.tril(rng.normal(size=(len(sd), len(sd))), -1)
    truth = stats.multivariate_normal(8 * rng.normal(size=len(sd)), mixing @ mixing.T)
    values = each(lambda x: truth.logpdf(x / sd))
    peak = stencil.find_peak(values, np.zeros(len(sd)), np.zeros(len(sd), bool))
    assert peak.is_mode
    np.testing.assert_allclose(peak.point / sd, truth.mean, atol=0.01)
    np.testing.assert_allclose(peak.factor @ peak.factor.T / np.outer(sd, sd), truth.cov, atol=0.01)


def test_moves_are_exact_around_a_poor_gaussian(rng):
    density = log_gamma(np.array([1.5, 6.0]))

    def at(noise):
        value, gradient = density(1 + 0.6 * noise)
        excess = np.array(value + noise @ noise / 2)
        return Position(noise, 1 + 0.6 * noise, np.array(value), excess, 0.6 * gradient + noise)

    position, draws = at(np.zeros(2)), []
    for _ in range(6000):
        position = moved(position, at, 1.5, 3, Chance(rng.normal(size=2), rng.random(()))).position
        draws.append(position.values)
    for column, shape in zip(np.transpose(draws), (1.5, 6.0)):
        assert stats.kstest(column, stats.loggamma(shape).cdf).statistic < 0.03


@pytest.mark.parametrize("fault", ["level", "spread", "slow"])
def test_one_bad_value_among_thousands_is_found(fault, rng):
    draws = {"a": rng.normal(size=(2, 1000)), "b": rng.normal(size=(2, 1000, 3000))}
    assert convergence(draws, 0).is_good
    bad = draws["b"][:, :, 1234]
    if fault == "slow":
        bad[:] = np.repeat(bad[:, ::20], 20, axis=1)
    else:
        bad[1] = bad[1] + 0.5 if fault == "level" else 2 * bad[1]
    found = convergence(draws, 0)
    assert found.worst == "b" and "not converged" in found.warnings[0]
    assert found.r_hat == pytest.approx(az.rhat(bad))


def test_a_bridge_finds_the_integral_within_its_error(rng):
    shapes = np.array([1.0, 3.0, 9.0])
    draws, values = (
        np.log(rng.gamma(shapes, size=(2000, 3))),
        each(lambda x: log_gamma(shapes)(x)[0]),
    )
    total, error = bridge.from_draws(values, draws, 2000, rng)
    assert abs(total - special.gammaln(shapes).sum()) < 4 * error < 0.05
