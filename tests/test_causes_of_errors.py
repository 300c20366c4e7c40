"""An error names its true cause: an Op that JAX cannot run, rows that are coupled, or our bug."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.scan.utils import until

from pm_vae._model.refusals import coupled_rows
from pm_vae._runners import jax_ops
from pm_vae._runners.choose import make_runner
from pm_vae._runners.jax_translations import translations

ADVICE = r'JAX cannot compile the Op .*backend="numba"'
MISTAKES = [TypeError, AttributeError, IndexError, NotImplementedError]


def on_jax(build):
    x = pt.dvector("x")
    return make_runner("jax", None, None).function([x], [build(x)])([np.arange(1.0, 5.0)])[0]


def new_op():
    """An Op of a class of its own, so that a translation of it reaches no other test."""

    class Foreign(Op):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, storage):
            storage[0][0] = inputs[0]

    return Foreign()


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def scanned(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def count(x):
    return x[1].astype("int64")


def test_an_op_without_a_translation_gets_the_advice():
    with pytest.raises(ValueError, match=r'Foreign.*No JAX conversion.*backend="numba"'):
        on_jax(new_op())


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_translation_of_pytensors_that_fails_gets_the_advice(kind):
    op = new_op()
    translations().register(type(op))(lambda op, **_: raising(kind()))
    with pytest.raises(ValueError, match=ADVICE):
        on_jax(op)


def test_a_scan_that_stops_on_a_condition_gets_the_advice():
    with pytest.raises(ValueError, match=r'stops on a condition.*backend="numba"'):
        on_jax(lambda x: scanned(lambda a: (2 * a, until(a > 9)), outputs_info=[x[0]], n_steps=5))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x.reshape((count(x), -1)),
        lambda x: pt.alloc(x[0], count(x)),
        lambda x: pt.split(x, [count(x), 4 - count(x)], n_splits=2)[0],
        lambda x: scanned(lambda: 2 * x[0], n_steps=count(x)),
    ],
    ids=["reshape", "alloc", "split", "scan"],
)
def test_a_shape_that_depends_on_values_gets_the_advice(build):
    with pytest.raises(ValueError, match=r'shape depends on values.*backend="numba"'):
        on_jax(build)


@pytest.mark.parametrize("kind", MISTAKES)
@pytest.mark.parametrize(
    "build", [pt.sum, lambda x: scanned(pt.sum, sequences=[pt.outer(x, x)])], ids=["top", "inner"]
)
def test_a_bug_in_our_own_translation_surfaces_as_itself(monkeypatch, kind, build):
    monkeypatch.setattr(jax_ops, "_sums_columns", raising(kind("our bug")))
    with pytest.raises(kind, match="our bug"):
        on_jax(build)


@pytest.mark.parametrize("name", ["y", "wave: 2"])
def test_the_reason_for_coupled_rows_holds_for_any_name(name):
    error = coupled_rows(name, " (through CumOp)")
    assert error.reason == f"the rows of {name!r} depend on each other (through CumOp)"
    assert f"cannot be minibatched: {error.reason}, so a minibatch" in str(error)
