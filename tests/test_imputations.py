"""Multiple imputation is proper: its draws vary as those from the exact posterior do."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pm_vae as pv
from tests.truth import fit


def few_observed(n_rows, share, path=None):
    """Unit normals about an unknown mean in each of 40 columns."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, 40))
    x[rng.permutation(n_rows) >= share * n_rows] = np.nan
    if path:
        np.save(path, x)
    with pm.Model() as model:
        data = pv.Data("x", np.load(path, mmap_mode="r") if path else x)
        pm.Normal("obs", pv.param("mean", np.zeros(40)), 1, observed=data)
    return model, np.isnan(x[:, 0])


@pytest.mark.parametrize(
    ("n_rows", "on_disk"),
    [
        (400, False),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(400, True), (20_000, False)]),
    ],
)
def test_the_mean_of_the_imputed_cells_has_its_predictive_variance(n_rows, on_disk, tmp_path):
    model, is_missing = few_observed(n_rows, 0.2, tmp_path / "x.npy" if on_disk else None)
    draws = fit(1000, model=model).impute(n_samples=1, draws=16)["obs"].to_numpy()
    variance = draws[:, is_missing].mean(axis=1).var(axis=0, ddof=1).mean()
    # Without weights of their own, the draws would have only the second term: a fifth of this.
    assert variance == pytest.approx(1 / np.sum(~is_missing) + 1 / is_missing.sum(), rel=0.25)


def test_a_fit_without_its_rows_says_that_its_draws_share_their_weights(tmp_path):
    x = np.where(np.eye(30, 3), np.nan, np.random.default_rng(0).normal(size=(30, 3)))
    fit(5, model=pv.models.factor_analysis(x, 1)).save(tmp_path / "fit")
    with pytest.warns(UserWarning, match="without its data, so all draws share"):
        pv.load(tmp_path / "fit").impute(x, 10, draws=2)


@pytest.mark.slow
def test_many_weak_slopes_do_not_shrink(rng):
    x = rng.normal(size=(1000, 12))
    x[:, 9:] = x[:, 9:] > 0
    y = x @ np.tile([0.5, -0.5, 0.25, 0], 3) + rng.normal(size=1000)
    is_seen = rng.random(1000) < 0.6
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.where(is_seen, y, np.nan))
    frames = fit(model=pv.models.tabular_vae(frame)).impute(draws=10, as_frame=True)
    design = np.c_[x, np.ones(1000)]
    pooled = np.linalg.lstsq(design, np.mean([f.y for f in frames], axis=0))[0][:-1]
    # With only the outcome missing, the complete rows give the maximum likelihood.
    best = np.linalg.lstsq(design[is_seen], y[is_seen])[0][:-1]
    assert pooled @ best / (best @ best) == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_a_predictor_that_is_missing_by_the_outcome_keeps_its_slope(rng):
    soil = rng.normal(size=700)
    rain = 0.5 * soil + rng.normal(size=700)
    crop = 0.5 * soil + 0.8 * rain + rng.normal(size=700)
    is_seen = rng.logistic(crop / crop.std()) < 0.45
    frame = pd.DataFrame({"soil": soil, "rain": np.where(is_seen, rain, np.nan), "crop": crop})
    frames = fit(model=pv.models.tabular_vae(frame)).impute(draws=20, as_frame=True)
    others = np.c_[soil, crop, np.ones(700)]

    def slope(rain):
        return np.linalg.lstsq(np.c_[rain, soil, np.ones(700)], crop)[0][0]

    def exact_draw():
        """From the posterior of a linear regression, which is the true model."""
        x, y = others[is_seen], rain[is_seen]
        best, (squares,) = np.linalg.lstsq(x, y)[:2]
        variance = squares / rng.chisquare(len(y) - 3)
        drawn = rng.multivariate_normal(best, variance * np.linalg.inv(x.T @ x))
        return np.where(is_seen, rain, rng.normal(others @ drawn, np.sqrt(variance)))

    ours, exact = [slope(f.rain) for f in frames], [slope(exact_draw()) for _ in range(500)]
    assert np.mean(ours) == pytest.approx(np.mean(exact), rel=0.05)
    assert 0.6 < np.std(ours, ddof=1) / np.std(exact) < 1.7
