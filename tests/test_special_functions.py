"""Each of PyTensor's special functions runs under JAX, with its gradient."""

import inspect

import jax
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from scipy import special

from pm_vae._graph.guarded import guard
from pm_vae._graph.mapping import mapped
from pm_vae._runners.choose import make_runner

OPS = {
    type(op).__name__: op
    for op in vars(ps.math).values()
    if isinstance(op, ps.ScalarOp) and type(op).__module__ == ps.math.__name__
}
# Arguments that are not between 0 and 1.
ARGUMENTS = {"Log1mexp": [-0.7], "NdtriExp": [-0.7], "PolyGamma": [2, 0.7]}


def run(inputs, outputs, values, dtype="float64"):
    return make_runner("jax", dtype, None).function(inputs, outputs)(values)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_value_and_slopes(name):
    op = OPS[name]
    count = len(inspect.signature(op.impl).parameters)
    values = [np.array([x]) for x in ARGUMENTS.get(name, [0.7, 0.6, 0.8, 0.4][-count:])]
    inputs = [pt.vector(dtype=x.dtype) for x in values]
    result = pt.elemwise.Elemwise(op)(*inputs)
    # PyTensor 2 has these two, without a gradient.
    wrt = [] if name in ("GammaL", "GammaU") else inputs
    every = pytensor.grad(result.sum(), wrt, null_gradients="return")
    slopes = {i: x for i, x in enumerate(every) if "float" in getattr(x.type, "dtype", "")}
    slopes = {i: x for i, x in slopes.items() if "float" in inputs[i].dtype}
    value, *found = run(inputs, [result, *slopes.values()], values)

    def exact(i=0, move=0):
        return op.impl(*(x[0] + move * (i == j) for j, x in enumerate(values)))

    assert value[0] == pytest.approx(exact(), rel=1e-10)
    for i, slope in zip(slopes, found):
        assert slope[0] == pytest.approx((exact(i, 1e-6) - exact(i, -1e-6)) / 2e-6, rel=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-12)])
def test_erfcx_everywhere(dtype, error):
    x, values = pt.dvector(), np.r_[np.linspace(-8, 30, 153), 1e4, 1e30, np.inf].astype(dtype)
    (found,) = run([x], [pt.erfcx(x)], [values], dtype)
    np.testing.assert_allclose(found, special.erfcx(values.astype(float)), rtol=error)


@pytest.mark.parametrize("size", [0.01, 1e8])
def test_incomplete_functions_of_any_size(size):
    a, b, x = inputs = pt.dvectors("abx")
    total = pt.log(pt.gammaincc(a, b)) + pt.log(pt.betainc(a, b, x))
    shapes = size * np.exp(np.linspace(-4, 4, 5) / max(size, 4) ** 0.5)
    values = [shapes, np.full(5, size), np.full(5, 0.5)]

    def exact(a, b, x):
        return np.log(special.gammaincc(a, b)) + np.log(special.betainc(a, b, x))

    value, *slopes = run(inputs, [total, *pytensor.grad(guard(total).sum(), inputs)], values)
    np.testing.assert_allclose(value, exact(*values), rtol=1e-9)
    steps = 1e-3 * np.array([min(size, size**0.5)] * 2 + [0.1 / max(size, 1) ** 0.5])
    for move, slope in zip(np.diag(steps)[..., None], slopes):
        expected = (exact(*(values + move)) - exact(*(values - move))) / (2 * move.sum())
        np.testing.assert_allclose(slope, expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scipy_is_reached_from_large_and_mapped_arrays(dtype, rng):
    x, stack, values = pt.dmatrix(), pt.dtensor3(), rng.random((3, 500, 400)).astype(dtype)
    (found,) = run([stack], mapped([pt.gammainc(2.0, x)], {x: stack}), [values], dtype)
    np.testing.assert_allclose(found, special.gammainc(2, values), rtol=100 * np.finfo(dtype).eps)


def traced(dtype):
    x, stack, runner = pt.dmatrix(), pt.dtensor3(), make_runner("jax", dtype, None)
    outputs = mapped([pt.gammainc(2.0, x)], {x: stack})
    return runner, jax.jit(lambda values: runner.trace([stack], [values], outputs)[0])


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_hands_scipy_its_own_buffers(platform, monkeypatch):
    def marked(compute, result, words, **options):
        return jax.lax.population_count(words[..., :1])

    # JAX lowers the real pure_callback only for a device that is present.
    monkeypatch.setattr(jax, "pure_callback", marked)
    runner, function = traced("float32")
    with runner.computing():
        staged = function.trace(np.ones((2, 3, 4), "float32"))
        text = staged.lower(lowering_platforms=(platform,)).as_text()
    assert ("xla_buffer_python" in text) == (platform == "cpu")
    assert ("popcnt" in text) == (platform != "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_way_of_other_devices_to_scipy_gives_its_values(dtype, rng, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cpu, default: default(x))
    (runner, function), values = traced(dtype), rng.random((2, 3, 4)).astype(dtype)
    with runner.computing():
        found = function(values)
    np.testing.assert_allclose(found, special.gammainc(2, values), rtol=100 * np.finfo(dtype).eps)
