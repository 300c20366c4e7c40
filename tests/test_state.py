"""A fit is never lost, and never taken for another."""

import copy
import pickle
import shutil
import subprocess
import sys

import cloudpickle
import h5py
import joblib
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse

import pm_vae as pv
from pm_vae._data import table
from pm_vae._saving import archive
from tests.truth import LinearGaussian, assert_same_fit, fit

RNG = np.random.default_rng(0)
DOSE, Y = RNG.uniform(1, 5, 120), RNG.normal(3, 1, 120)
HELD_OUT = {"dose": DOSE[:9], "site": np.arange(9), "y": Y[:9]}


def trial(
    n=120, f=pt.sqrt, edge=4.99, last=1.0, prior=2.0, family=pm.Normal, pull=0.1, b=1.0, extra=False
):
    with pm.Model() as model:
        dose, site = pm.Data("dose", DOSE[:n]), pm.Data("site", np.arange(n) % 100)
        offset = pm.Data("offsets", np.r_[np.ones(499), last])[site]
        z = pm.Normal("z", pm.Normal("mu", 0, prior), shape=dose.shape)
        mean = pv.param("b", b) * f(dose) + offset + z + (dose > edge)
        family("obs", mean, 1, observed=pm.Data("y", Y[:n]))
        pm.Potential("pull", -pull * z**2)
        if extra:
            pm.Deterministic("curve", pm.Data("grid", np.arange(3.0)) * 2)
    return model


OPTIONS = {"validation": HELD_OUT, "start": {"mu": 0.5}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "fit.npz"
    return fit(6, model=trial(), checkpoint=path, **OPTIONS), path


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"f": lambda x: x}, "obs"),
        ({"f": lambda x: pt.sqrt(pt.minimum(x, 6))}, "obs"),
        ({"edge": 4.991}, "obs"),
        ({"last": 1.001}, "obs"),
        ({"prior": 2.0001}, "mu"),
        ({"family": pm.Logistic}, "obs"),
        ({"pull": 0.1001}, "pull"),
    ],
)
def test_any_change_to_the_model_is_noticed(original, change, name):
    path, before = original[1], original[1].read_bytes()
    with pytest.raises(ValueError, match=f"'{name}' is not the one.*left as it is"):
        fit(6, model=trial(**change), checkpoint=path, **OPTIONS)
    for n in (120, 3):
        with pytest.raises(ValueError, match=f"'{name}' is not the one.*as they were written"):
            pv.load(path, trial(n, **change))
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("change", [{"n": 1}, {"n": 7}, {"extra": True}, {"b": 5.0}])
def test_the_same_model_on_other_rows_loads_quietly(original, change):
    assert_same_fit(pv.load(original[1], trial(**change)), original[0])


@pytest.mark.parametrize("f", [lambda x: x**0.5, lambda x: pt.sqrt(pt.minimum(x, 1e6))])
def test_an_edit_that_changes_no_value_gets_a_warning(original, f):
    with pytest.warns(UserWarning, match="'obs' is not written as it was.*(Pow|Minimum)"):
        assert_same_fit(pv.load(original[1], trial(f=f)), original[0])


def test_a_constant_inside_a_custom_logp(tmp_path):
    def model(cap):
        with pm.Model() as model:
            mu = pv.param("mu", 0.0)
            pm.CustomDist("obs", mu, logp=lambda y, m: -pt.minimum((y - m) ** 2, cap), observed=Y)
        return model

    fit(0, model=model(1e6)).save(tmp_path / "a")
    with pytest.raises(ValueError, match="A constant in 'obs'"):
        pv.load(tmp_path / "a", model(2e6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"start": {"mu": 0.6}}, "start"),
        ({"start": None}, "start"),
        ({"validation": HELD_OUT | {"y": Y[1:10]}}, "validation rows"),
        ({"validation": None}, "validation rows"),
        ({"random_seed": 2}, "seed"),
        ({"total_grad_norm_constraint": 1}, "total_grad_norm_constraint"),
        ({"obj_optimizer": pm.adam()}, "optimizer"),
    ],
)
def test_a_checkpoint_notices_other_options(original, change, name):
    with pytest.raises(ValueError, match=f"differs in its {name}\\."):
        fit(6, model=trial(), checkpoint=original[1], **OPTIONS | change)


