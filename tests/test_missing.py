"""Missing cells, against Gaussian marginals and conditionals."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pm_vae as pv
from tests.truth import LinearGaussian, assert_evidence, assert_same_fit, fit, small_vae

TRUTH = LinearGaussian(300)
MASK = np.random.default_rng(1).random((300, 5)) < 0.3
MASK[0] = True
HOLED = np.where(MASK, np.nan, TRUTH.x)


@pytest.fixture(scope="module")
def approx():
    return fit(2000, model=TRUTH.model(), data=HOLED, objective=pv.IWAE(5))


def conditional(row):
    """The mean and variance of all cells, given the observed ones."""
    seen, cov = ~MASK[row], TRUTH.marginal_cov
    gain = cov[:, seen] @ np.linalg.inv(cov[np.ix_(seen, seen)])
    return TRUTH.b + gain @ (TRUTH.x[row] - TRUTH.b)[seen], np.diag(cov - gain @ cov[seen])


def test_missing_cells_drop_out_of_the_evidence(approx):
    exact = [
        stats.multivariate_normal.logpdf(x[s], TRUTH.b[s], TRUTH.marginal_cov[np.ix_(s, s)])
        if s.any()
        else 0
        for x, s in zip(TRUTH.x, ~MASK)
    ]
    assert_evidence(approx, np.array(exact))
    assert np.isfinite(approx.hist).all()


def test_the_encoder_knows_which_cells_are_missing(approx):
    sd = approx.encode()["z_sd"].values[:, 0]
    assert sd[0] > 2 * sd[~MASK.any(axis=1)].mean()


def test_imputations_follow_the_conditional_distribution(approx):
    means, variances = map(np.array, zip(*map(conditional, range(40))))
    filled = approx.impute(HOLED[:40], 5000)["obs"].values
    np.testing.assert_allclose(filled, means, atol=0.1)
    np.testing.assert_array_equal(filled[~MASK[:40]], TRUTH.x[:40][~MASK[:40]])
    draws = approx.impute(HOLED[:40], 100, draws=150)["obs"].values
    scores = (draws - means)[:, MASK[:40]] / np.sqrt(variances[MASK[:40]])
    assert abs(scores.mean()) < 0.04 and scores.std() == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_what_lies_under_a_mask_changes_nothing():
    forms = [
        HOLED,
        np.ma.masked_array(np.where(MASK, np.inf, TRUTH.x), MASK),
        pd.DataFrame(HOLED).astype("Float64"),
    ]
    first, *others = (fit(5, model=small_vae(HOLED), data=x) for x in forms)
    for other in others:
        assert_same_fit(first, other)


def test_a_joint_likelihood_is_refused_by_name():
    with pm.Model():
        z = pm.Normal("z", shape=(300, 5))
        pm.MvNormal("joint", z, np.eye(5), observed=TRUTH.x)
        with pytest.raises(ValueError, match=r"'joint' cannot be marginalized.*row 0"):
            fit(1, data=HOLED)


def test_a_missing_covariate_is_refused():
    with pytest.raises(ValueError, match="'covariates' is a covariate"):
        fit(1, model=pv.models.vae(TRUTH.x, likelihood="normal", covariates=HOLED))


@pytest.mark.filterwarnings("ignore")
def test_nan_given_straight_to_pymc_gives_the_same_fit():
    def fitted(values, **options):
        with pm.Model():
            pm.Normal("obs", pm.Normal("z", shape=(300, 5)), observed=values)
            return fit(5, **options)

    assert_same_fit(fitted(HOLED), fitted(TRUTH.x, data=HOLED), 1e-6)


@pytest.mark.slow
def test_a_container_without_dims_holds_missing_cells():
    def fitted(container, values, **options):
        with pm.Model():
            x = container("x", values)
            z = pm.Normal("z", shape=(x.shape[0], 1))
            pm.Normal("obs", z * pv.param("w", np.ones(5)), observed=x)
            return fit(20, **options)

    assert_same_fit(fitted(pv.Data, HOLED), fitted(pm.Data, TRUTH.x, data=HOLED))


@pytest.mark.slow
@pytest.mark.parametrize("width", [6, 200])
def test_rows_unlike_the_training_rows_get_their_posterior(width, rng, tmp_path):
    with pm.Model() as model:
        x = pm.Data("x", rng.normal(size=(300, 1)) + rng.normal(size=(300, width)))
        pm.Normal("obs", pm.Normal("z", shape=x.shape[0])[:, None], observed=x)
        fit(600).save(tmp_path / "a")
    approx, new = pv.load(tmp_path / "a", model), np.full((7, width), np.nan)
    new[1, 0], new[2, ::2], new[3], new[4], new[5] = 2, 2.5, 6.5, 40, 5000
    new[6] = x.get_value()[0]
    sd = (1 + np.isfinite(new).sum(axis=1)) ** -0.5
    mean = np.nansum(new, axis=1) * sd**2

    found, draws = approx.encode(new), approx.sample(2000, new, calibrate=False).predictions["z"][0]
    for means, sds in [(found["z_mean"], found["z_sd"]), (draws.mean("draw"), draws.std("draw"))]:
        np.testing.assert_allclose(((means - mean) / sd)[:6], 0, atol=0.15)
        np.testing.assert_allclose(sds[:6], sd[:6], rtol=0.1)
    np.testing.assert_allclose(approx.impute(new)["obs"][:3, 1], mean[:3], atol=0.1)
    assert approx.log_evidence(new)["log_evidence"][0] == pytest.approx(0, abs=0.02)
    # The others are left alone, and a refined row does not depend on its company.
    assert found["z_mean"][6] == pytest.approx(approx.encode()["z_mean"].values[0], abs=1e-5)
    assert found["z_mean"][1] == pytest.approx(approx.encode(new[1:2])["z_mean"].item(), abs=1e-4)
