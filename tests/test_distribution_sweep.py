"""Every distribution of PyMC, in every role, has PyMC's density or is listed as refused."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest

from pm_vae._base.compat import PYTENSOR_3
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.random import undrawn
from pm_vae._model.validity import invalid_parameters
from pm_vae._problem.checks import require_sound
from pm_vae._problem.read import Source, read_structure
from pm_vae._problem.start import at_priors
from tests.cases import sampled
from tests.catalogue import CATALOGUE, exported
from tests.truth import fit

pytestmark = pytest.mark.filterwarnings("ignore:The Wishart distribution")

N = 7
Y = np.linspace(-1, 1, N)
ROLES = ("likelihood", "local", "global")
WAYS = ("dims", "x.shape[0]", "constant shape", "observed array", "Minibatch", "pm.dims")


@pytest.fixture(autouse=True)
def no_stack_traces():
    """These tests mostly build graphs, and PyTensor would note where each variable was made."""
    with pytensor.config.change_flags(traceback__limit=0):
        yield


def is_refused(name, role):
    text = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    table = text.split("### Refused distributions")[1].split("\n## ")[0]
    for subject, roles in re.findall(r"^\| (.*?) \| (.*?) \|", table, re.MULTILINE):
        is_listed = f"`{name}`" in subject and not (PYTENSOR_3 and "in PyMC 5" in subject)
        if subject.startswith("any discrete one"):
            is_discrete = name in CATALOGUE and CATALOGUE[name].value.dtype.kind == "i"
            is_listed = is_discrete and not is_listed
        if is_listed and role in roles.split(", "):
            return True
    return False


def variable(name, label, a, module=pm, **options):
    parameters = CATALOGUE[name].parameters(a)
    return getattr(module, name)(label, *parameters.pop("args", ()), **parameters, **options)


def declare(names, role, way):
    """One model with a variable of each distribution, whose parameters hang on `z`."""
    with pm.Model(coords={"row": range(N)}) as model:
        n = 3 if way == "Minibatch" else N
        values = [np.stack([CATALOGUE[name].value] * N) for name in names]
        if way == "Minibatch":
            values = [x.astype("int32") if x.dtype.kind == "i" else x for x in values]
            y, *values = pm.Minibatch(Y, *values, batch_size=n)
        elif way == "observed array":
            y = Y
        else:
            y = pm.Data("y", Y, dims="row" if way == "dims" else None)
            values = [pm.Data(f"x{i}", x) for i, x in enumerate(values) if role == "likelihood"]
        n = y.shape[0] if way == "x.shape[0]" else n
        scaled = {"total_size": N} if way == "Minibatch" else {}

        def sized(label, shape, per_row=True):
            if way != "dims":
                return {"shape": (n, *shape) if per_row else shape}
            own = {f"{label}{axis}": range(length) for axis, length in enumerate(shape)}
            model.add_coords(own)
            dims = ("row", *own) if per_row else tuple(own)
            return {"dims": dims} if dims else {}

        z = pm.Normal("z", 0, 0.3, **sized("z", (), role != "global"))
        mean = z
        for i, name in enumerate(names):
            options = sized(name, CATALOGUE[name].value.shape, role != "global")
            if name == "LKJCorr":  # PyMC takes only a constant shape for it
                count = 3 if way == "Minibatch" else N
                rows = () if role == "global" else (count,)
                options = {"shape": rows + CATALOGUE[name].value.shape}
            if role == "likelihood":
                variable(name, name, pt.exp(z), observed=values[i], **options, **scaled)
            else:
                x = variable(name, name, pt.exp(z), **options)
                mean = mean + pt.tanh(x).sum(axis=list(range(role == "local", x.ndim)))
        pm.Normal("obs", mean, observed=y, **scaled)
    return model


def declare_labelled(name, role):
    value = CATALOGUE[name].value
    rows = () if role == "global" else ("row",)
    own = ("k",) * value.ndim
    with pm.Model(coords={"row": range(N), "k": range(3), "j": range(3)}) as model:
        z = pmd.Normal("z", 0, 0.3, dims=rows)
        parameters = CATALOGUE[name].parameters(pt.exp(z.values))
        parameters["args"] = [pmd.math.exp(z) for _ in parameters.get("args", ())]
        for key, x in parameters.items():
            if key not in ("args", "dist") and np.ndim(x):
                first = rows if isinstance(x, pt.TensorVariable) else ()
                parameters[key] = pmd.as_xtensor(x, dims=(*first, "k", "j")[: x.ndim])
        parameters |= {
            "Categorical": lambda: {"core_dims": "k"},
            "Censored": lambda: {"dist": pmd.Normal.dist(pmd.math.exp(z))},
            "CustomDist": lambda: {
                "dist": lambda a, extra_dims: 2 * pmd.Laplace.dist(0, a, dim_lengths=extra_dims)
            },
            "Dirichlet": lambda: {"core_dims": "k"},
            "MvNormal": lambda: {"core_dims": ("k", "j")},
            "ZeroSumNormal": lambda: {"sigma": pmd.math.exp(z), "core_dims": "k"},
        }.get(name, dict)()
        if role == "likelihood":
            parameters["observed"] = pmd.Data("x", np.stack([value] * N), dims=rows + own)
        x = getattr(pmd, name)(name, *parameters.pop("args"), **parameters, dims=rows + own)
        mean = z if role == "likelihood" else z + x.sum(own)
        pmd.Normal("obs", mean, observed=pmd.Data("y", Y, dims=("row",)), dims=("row",))
    return model


@cache
def pymc_density(name, z):
    """PyMC's log-density of one row."""
    value = CATALOGUE[name].value
    with pm.Model():
        rv = variable(name, "v", pt.exp(pt.constant(z, dtype="float64")), shape=value.shape)
    return Interpreter({}).value(undrawn(pm.logp(rv, value))).sum()


