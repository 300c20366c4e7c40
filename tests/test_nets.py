"""Layers against SciPy and finite differences, the PyMC3 script, and pytensor-ml."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import signal, stats

import pm_vae as pv
from pm_vae._graph.interpret import Interpreter
from pm_vae._runners.choose import make_runner
from pm_vae.nets import Conv2D, ConvTranspose2D, Dense, Sequential
from tests.truth import fit, frozen, slope


def correlation(x, kernel, stride, padding):
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    maps = [signal.correlate(padded, k[None], "valid") for k in np.moveaxis(kernel, -1, 0)]
    return np.concatenate(maps, axis=-1)[:, :: stride[0], :: stride[1]]


def transposed(x, kernel, stride, padding):
    n, height, width, depth = x.shape
    spread = np.zeros((n, (height - 1) * stride[0] + 1, (width - 1) * stride[1] + 1, depth))
    spread[:, :: stride[0], :: stride[1]] = x
    full = sum(signal.convolve(spread[..., [i]], kernel[None, ..., i]) for i in range(depth))
    (top, bottom), (left, right) = padding
    return full[:, top : full.shape[1] - bottom, left : full.shape[2] - right]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", pytest.param("numba", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("layer", "reference", "stride", "padding", "zeros"),
    [
        (Conv2D, correlation, (1, 1), "valid", [(0, 0), (0, 0)]),
        (Conv2D, correlation, (2, 1), (1, 2), [(1, 1), (2, 2)]),
        (Conv2D, correlation, (2, 2), "same", [(1, 1), (0, 0)]),
        (ConvTranspose2D, transposed, (1, 1), "valid", [(0, 0), (0, 0)]),
        (ConvTranspose2D, transposed, (2, 3), (1, 0), [(1, 1), (0, 0)]),
        (ConvTranspose2D, transposed, (2, 2), "same", [(0, 1), (0, 0)]),
    ],
)
def test_convolutions(backend, layer, reference, stride, padding, zeros, rng):
    image, x = rng.normal(size=(2, 5, 4, 2)), pt.tensor(shape=(None, 5, 4, 2))
    net = layer(3, (3, 2), stride, padding)
    y = net(x)
    kernel = rng.normal(size=net.params[0].type.shape)
    outputs = [y, *pytensor.grad(pt.sin(y).sum(), [x, net.params[0]])]
    function = make_runner(backend, "float64", None).function([x, *net.params], outputs)
    value, by_image, by_kernel = function([image, kernel, np.ones(3)])

    def loss(image, kernel):
        return np.sin(reference(image, kernel, stride, zeros) + 1).sum()

    np.testing.assert_allclose(value, reference(image, kernel, stride, zeros) + 1, atol=1e-10)
    np.testing.assert_allclose(by_image, slope(lambda v: loss(v, kernel), image), atol=1e-6)
    np.testing.assert_allclose(by_kernel, slope(lambda v: loss(image, v), kernel), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 3e-5)])
@pytest.mark.parametrize(
    ("layer", "padding"), [(Conv2D, "valid"), (Conv2D, (2, 1)), (ConvTranspose2D, (0, 1))]
)
def test_wide_kernels_on_tiles_equal_the_plain_sums(layer, padding, dtype, tolerance, rng):
    x, net = pt.tensor(shape=(None, 10, 13, 32)), layer(33, 3, padding=padding)
    y = net(x)
    inputs, outputs = [x, *net.params], [y, *pytensor.grad((y**2).sum(), [x, net.params[0]])]
    values = [rng.normal(size=(2, 10, 13, 32)), *(p.get_value() for p in net.params)]
    found = make_runner("jax", dtype, None).function(inputs, outputs)(values)
    for ours, plain in zip(found, Interpreter(dict(zip(inputs, values)))(outputs)):
        np.testing.assert_allclose(ours, plain, atol=tolerance * np.abs(plain).max())


def test_mlp_is_its_formula_and_shares_weights_between_calls(rng):
    x, net = rng.normal(size=(3, 4)), pv.nets.MLP([5, 2], "tanh")
    net(x[:1])
    w0, b0, w1, b1 = (weight.get_value() for weight in net.params)
    np.testing.assert_allclose(net(x).eval(mode="FAST_COMPILE"), np.tanh(x @ w0 + b0) @ w1 + b1)
    with pytest.raises(ValueError, match="first called on inputs of size 4"):
        net(x[:, :3])


@pytest.mark.parametrize(
    ("init", "variance", "bias"), [("auto", 1 / 4, 5), ("glorot", 2 / (4 + 500), 0)]
)
def test_the_start_of_a_layer(init, variance, bias):
    with pm.Model() as model:
        z = pm.Normal("z", shape=(20, 4))
        pm.Normal("y", pv.nets.MLP([500], init=init)(z), 1, observed=np.full((20, 500), 5.0))
    start = frozen(1, model=model).point_estimates
    assert float(start["mlp.0.weight"].var()) == pytest.approx(variance, rel=0.1)
    np.testing.assert_allclose(start["mlp.0.bias"], bias)


@pytest.mark.slow
def test_a_pymc3_script_ports(digits):
    data = digits.x_train[:, None].astype("float32")
    encoder = Sequential(
        Conv2D(4, 3, activation="relu", channels_first=True),
        lambda h: h.reshape((-1, 144)),
        Dense(4),
    )
    decoder = Sequential(
        Dense(144, "relu"),
        lambda h: h.reshape((-1, 4, 6, 6)),
        ConvTranspose2D(1, 3, activation="sigmoid", channels_first=True),
    )
    xs = pt.tensor("xs", shape=(None, 1, 8, 8))
    out = encoder(xs)
    with pm.Model():
        zs = pm.Normal("zs", mu=0, sigma=1, shape=(16, 2))
        pm.Normal("xs_", mu=decoder(zs), sigma=0.1, observed=xs, total_size=len(data))
        approx = fit(
            1500,
            local_rv={zs: (out[:, :2], out[:, 2:])},
            more_obj_params=encoder.params + decoder.params,
            obj_optimizer=pm.adam(learning_rate=3e-3),
            more_replacements={xs: pm.Minibatch(data, batch_size=16)},
        )
    without_latents = -stats.norm.logpdf(data, data.mean(axis=0), 0.1).sum()
    assert approx.hist[-100:].mean() < 0.85 * without_latents
    assert approx.hist[-180:].mean() == pytest.approx(-float(approx.elbo()["elbo"].sum()), rel=0.03)


def test_pytensor_ml_networks_fit(linear):
    layers = pytest.importorskip("pytensor_ml.layers")
    with pm.Model():
        x = pm.Data("x", linear.x, shape=(None, 5))
        z = pm.Normal("z", shape=(x.shape[0], 2))
        pm.Normal("obs", layers.Linear("decoder", n_in=2, n_out=5)(z), 0.6, observed=x)
        out = layers.Linear("encoder", n_in=5, n_out=4)(x)
        approx = fit(6000, local_rv={z: (out[:, :2], out[:, 2:])})
    assert approx.elbo(n_samples=50)["elbo"].mean() > linear.evidence.mean() - 0.05


def test_pytensor_ml_convolutions_fit(digits):
    layers = pytest.importorskip("pytensor_ml.layers")
    with pm.Model():
        x = pm.Data("x", digits.x_train[..., None] * 1.0, shape=(None, 8, 8, 1))
        z = pm.Normal("z", shape=(x.shape[0], 6, 6, 1))
        decoder = layers.ConvTranspose2D("decoder", in_channels=1, out_channels=1, kernel_size=3)
        pm.Normal("obs", decoder(z), 0.3, observed=x)
        out = layers.Conv2D("encoder", in_channels=1, out_channels=2, kernel_size=3)(x)
        approx = fit(300, local_rv={z: (out[..., :1], out[..., 1:])}, batch_size=16)
    assert approx.hist[-20:].mean() < 0.5 * approx.hist[:20].mean()


@pytest.mark.parametrize("name", ["Dropout", "BatchNorm"])
def test_pytensor_ml_layers_without_a_density_are_refused(linear, name):
    layers = pytest.importorskip("pytensor_ml.layers")
    layer = layers.Dropout("drop", p=0.5) if name == "Dropout" else layers.BatchNorm("norm", n_in=5)
    with pm.Model():
        pm.Normal("obs", layer(pm.Normal("z", shape=(200, 5))), observed=linear.x)
        with pytest.raises(ValueError, match=rf"'obs'.*{name}"):
            fit(1)
