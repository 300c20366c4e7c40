"""PyMC's own checks of parameters, which our densities leave out."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All

from pm_vae._graph import random
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import inputs_of, leaves, op_of, postorder
from pm_vae._model.structure import Structure

# Ten times the rounding of float32, in which weights may have been trained.
_SLACK = 1e-6
# Each graph with the name of its variable, and the placeholders that it reads.
_Check = tuple[str, Variable, set[Variable]]
_CHECKS: weakref.WeakKeyDictionary[Structure, list[_Check]] = weakref.WeakKeyDictionary()


class _Broken(Exception):
    """A condition does not hold. The message is its text."""


def _is_float(var: Variable) -> bool:
    return "float" in getattr(var.type, "dtype", "")


class _Checker(Interpreter):
    def inside(self, op: OpFromGraph | Scan, inputs: Sequence[object]) -> list[np.ndarray]:
        return _Checker(dict(zip(op.inner_inputs, inputs)))(op.inner_outputs)

    def apply(self, node: Apply, inputs: list[object]) -> Sequence[object]:
        if isinstance(node.op, CheckAndRaise) and not all(map(self._holds, node.inputs[1:])):
            raise _Broken(" ".join(node.op.msg.split()))
        return super().apply(node, inputs)

    def _holds(self, condition: Variable) -> bool:
        op = op_of(condition)
        operands = inputs_of(condition)
        if isinstance(op, All | MakeVector | Join | DimShuffle | ps.AND | ScalarFromTensor):
            return all(self._holds(x) for x in operands if x.type.dtype == "bool")
        if isinstance(op, ps.GT | ps.GE | ps.LT | ps.LE):
            # A bound itself is allowed, since exp(-800) is 0 and sigmoid(40) is 1.
            high, low = self(operands if isinstance(op, ps.GT | ps.GE) else operands[::-1])
            slack = _SLACK * (1 + np.minimum(np.abs(high), np.abs(low)))
            holds = (high >= low) | (high >= low - slack)
        else:
            holds = self.value(condition)
        if np.all(holds):
            return True
        # NaN is forgiven where it comes from a missing cell, or from a number out of range.
        compared = postorder([condition], lambda var: () if _is_float(var) else inputs_of(var))
        nans = [np.isnan(self.value(var)) for var in compared if _is_float(var)]
        excused = [nan if nan.shape == np.shape(holds) else nan.any() for nan in nans]
        return bool(np.all(holds | (sum(excused) > 0))) and self._is_extreme(condition)

    def _is_extreme(self, condition: Variable) -> bool:
        def is_extreme(var: Variable) -> bool:
            value = self.value(var)
            if isinstance(op_of(var), ps.Exp | ps.Sigmoid | ps.Softplus):
                return bool(np.any((value == 0) | np.isinf(value)))
            return not (var.owner or isinstance(var, Constant)) and bool(np.isnan(value).any())

        return any(map(is_extreme, filter(_is_float, postorder([condition], self.parents))))


def _has_check(var: Variable) -> bool:
    op = op_of(var)
    if isinstance(op, OpFromGraph | Scan):
        return any(map(_has_check, postorder(op.inner_outputs)))
    return isinstance(op, CheckAndRaise)


def _checks(structure: Structure) -> list[_Check]:
    graphs = list(structure.checks)
    for site in structure.sites:
        if site.own_density is None:
            density = random.undrawn(pm.logp(site.rv, site.value.astype(site.rv.dtype)))
            graphs += [(site.name, var) for var in postorder([density]) if _has_check(var)]
    checks = []
    for name, var in graphs:
        if isinstance(op_of(var), CheckAndRaise):
            # What a check guards need not be computed.
            var = var.owner.op(0, *var.owner.inputs[1:])
        checks.append((name, var, {x for x in leaves([var]) if not isinstance(x, Constant)}))
    return checks


def invalid_parameters(structure: Structure, values: Mapping[Variable, object]) -> str | None:
    """The first of PyMC's conditions that fails by more than rounding, or None.

    `values` has arrays for the parameters, inputs, sites and number of rows. A condition that
    reads a placeholder without one is passed over.
    """
    if structure not in _CHECKS:
        _CHECKS[structure] = _checks(structure)
    checker = _Checker(values)
    for name, graph, placeholders in _CHECKS[structure]:
        try:
            if placeholders <= values.keys():
                with np.errstate(all="ignore"):
                    checker.value(graph)
        except _Broken as broken:
            return f"{name!r} breaks PyMC's condition {broken}"
    return None
