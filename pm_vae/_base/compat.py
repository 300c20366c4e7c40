"""Everything that differs between PyMC 5 (PyTensor 2, ArviZ 0) and PyMC 6 (PyTensor 3, ArviZ 1)."""

import importlib.metadata
import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pytensor
import xarray as xr
from pytensor.compile import builders
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor import linalg, matrix, subtensor

from pm_vae._base.types import Shape

PYTENSOR_3 = int(pytensor.__version__.split(".")[0]) >= 3
_SHAPES_TAKE_A_GRAPH = "fgraph" in inspect.signature(subtensor.Subtensor.infer_shape).parameters


def _classes(module: ModuleType, *names: str) -> tuple[type, ...]:
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


GET_ITEM = _classes(subtensor, "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
SET_ITEM = _classes(subtensor, "IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
# Ops with an inner graph that rebuild it when called on other input types.
SELF_BUILDING = _classes(builders, "SymbolicOp")
# The base of all solvers, whose module differs.
SOLVE = type(linalg.solve_triangular(matrix(), matrix()).owner.op.core_op).__bases__[0]


class PortableOp(Op):
    """An Op that defines `shapes` and `gradients`, whichever names PyTensor asks for."""

    def shapes(self, node: Apply, input_shapes: Sequence[Shape]) -> list[Shape]:
        raise NotImplementedError

    def gradients(self, inputs: Sequence[Variable], cotangent: Variable) -> list[Variable]:
        raise NotImplementedError

    def infer_shape(self, *args: Any) -> list[Shape]:
        # Some versions pass the graph before the node and the shapes.
        return self.shapes(*args[-2:])

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return self.gradients(inputs, *cotangents)

    if not PYTENSOR_3:
        L_op = pullback


def infer_shape(node: Apply, input_shapes: Sequence[Shape]) -> Sequence[Shape]:
    """The symbolic shapes of a node's outputs."""
    if _SHAPES_TAKE_A_GRAPH:
        return node.op.infer_shape(None, node, input_shapes)
    return node.op.infer_shape(node, input_shapes)


def indices(node: Apply) -> list[Any]:
    """What stands between the brackets of an indexing node: slices, None and variables."""
    given = node.inputs[1 if isinstance(node.op, GET_ITEM) else 2 :]
    if PYTENSOR_3:
        return list(subtensor.unflatten_index_variables(given, node.op.idx_list))
    if isinstance(node.op, subtensor.Subtensor | subtensor.IncSubtensor):
        return list(subtensor.indices_from_subtensor(given, node.op.idx_list))

    def unwrap(index: Variable) -> Variable | slice | None:
        if hasattr(index.type, "ndim"):
            return index
        if isinstance(index, Constant):
            return index.data
        return slice(*map(unwrap, index.owner.inputs))

    return [unwrap(index) for index in given]


def axis_and_operands(node: Apply) -> tuple[int, list[Variable]]:
    """The axis of a join, split or sort, and its other inputs."""
    if hasattr(node.op, "axis"):
        return node.op.axis, list(node.inputs)
    operands = list(node.inputs)
    axis = operands.pop(0 if type(node.op).__name__ == "Join" else 1)
    return int(axis.eval(mode="FAST_COMPILE")), operands


def arviz_version() -> str:
    return importlib.metadata.version("arviz")


def _arviz_1() -> bool:
    return not arviz_version().startswith("0.")


def inference_data(groups: dict[str, xr.Dataset]) -> Any:
    """ArviZ's container for the installed version."""
    import arviz as az

    return xr.DataTree.from_dict(groups) if _arviz_1() else az.InferenceData(**groups)


def psis(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smoothed log weights, and their tail index, for each row of a (row, draw) array."""
    if _arviz_1():
        from arviz_stats.base import array_stats

        # This version takes log-likelihoods, and negates them.
        smooth, k = array_stats.psislw(-log_weights)
    else:
        import arviz as az

        smooth, k = az.psislw(log_weights)
    return np.asarray(smooth), np.asarray(k)


def double_precision() -> Any:
    """Our graphs are float64 whatever the user's floatX. A runner chooses its own precision."""
    # Noting the call stack for each of our own nodes takes a sixth of the time to build a graph.
    return pytensor.config.change_flags(floatX="float64", traceback__limit=0)


def nutpie_low_rank() -> dict[str, object]:
    """The option by which nutpie adapts to correlations. PyMC 5 needs an older nutpie."""
    import nutpie

    if "adaptation" in inspect.signature(nutpie.sample).parameters:
        return {"adaptation": "low_rank"}
    return {"low_rank_modified_mass_matrix": True}


def nutpie_arguments(nuts: Mapping[str, Any], cores: int) -> dict[str, Any]:
    """The arguments of ``pm.sample`` that hand these options of NUTS to nutpie."""
    if PYTENSOR_3:
        return {"nuts": dict(nuts)}
    others = {"maxdepth" if name == "max_treedepth" else name: x for name, x in nuts.items()}
    accept = {"target_accept": others.pop("target_accept")} if "target_accept" in others else {}
    return {"nuts_sampler_kwargs": others | {"cores": cores}, **accept}


def groups_of(idata: Any) -> dict[str, xr.Dataset]:
    """The groups of ArviZ's container."""
    if _arviz_1():
        return {name: group.to_dataset() for name, group in idata.children.items()}
    return {name: idata[name] for name in idata.groups()}
