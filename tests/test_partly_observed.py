"""Missing labels and covariates that others depend on, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import pm_vae as pv
from tests.truth import fit

RNG = np.random.default_rng(0)
N, WEIGHTS, MEANS = 400, np.array([0.5, 0.3, 0.2]), np.array([-1.5, 0.0, 2.0])
CLASSES = RNG.choice(3, N, p=WEIGHTS)
X = RNG.normal(MEANS[CLASSES], 1)
HIDDEN = RNG.random(N) < 0.6
LABELS = np.where(HIDDEN, np.nan, CLASSES)
JOINT = np.log(WEIGHTS) + stats.norm.logpdf(X[:, None], MEANS, 1)
PROBS = np.where(HIDDEN[:, None], softmax(JOINT, axis=1), np.eye(3)[CLASSES])
EVIDENCE = np.where(HIDDEN, logsumexp(JOINT, axis=1), JOINT[np.arange(N), CLASSES])


def classes(labels=LABELS, categories=None):
    """With a local variable between the class and the data, which leaves their sd at 1."""
    with pm.Model() as model:
        x, known = pv.Data("x", X), pv.Data("labels", labels, categories=categories)
        y = pm.Categorical("y", WEIGHTS, observed=known)
        z = pm.Normal("z", 0, 0.6, shape=x.shape[0])
        pm.Normal("obs", pt.constant(MEANS)[y] + z, 0.8, observed=x)
    return model


@pytest.fixture(scope="module")
def classified():
    return fit(2500, model=classes())


def test_a_missing_label_is_summed_out(classified):
    evidence = classified.log_evidence(n_samples=300)["log_evidence"]
    np.testing.assert_allclose(evidence, EVIDENCE, atol=0.03)
    assert classified.elbo()["elbo"].mean() == pytest.approx(EVIDENCE.mean(), abs=0.03)


def test_class_probabilities(classified):
    np.testing.assert_allclose(classified.encode()["y_probs"], PROBS, atol=0.05)
    filled = classified.impute(n_samples=300)
    np.testing.assert_allclose(filled["y_probs"], PROBS, atol=0.01)
    assert np.all(filled["y"][~HIDDEN] == CLASSES[~HIDDEN])


def test_new_rows_may_leave_the_label_out(classified):
    expected = softmax(JOINT[:20], axis=1)
    np.testing.assert_allclose(classified.encode(X[:20])["y_probs"], expected, atol=0.05)


@pytest.mark.slow
def test_draws_of_a_label(classified):
    drawn = classified.sample(400, calibrate=False).posterior["y"][0].to_numpy()
    completed = classified.impute(n_samples=50, draws=100)["y"].to_numpy()
    for values in (drawn, completed):
        assert np.all(values[:, ~HIDDEN] == CLASSES[~HIDDEN])
        assert np.abs((values[..., None] == np.arange(3)).mean(axis=0) - PROBS).mean() < 0.02
    new = classified.generate(3000)
    assert stats.kstest(new["obs"] - MEANS[new["y"]], "norm").pvalue > 0.001
    decoded = classified.decode({"y": [2, 0], "z": [0.0, 0.5]})["obs"]
    np.testing.assert_allclose(decoded, [2, -1], atol=1e-6)
    assert not classified.diagnose().warnings


def test_it_saves(classified, tmp_path):
    classified.save(tmp_path / "fit.npz")
    loaded = pv.load(tmp_path / "fit.npz", classes())
    xr.testing.assert_identical(loaded.encode(), classified.encode())


@pytest.mark.slow
def test_labels_that_training_never_lacked():
    names = np.array(["cat", "dog", "eel"])
    approx = fit(1500, model=classes(names[CLASSES], names))
    assert "y_probs" not in approx.encode()
    new = {"x": X[:60], "labels": pd.Series(names[CLASSES[:60]]).mask(HIDDEN[:60])}
    found = approx.encode(new)["y_probs"]
    assert list(found["y_category"]) == list(names)
    np.testing.assert_allclose(found, PROBS[:60], atol=0.06)
    np.testing.assert_allclose(approx.impute(new)["y_probs"], PROBS[:60], atol=0.01)


@pytest.mark.slow
def test_the_classifier_term_teaches_a_written_q_the_regression_of_its_labels():
    """No row lacks its label, so nothing else trains that q."""
    model = classes(CLASSES)
    slope, intercept = pv.param("slope", np.zeros(3)), pv.param("intercept", np.zeros(3))
    q = pm.Categorical.dist(logit_p=model["x"][:, None] * slope + intercept)
    options = {"model": model, "local_rv": {"y": q}, "batch_size": N}
    assert not fit(50, **options).point_estimates["slope"].any()
    found = fit(2000, classifier_weight=1, **options).point_estimates
    guesses = softmax(X[:, None] * found["slope"] + found["intercept"], axis=1)
    score = np.c_[np.ones(N), X].T @ (np.eye(3)[CLASSES] - guesses)
    np.testing.assert_allclose(score, 0, atol=0.05)


AGE = RNG.normal(50, 10, (N, 2))
SLOPES = np.array([0.2, -0.1])
OUTCOME = RNG.normal(AGE @ SLOPES, 1.5)
GONE = np.c_[HIDDEN, ~HIDDEN & (RNG.random(N) < 0.3)]
HOLED = np.where(GONE, np.nan, AGE)


def regression(how):
    with pm.Model() as model:
        if how == "array":
            with pytest.warns(pm.exceptions.ImputationWarning):
                age = pm.Normal("age", 50, 10, observed=HOLED)
        else:
            held = pv.Data("ages", HOLED)
            age = held if how == "container" else pm.Normal("age", 50, 10, observed=held)
        pm.Normal("outcome", age @ SLOPES, 1.5, observed=OUTCOME)
        if how == "container":
            pm.Normal("age", 50, 10, observed=held)
    return model


@pytest.mark.parametrize(
    "how", ["variable", *(pytest.param(x, marks=pytest.mark.slow) for x in ("container", "array"))]
)
def test_a_missing_covariate_with_a_prior(how):
    approx = fit(2500, model=regression(how))
    filled = np.where(GONE, 50, AGE)
    variance = 1.5**2 + 100 * (GONE * SLOPES**2).sum(axis=1)
    residual = OUTCOME - filled @ SLOPES
    exact = stats.norm.logpdf(residual, 0, np.sqrt(variance))
    exact += (stats.norm.logpdf(AGE, 50, 10) * ~GONE).sum(axis=1)
    mean = filled + GONE * 100 * SLOPES * (residual / variance)[:, None]
    sd = np.sqrt(GONE * (100 - 100**2 * SLOPES**2 / variance[:, None]))
    np.testing.assert_allclose(approx.log_evidence()["log_evidence"], exact, atol=0.04)
    np.testing.assert_allclose(approx.impute()["age"], mean, atol=1.2)
    found = approx.encode()
    assert np.abs(found["age_mean"] - mean).mean() < 0.3
    np.testing.assert_allclose(found["age_sd"], sd, rtol=0.2, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_pv_sample_with_a_missing_dose_and_a_missing_flag(rng):
    dose, flag = rng.lognormal(0, 0.5, 150), rng.random(150) < 0.4
    y = rng.normal(0.8 * dose + flag, 0.7)
    lacks_dose, lacks_flag = rng.random((2, 150)) < 0.3
    with pm.Model():
        known = pm.LogNormal("dose", 0, 0.5, observed=np.where(lacks_dose, np.nan, dose))
        is_set = pm.Bernoulli("flag", 0.4, observed=np.where(lacks_flag, np.nan, flag))
        pm.Normal("y", pm.Normal("b") * known + is_set, 0.7, observed=y)
        found = pv.sample(random_seed=1, progressbar=False).posterior
    b, nodes = np.linspace(0.3, 1.3, 201), stats.lognorm(0.5).ppf((np.arange(300) + 0.5) / 300)
    doses = np.where(lacks_dose[:, None], nodes, dose[:, None])
    chance = np.where(lacks_flag, 0.4, flag)[:, None]
    mean = b[:, None, None] * doses
    rows = sum(
        p * stats.norm.pdf(y[:, None], mean + k, 0.7) for k, p in enumerate([1 - chance, chance])
    )
    exact = softmax(np.log(rows.mean(axis=2)).sum(axis=1) - b**2 / 2)
    sd = np.sqrt(exact @ (b - exact @ b) ** 2)
    assert found["b"].mean() == pytest.approx(exact @ b, abs=0.15 * sd)
    assert found["b"].std() == pytest.approx(sd, rel=0.1)
    np.testing.assert_allclose(found["dose"][0, 0, ~lacks_dose], dose[~lacks_dose])


@pytest.mark.slow
def test_many_missing_flags_in_a_row(rng):
    """Too many outcomes to sum, so they are drawn."""
    flags = rng.random((200, 8)) < 0.5
    y, gone = rng.normal(2.0 * flags, 1), rng.random(flags.shape) < 0.3
    with pm.Model():
        known = pm.Bernoulli("flag", 0.5, observed=pv.Data("flags", np.where(gone, np.nan, flags)))
        pm.Normal("y", 2 * known, 1, observed=y)
        found = fit(1000).impute(n_samples=2000)["flag"]
    np.testing.assert_allclose(found, np.where(gone, expit(2 * y - 2), flags), atol=0.1)


def test_what_cannot_be_latent_is_refused_by_name():
    with pm.Model():
        count = pm.Poisson("count", 2, observed=pv.Data("counts", LABELS))
        pm.Normal("obs", pm.Normal("b") * count, observed=X)
        with pytest.raises(
            ValueError, match=r"'counts'.*row \d+.*Poisson variable cannot be latent"
        ):
            fit(1)
    with pytest.raises(ValueError, match="'obs' in local_rv is not a free variable"):
        fit(1, model=classes(), local_rv=["obs"])
    with pytest.raises(ValueError, match="classifier_weight needs"):
        fit(1, model=classes(CLASSES), classifier_weight=2)
    with pytest.raises(ValueError, match="'age' is partly observed"):
        fit(1, model=regression("variable"), local_rv={"age": pv.guides.FullRank()})


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_vae_with_few_labels_classifies_digits(digits, tmp_path):
    labels = pd.Series(digits.y_train).where(lambda y: y.groupby(y).cumcount() < 10)
    approx = fit(model=pv.models.vae(digits.x_train, 4, labels=labels))
    approx.save(tmp_path / "fit.npz")
    found = pv.load(tmp_path / "fit.npz").encode(digits.x_test)["label_probs"]
    assert np.mean(found.idxmax("label_category") == digits.y_test) > 0.8