def test_a_checkpoint_tells_of_another_initial_value(original, tmp_path):
    path = shutil.copy(original[1], tmp_path)
    with pytest.warns(UserWarning, match="initial value of 'b'"):
        assert_same_fit(fit(6, model=trial(b=2.0), checkpoint=path, **OPTIONS), original[0])


def test_load_takes_the_validation_rows_again_and_tells_of_others(original):
    loaded = pv.load(original[1], trial(), validation=HELD_OUT).refine(2, False)
    scores = loaded.elbo_trace["validation_elbo"]
    assert scores["validation_step"].values.tolist() == list(range(1, 9))
    assert scores[-1] == pytest.approx(loaded.elbo(HELD_OUT)["elbo"].mean())
    with pytest.warns(UserWarning, match="not the validation rows of the saved fit"):
        pv.load(original[1], trial(), validation=HELD_OUT | {"y": Y[1:10]})


def mean_model(order=("mu", "sigma")):
    with pm.Model() as model:
        p = {x: pv.param(x, 1.0, "positive" if x == "sigma" else None) for x in order}
        pm.Normal("obs", p["mu"], p["sigma"], observed=pm.Data("y", Y))
    return model


@pytest.mark.parametrize("optimizer", [None, pm.adamax(), pm.adadelta()])
def test_the_optimizer_state_follows_its_weight(optimizer, tmp_path):
    approx = fit(9, model=mean_model(), obj_optimizer=optimizer)
    approx.save(tmp_path / "a")
    loaded = pv.load(tmp_path / "a", mean_model(("sigma", "mu")))
    assert loaded.refine(9, False).point_estimates == approx.refine(9, False).point_estimates


def test_another_optimizer_starts_its_own_state(tmp_path):
    (approx := fit(9, model=mean_model())).save(tmp_path / "a")
    loaded = pv.load(tmp_path / "a", mean_model(), obj_optimizer=pm.adam(learning_rate=0.25))
    moved = loaded.refine(1, False).point_estimates["mu"] - approx.point_estimates["mu"]
    assert moved == pytest.approx(0.25, rel=1e-4)  # Adam's first step is its rate


def test_an_early_stopped_checkpoint_holds_the_best_state_and_trains_on(tmp_path):
    path, options = tmp_path / "a", {"validation": Y[:40] - 1.5, "patience": 3}
    approx = fit(400, model=mean_model(), checkpoint=path, **options)
    assert approx.point_estimates["mu"] < 2
    assert_same_fit(fit(400, model=mean_model(), checkpoint=path, **options), approx)
    assert_same_fit(loaded := pv.load(path, mean_model()), approx)
    with pytest.warns(UserWarning, match="without early stopping"):
        assert loaded.refine(900, False).point_estimates["mu"] == pytest.approx(Y.mean(), abs=0.01)


def test_a_score_that_is_not_finite_is_never_the_best():
    with pm.Model(), pytest.warns(UserWarning, match="validation ELBO is nan"):
        mu, cap = pv.param("mu", 0.0), pm.Data("cap", np.full(120, 9.0))
        pm.Normal("obs", mu + 0 * pt.log(cap - mu), observed=pm.Data("y", Y))
        approx = fit(400, validation={"y": Y, "cap": np.ones(120)}, patience=5)
    assert 0.9 < approx.point_estimates["mu"] < 1


@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_any_exception_leaves_the_fit_and_a_checkpoint_of_its_last_step(kind, tmp_path):
    def fail(approx, losses, i):
        if i == 7:
            raise kind

    with pytest.raises(kind) as caught:
        fit(20, model=mean_model(), checkpoint=tmp_path / "a", callbacks=[fail])
    assert len(caught.value.approx.hist) == 7
    assert_same_fit(pv.load(tmp_path / "a", mean_model()), caught.value.approx)
    whole = fit(20, model=mean_model())
    assert_same_fit(fit(20, model=mean_model(), checkpoint=tmp_path / "a"), whole)
    assert_same_fit(caught.value.approx.refine(13, False), whole)