def read(model):
    """The structure, after all that a fit checks before it builds q."""
    structure = read_structure(Source(model))
    rows = {item: np.array(item.values, float) for item in structure.inputs}
    require_sound(structure, rows, {}, at_priors(structure, rows, {}, {}))
    return structure


def check(name, role):
    for way in WAYS:
        if way == "pm.dims" and not hasattr(pmd, name):
            continue
        is_broken = not PYTENSOR_3 and name in ("HalfCauchy", "HalfStudentT") and role != "global"
        if way == "pm.dims" and is_broken:
            with pytest.raises(
                TypeError
            ):  # PyMC 5 cannot declare them with a parameter for each row
                declare_labelled(name, role)
            continue
        model = declare_labelled(name, role) if way == "pm.dims" else declare([name], role, way)
        if is_refused(name, role) or (way == "pm.dims" and is_refused(f"pm.dims.{name}", role)):
            with pytest.raises(ValueError, match=f"^'{name}'"):
                fit(1, model=model)
            continue
        structure = read(model)
        sites = {site.name: site for site in structure.sites}
        assert structure.whole_because is None, way
        assert sites[name].per_row == (role != "global"), way
        # On another number of rows than the model was declared on.
        z = np.array([-0.4, 0.5]) if role != "global" else np.array(0.5)
        value = CATALOGUE[name].value.astype(sites[name].value.dtype)
        point = {
            structure.n_rows: np.int64(2),
            sites["z"].value: z,
            sites[name].value: np.broadcast_to(value, z.shape + value.shape),
        }
        found = Interpreter(point).value(sites[name].log_density).reshape(z.size, -1).sum(axis=1)
        expected = [pymc_density(name, x) for x in z.ravel()]
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=way)
        assert invalid_parameters(structure, point) is None, way


def test_the_catalogue_has_every_distribution():
    assert exported() == sorted(CATALOGUE)


QUICK = {"HurdlePoisson", "VonMises"}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in exported()]
)
def test_density_is_pymcs_however_the_rows_are_declared(name, role):
    check(name, role)


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("part", sampled(range(5), [0]))
def test_steps_are_finite(role, part):
    names = [name for name in exported() if not is_refused(name, role)][part::5]
    approx = fit(5, model=declare(names, role, WAYS[part]))
    assert len(approx.hist) == 5 and np.isfinite(approx.hist).all()
