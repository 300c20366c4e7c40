"""The JAX runner: float32 where that is enough, many steps per call, on one device or several."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

from pm_vae._base.types import Array
from pm_vae._graph.convolution import Convolution
from pm_vae._graph.mapping import Map
from pm_vae._graph.precision import Precision
from pm_vae._graph.walk import op_of, postorder
from pm_vae._runners.base import Function, Loop, Runner, StepGraph
from pm_vae._runners.forks import require_own_jax
from pm_vae._runners.interrupts import raise_if_pressed
from pm_vae._runners.jax_precision import MixedTracer
from pm_vae._runners.jax_special import SpecialTracer
from pm_vae._runners.jax_translations import translations


def _convolutions(outputs: Sequence[Variable]) -> Iterator[Op | None]:
    """The convolutions in a graph: ours, and those of other libraries, which XLA runs itself."""
    for op in map(op_of, postorder(outputs)):
        if isinstance(op, Map):
            yield from _convolutions(op.outputs)
        elif "Conv" in type(op).__name__:
            yield op


@cache
def _dense_options() -> dict[str, str]:
    """Without YNNPACK, XLA's step of a dense network with many draws is shorter on a CPU."""
    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # a later XLA may drop an experimental option
        return {}
    return options


@final
class JaxRunner(Runner):
    def __init__(self, precision: Precision, devices: Sequence[jax.Device] | None = None) -> None:
        translations()
        self.precision = precision
        self.devices = devices
        self.dtype = np.dtype("float32" if precision is Precision.SINGLE else "float64")
        self.mesh = None if devices is None else Mesh(np.array(devices), ("rows",))
        if devices is not None:
            self.n_devices = len(devices)
            self.n_processes = len({device.process_index for device in devices})
            self.process_index = jax.process_index() if self.n_processes > 1 else 0

    def computing(self) -> AbstractContextManager[None]:
        """The context of every computation and transfer, which sets this runner's precision."""
        require_own_jax()
        raise_if_pressed()
        return jax.enable_x64(self.dtype == np.float64)

    def trace(
        self, inputs: Sequence[Variable], values: Sequence[Array], outputs: Sequence[Variable]
    ) -> list[Array]:
        # Data travels in its compact dtype.
        cast = [x.astype(jax.dtypes.canonicalize_dtype(v.dtype)) for v, x in zip(inputs, values)]
        tracer = MixedTracer if self.precision is Precision.MIXED else SpecialTracer
        with warnings.catch_warnings():
            # The graph says float64 throughout, and float32 is what the runner is asked for.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            return tracer(dict(zip(inputs, cast)))(outputs)

    def own_places(self, padded_size: int) -> np.ndarray:
        positions = np.arange(padded_size).reshape(self.n_devices, -1)
        if self.mesh is not None:
            positions = positions[
                [d.process_index == jax.process_index() for d in self.mesh.devices]
            ]
        return positions.ravel()

    def alone(self) -> Runner:
        return JaxRunner(self.precision)

    def at(self, precision: Precision) -> Runner:
        return self if precision <= self.precision else JaxRunner(precision, self.devices)

    def gather(self, values: np.ndarray) -> np.ndarray:
        return multihost_utils.process_allgather(values) if self.n_processes > 1 else values[None]

    def can_loop(self, graph: StepGraph) -> bool:
        # Inside a loop, XLA's CPU convolutions fall back to code that is fifty times slower.
        ours = (isinstance(op, Convolution) for op in _convolutions(graph.new_state))
        return jax.default_backend() != "cpu" or all(ours)

    def place(self, values: Sequence[ArrayLike]) -> list[Array]:
        with self.computing():
            return jax.device_put(super().place(values))

    def distribute(self, value: np.ndarray, row_axis: int | None = None) -> jax.Array:
        """This process's part of an array, on the devices that train."""
        if self.mesh is None:
            return jax.device_put(value)
        if row_axis is None:
            spec = PartitionSpec()
        else:
            whole_axes = [None] * row_axis
            spec = PartitionSpec(*whole_axes, "rows")
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, spec), value)

    def function(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Function:
        @jax.jit
        def compiled(values: Sequence[Array]) -> list[Array]:
            # A GPU would multiply float32 matrices with three digits, which only training can bear.
            with jax.default_matmul_precision("highest"):
                return self.trace(inputs, values, outputs)

        def call(values: Sequence[object]) -> list[Array]:
            with self.computing():
                return compiled(list(values))

        return call

    def loop(self, graph: StepGraph) -> Loop:
        require_own_jax()
        return _Loop(self, graph)


class _Loop(Loop):
    def __init__(self, runner: JaxRunner, graph: StepGraph) -> None:
        self.runner = runner
        self.graph = graph
        mesh = runner.mesh
        replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        is_dense = jax.default_backend() == "cpu" and not any(_convolutions(graph.new_state))
        options = _dense_options() if is_dense else {}
        self.compiled = jax.jit(self._run, out_shardings=replicated, compiler_options=options)

    def _step(
        self, state: list[Array], feed: list[Array], live: list[Array]
    ) -> tuple[list[Array], Array]:
        graph = self.graph
        inputs = graph.state + graph.feed + graph.live
        values = state + feed + live
        outputs = [*graph.new_state, graph.statistics]
        *new_state, statistics = self.runner.trace(inputs, values, outputs)
        return [jnp.asarray(new, old.dtype) for new, old in zip(new_state, state)], statistics

    def _run(
        self, state: list[Array], block: list[Array], live: list[Array], span: jax.Array
    ) -> tuple[list[Array], jax.Array, jax.Array | bool]:
        length = len(block[0])
        statistics = jnp.zeros((length, *self.graph.statistics.type.shape), self.runner.dtype)

        def body(
            i: int | jax.Array, carry: tuple[list[Array], jax.Array]
        ) -> tuple[list[Array], jax.Array]:
            state, found = self._step(carry[0], [values[i] for values in block], live)
            return state, carry[1].at[i].set(found)

        if length == 1:
            state, statistics = body(0, (state, statistics))
        else:
            state, statistics = jax.lax.fori_loop(span[0], span[1], body, (state, statistics))
        # x * 0 is 0 unless x is infinite or NaN.
        return state, statistics, sum(jnp.sum(value * 0) for value in state) == 0

    def stage(self, block: list[np.ndarray]) -> list[Array]:
        axes = [self.graph.row_axes.get(var) for var in self.graph.feed]
        with self.runner.computing():
            return [
                self.runner.distribute(values, None if axis is None else axis + 1)
                for values, axis in zip(block, axes)
            ]

    def __call__(
        self, state: Sequence[ArrayLike], block: Sequence[Array], start: int, stop: int
    ) -> tuple[list[Array], np.ndarray, bool]:
        runner = self.runner
        with runner.computing():
            placed = [
                x if isinstance(x, jax.Array) else runner.distribute(np.array(x, runner.dtype))
                for x in state
            ]
            live = [np.asarray(var.get_value(), runner.dtype) for var in self.graph.live]
            span = np.array([start, stop], "int32")
            new_state, statistics, finite = self.compiled(placed, block, live, span)
        return new_state, np.asarray(statistics)[start:stop], bool(finite)
