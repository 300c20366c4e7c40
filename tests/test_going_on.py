"""Starting from another fit, freezing, and the options of the default optimizer."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pm_vae as pv
from tests.cases import sampled
from tests.truth import Hierarchy, LinearGaussian, assert_same_fit, fit, frozen, small_vae

X = pd.DataFrame(LinearGaussian().x, columns=list("abcde"))
COUNTS = np.random.default_rng(0).poisson(3, (90, 12))
BATCH = np.array(["b", "c", "a"]).repeat(30)


def weights(approx):
    return {p.name: p.get_value() for p in approx.params}


@pytest.fixture(scope="module")
def first():
    return fit(100, model=pv.models.vae(X, 2, hidden=[8], likelihood="normal"))


@pytest.fixture(scope="module")
def two_batches():
    return fit(50, model=pv.models.count_vae(COUNTS[:60], 2, batch=BATCH[:60], hidden=[8]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_start_on_other_units_and_columns_is_the_same_fit(first):
    other = (3 * X[:50] + 1).iloc[:, ::-1]
    model = pv.models.vae(other, 2, hidden=[8], likelihood="normal")
    for options in ({"model": model}, {"data": other}):
        xr.testing.assert_allclose(fit(0, start=first, **options).elbo(X), first.elbo(X))


@pytest.mark.slow
def test_frozen_weights_stay_whatever_the_optimizer(first, tmp_path):
    decayed = pv.Adam(weight_decay=1.0)
    approx = fit(20, start=first, freeze=["decoder", "sigma"], obj_optimizer=decayed)
    approx.save(tmp_path / "fit.npz")
    before, after = weights(first), weights(pv.load(tmp_path / "fit.npz", data=X).refine(5, False))
    moved = {name for name in before if np.any(before[name] != after[name])}
    assert moved == {name for name in before if name.startswith("z_encoder")}


def test_what_does_not_match_is_named(first):
    wider = pv.models.vae(X, 3, hidden=[8], likelihood="normal")
    with pytest.warns(UserWarning, match=r"'decoder\.0\.weight'.*did not match"):
        found = weights(fit(0, model=wider, start=first))
    np.testing.assert_array_equal(found["decoder.1.weight"], weights(first)["decoder.1.weight"])
    with pytest.raises(ValueError, match="No weight of the fit in start"):
        fit(0, model=pv.models.item_response(X > 0), start=first)
    for freeze, message in [(["decodr"], "'decodr', which names no"), (True, "nothing to train")]:
        with pytest.raises(ValueError, match=message):
            fit(0, start=first, freeze=freeze)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("how", ["model", pytest.param("data", marks=pytest.mark.slow)])
def test_a_new_batch_leaves_the_old_cells_in_place(two_batches, how, tmp_path):
    old, new = ({"x": COUNTS[part], "batch": BATCH[part]} for part in (slice(60), slice(60, None)))
    model = pv.models.count_vae(new["x"], 2, batch=new["batch"], hidden=[8])
    options = {"start": two_batches, "freeze": True, how: {"model": model, "data": new}[how]}
    fit(30, **options).save(tmp_path / "fit.npz")
    approx = pv.load(tmp_path / "fit.npz")
    xr.testing.assert_allclose(approx.encode(old), two_batches.encode(old), atol=1e-5)
    xr.testing.assert_allclose(approx.reconstruct(old), two_batches.reconstruct(old), rtol=1e-4)
    assert approx.elbo(new)["elbo"].mean() > fit(0, **options).elbo(new)["elbo"].mean()


def test_categories_of_a_written_model_are_matched_by_label(rng):
    def model(levels, labels):
        with pm.Model() as declared:
            site = pv.Data("site", labels, categories=levels)
            effect = pv.param("effect", np.zeros(len(levels)))
            pm.Normal("y", effect[site], 1, observed=[{"a": 5, "b": 1, "c": 3}[x] for x in labels])
        return declared

    before = fit(1000, model=model(["b", "c"], BATCH[:60]))
    after = fit(1000, model=model(["c", "a", "b"], BATCH[50:]), start=before, freeze=True)
    found = after.point_estimates["effect"]
    np.testing.assert_array_equal(found[[2, 0]], before.point_estimates["effect"])
    assert found[1] == pytest.approx(5, abs=0.01)


@pytest.mark.filterwarnings("ignore:.*did not match")
def test_a_global_variable_follows_its_labels():
    def model(levels):
        with pm.Model(coords={"level": levels}) as declared:
            effect = pm.Normal("effect", 0, 5, dims="level")[
                pv.Data("site", BATCH, categories=levels)
            ]
            pm.Normal("y", effect, 1, observed=np.arange(90) / 10)
        return declared

    before = fit(50, model=model(["a", "b", "c"]))
    after = fit(0, model=model(["c", "a", "b"]), start=before)
    np.testing.assert_array_equal(after.mean.eval(), before.mean.eval()[[2, 0, 1]])


@pytest.mark.slow
def test_a_table_keeps_its_units():
    old = X[:90].assign(site=BATCH)
    before = fit(20, model=pv.models.tabular_vae(old, 2))
    new = old[:40].assign(a=5 * old.a).iloc[:, ::-1]
    after = fit(0, model=pv.models.tabular_vae(new, 2), start=before)
    xr.testing.assert_allclose(after.elbo(old), before.elbo(old))


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_encoder_gains_flags_for_missing_cells(first):
    approx = fit(0, start=first, data=X.mask(X > 2))
    xr.testing.assert_allclose(approx.encode(X), first.encode(X), atol=1e-5)


@pytest.mark.slow
def test_a_calibrated_start_and_its_checkpoint(tmp_path):
    before = fit(300, model=Hierarchy().model()).calibrate(progressbar=False)
    np.testing.assert_allclose(fit(0, start=before).std.eval(), before.std.eval(), rtol=1e-5)

    def interrupt(approx, losses, i):
        if i == 7:
            raise KeyboardInterrupt

    path = tmp_path / "fit.npz"
    fit(20, start=before, checkpoint=path, callbacks=[interrupt])
    with pytest.raises(ValueError, match="differs in its freeze"):
        fit(20, start=before, checkpoint=path, freeze="mu")
    assert_same_fit(fit(20, start=before, checkpoint=path), fit(20, start=before), 1e-6)


def test_refine_after_set_data_says_so(linear):
    with linear.model():
        approx = fit(5)
        pm.set_data({"x": linear.x[:50] + 1})
    with pytest.warns(UserWarning, match=r"set_data has changed 'x'.*start=approx"):
        approx.refine(1, progressbar=False)
    assert fit(0, start=approx).encode().sizes["row"] == 50


def _slope():
    with pm.Model() as model:
        pm.Potential("up", pv.param("x", 0.0))
    return model


def test_a_schedule_gives_the_rate_of_each_step(tmp_path):
    """Under a constant gradient Adam moves by its rate, which for a pv.param is ten times this."""
    adam = pv.Adam(lambda step: 1e-3 * 0.5 ** (step // 10))
    approx = fit(30, model=_slope(), obj_optimizer=adam)
    assert approx.point_estimates["x"] == pytest.approx(0.1 + 0.05 + 0.025, rel=1e-4)
    approx.save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match="obj_optimizer held Python code"):
        pv.load(tmp_path / "fit.npz", _slope()).refine(1)
    again = pv.load(tmp_path / "fit.npz", _slope(), obj_optimizer=adam).refine(10, False)
    assert again.point_estimates["x"] == pytest.approx(0.1875, rel=1e-4)


@pytest.mark.slow
def test_weight_decay_shrinks_weights_and_no_biases():
    def stepped(n, decay):
        adam = pv.Adam(lambda step: 0.01, decay)
        return weights(fit(n, model=small_vae(X), data=X, obj_optimizer=adam))

    start, plain, decayed = stepped(0, 0), stepped(1, 0), stepped(1, 2)
    for name, value in start.items():
        expected = 0.02 * value * name.endswith("weight")
        np.testing.assert_allclose(plain[name] - decayed[name], expected, atol=1e-6)


@pytest.mark.parametrize("objective", [pv.ELBO(), pytest.param(pv.IWAE(3), marks=pytest.mark.slow)])
def test_dropout_acts_only_in_training(objective):
    with pm.Model() as model:
        x = pm.Data("x", np.ones((200, 40)))
        total = pv.nets.Dropout(0.2)(x * pv.param("w", 1.0)).sum(axis=1)
        pm.Normal("obs", pm.Deterministic("total", total), 1, observed=np.full(200, 40.0))
        approx = frozen(50, objective=objective)
    exact = -np.log(2 * np.pi) / 2
    # Each of 40 cells has the variance 0.2 / 0.8.
    assert -approx.hist.mean() / 200 == pytest.approx(exact - 5, rel=0.05)
    np.testing.assert_allclose(approx.elbo()["elbo"], exact, rtol=1e-5)
    np.testing.assert_allclose(model["total"].eval(), 40)


def test_layer_norm_and_activations(rng):
    from jax import nn

    x = rng.normal(2, 3, (4, 6))
    expected = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    np.testing.assert_allclose(pv.nets.LayerNorm()(x).eval(), expected, atol=1e-4)
    for name in ("leaky_relu", "selu", "mish", "gelu"):
        known = nn.gelu(x, approximate=False) if name == "gelu" else getattr(nn, name)(x)
        np.testing.assert_allclose(
            pv.nets.Sequential(name)(pt.constant(x)).eval(), known, atol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("backend", sampled(["jax", "numba"], ["jax"]))
def test_a_network_with_all_the_layers_trains(linear, backend):
    with pm.Model():
        x = pm.Data("x", linear.x)
        z = pm.Normal("z", shape=(x.shape[0], 2))
        net = pv.nets.MLP([32, 5], "gelu", layer_norm=True, dropout=0.05)
        pm.Normal("obs", net(z), linear.sigma, observed=x)
        guide = pv.guides.Diagonal(network=pv.nets.MLP([32, 32], dropout=0.1))
        approx = fit(local_rv={"z": guide}, backend=backend)
    assert approx.elbo()["elbo"].mean() > linear.evidence.mean() - 0.2