def test_a_failed_write_warns_and_keeps_the_last_good_file(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    def fill(approx, losses, i):
        monkeypatch.setattr(archive.os, "fsync", full)

    with pytest.warns(UserWarning, match="checkpoint.*could not be written.*No space"):
        approx = fit(20, model=mean_model(), checkpoint=tmp_path / "a", callbacks=[fill])
    assert len(approx.hist) == 20 and len(pv.load(tmp_path / "a", mean_model()).hist) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_checkpoint_in_use_is_refused_by_any_path(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)

    def second(approx, losses, i):
        with pytest.raises(ValueError, match="in use by another fit"):
            fit(2, model=mean_model(), checkpoint=tmp_path / "link" / "a")

    assert len(fit(2, model=mean_model(), checkpoint=tmp_path / "a", callbacks=[second]).hist) == 2


def test_a_refused_refine_changes_nothing(original, tmp_path):
    def contents(approx):
        approx.save(tmp_path / "a")
        return {name: x.tobytes() for name, x in np.load(tmp_path / "a").items()}

    def misfit(gradients, weights):
        return pm.momentum(gradients, weights, 0.1)

    custom = fit(2, model=mean_model(), obj_optimizer=lambda g, w: pm.adam(g, w))
    custom.save(tmp_path / "custom")
    for approx, n, message in [
        (pv.load(original[1], trial(3)), 5, "without its training data"),
        (pv.load(tmp_path / "custom", mean_model()), 5, "obj_optimizer held Python code"),
        (pv.load(tmp_path / "custom", mean_model(), obj_optimizer=misfit), 5, "does not fit"),
        (custom, 10**9, "limit of 1,000,000,000 steps"),
    ]:
        before = contents(approx)
        with pytest.raises(ValueError, match=message):
            approx.refine(n)
        assert contents(approx) == before


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_editing_the_callers_array_changes_nothing_or_is_noticed(form, monkeypatch):
    rows = form(Y[:, None])
    own = fit(0, model=mean_model(), data=rows)
    monkeypatch.setattr(table, "_MOST_BYTES_TO_COPY", 100)
    borrowed, before = fit(0, model=mean_model(), data=rows), own.elbo()
    rows *= 2
    assert own.elbo().identical(before)
    for call in (borrowed.elbo, lambda: borrowed.refine(1)):
        with pytest.raises(ValueError, match="has changed since the fit began"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("module", [pickle, cloudpickle, joblib, copy])
def test_a_copy_is_the_same_fit_and_its_own(original, module, tmp_path):
    approx = original[0]
    if module is joblib:
        twin = joblib.load(*joblib.dump(approx, tmp_path / "a"))
    else:
        twin = copy.deepcopy(approx) if module is copy else module.loads(module.dumps(approx))
    assert twin.elbo().identical(approx.elbo())
    assert (len(twin.refine(2, False).hist), len(approx.hist)) == (8, 6)


@pytest.mark.slow
def test_a_pickle_trains_on_in_another_process(tmp_path):
    model = pv.models.conv_vae(Y.reshape(10, 3, 4) > 3, 2, channels=[2])
    approx = fit(3, model=model, dtype="float64")
    (tmp_path / "a").write_bytes(pickle.dumps(approx))
    code = "import pickle; pickle.load(open('a', 'rb')).refine(3).save('b')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same_fit(pv.load(tmp_path / "b"), approx.refine(3, False))


def test_a_pickle_leaves_rows_on_disk_behind(tmp_path):
    x = LinearGaussian().x
    stored = h5py.File(tmp_path / "x.h5", "w").create_dataset("x", data=x)
    approx = fit(0, model=pv.models.factor_analysis(stored))
    twin = pickle.loads(pickle.dumps(approx))
    assert twin.encode(x).identical(approx.encode())
    twin.save(tmp_path / "a")
    assert pv.load(tmp_path / "a", data=stored).encode().identical(approx.encode())
