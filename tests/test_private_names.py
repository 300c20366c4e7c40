"""What `pm_vae._base.private` relies on. A failure here means that another library has changed."""

import ast
import sys
from pathlib import Path

import anndata
import jax
import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from pymc.distributions.distribution import support_point
from pymc.distributions.moments.means import mean
from pymc.printing import str_for_dist
from pytensor.tensor.random.op import RandomVariable
from scipy.interpolate import InterpolatedUnivariateSpline, PPoly

import pm_vae
from pm_vae._base import private
from pm_vae._graph.interpret import Interpreter

LIBRARIES = {"pymc", "pytensor", "jax", "jaxlib", "scipy", "anndata"}
PRIVATE = Path(private.__file__)


@private.printed_as("Invented")
class InventedRV(RandomVariable):
    name = "invented"
    signature = "()->()"
    dtype = "float64"


def value_of(graph):
    return Interpreter({}).value(graph)


def test_hurdles_and_mixtures_are_told_by_the_class_of_their_op():
    hurdle = pm.HurdleGamma.dist(0.5, alpha=2, beta=1).owner.op
    mixture = pm.NormalMixture.dist([0.5, 0.5], mu=[0, 1], sigma=1).owner.op
    assert isinstance(hurdle, private.HurdleRV)
    assert not isinstance(mixture, private.HurdleRV)
    assert isinstance(hurdle, private.BaseMixtureRV)
    assert isinstance(mixture, private.BaseMixtureRV)


def test_the_default_transform_follows_the_support():
    assert private.default_transform(pm.Normal.dist()) is None
    assert private.default_transform(pm.HalfNormal.dist()) is transforms.log


def test_pymc_calls_a_registered_logp_with_the_values_and_the_inputs():
    @private.register_logp(InventedRV)
    def logp(op, values, rng, size, parameter, **kwargs):
        return values[0] * parameter

    assert value_of(pm.logp(InventedRV()(2.0), 3.0)) == 6


@pytest.mark.parametrize(
    ("register", "ask"),
    [(private.register_support_point, support_point), (private.register_mean, mean)],
    ids=["support_point", "mean"],
)
def test_pymc_calls_a_registered_centre_with_the_variable_and_its_inputs(register, ask):
    @register(InventedRV)
    def centre(op, rv, rng, size, parameter):
        return parameter + 1

    assert value_of(ask(InventedRV()(2.0))) == 3


def test_pymc_keeps_the_printed_name_of_a_distribution_on_its_op():
    assert private.print_name(pm.StudentT.dist(3).owner.op, "none") == "StudentT"
    assert private.print_name(object(), "none") == "none"
    rv = InventedRV()(2.0, name="x")
    assert "Invented(" in str_for_dist(rv)
    assert r"\operatorname{Invented}" in str_for_dist(rv, formatting="latex")


def test_a_blockwise_node_gives_its_node_for_one_entry():
    node = pt.linalg.cholesky(pt.tensor3()).owner
    core = private.core_node(node)
    assert core.op == node.op.core_op
    assert [x.ndim for x in core.inputs] == [2]


def test_pytensor_asks_for_elementwise_gradients_and_then_undoes_broadcasting():
    class Doubled(private.ElemwiseWithGradients):
        def elementwise_gradients(self, inputs, outputs, cotangents):
            return [2 * x for x in super().elementwise_gradients(inputs, outputs, cotangents)]

    x = pt.dscalar()
    gradient = pt.grad(Doubled(ps.mul)(x, np.array([1.0, 2.0])).sum(), x)
    assert Interpreter({x: np.array(5.0)}).value(gradient) == 6


def test_jax_keeps_its_started_backends_in_a_dict(monkeypatch):
    jax.devices()
    assert private.has_jax_started()
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["jax._src.xla_bridge"], "_backends", {})
        assert not private.has_jax_started()


def test_the_parts_of_a_spline_and_of_its_slope_make_the_same_polynomials():
    spline = InterpolatedUnivariateSpline([0, 1, 3], [0, 2, 1], k=1, ext="zeros")
    for curve in (spline, spline.derivative()):
        pieces = PPoly.from_spline(private.spline_parts(curve))
        np.testing.assert_allclose(pieces([0.5, 2]), curve([0.5, 2]))


def test_a_raw_knows_its_anndata():
    cells = anndata.AnnData(np.ones((3, 2)))
    cells.raw = cells.copy()
    assert private.anndata_of_raw(cells.raw) is cells


def imported_names(path):
    """The dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_imports(path):
    found = []
    for name in imported_names(path):
        library, *parts = name.split(".")
        is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
        if library in LIBRARIES and is_private:
            found.append(name)
    return found


def test_no_other_file_imports_a_private_name():
    assert private_imports(PRIVATE)
    package = Path(pm_vae.__file__).parent
    found = [
        f"{path.relative_to(package)} imports {name}"
        for path in sorted(package.rglob("*.py"))
        if path != PRIVATE
        for name in private_imports(path)
    ]
    assert found == [], "Give these a plain name in pm_vae/_base/private.py."


def test_the_private_names_need_neither_jax_nor_anndata():
    libraries = {name.partition(".")[0] for name in imported_names(PRIVATE)}
    assert libraries.isdisjoint({"jax", "jaxlib", "anndata"})
