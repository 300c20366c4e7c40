"""The runner for a fit's options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pm_vae._base.validate import one_of, whole_number
from pm_vae._graph.precision import Precision
from pm_vae._runners.base import Runner
from pm_vae._runners.forks import require_own_jax
from pm_vae._runners.numba_runner import NumbaRunner

if TYPE_CHECKING:
    import jax


def make_runner(
    backend: str, dtype: object, devices: "int | str | Sequence[jax.Device] | None"
) -> Runner:
    one_of("backend", backend, ("jax", "numba"))
    dtype = one_of("dtype", getattr(dtype, "__name__", dtype), (None, "float32", "float64"))
    if backend == "numba":
        if devices is not None or dtype == "float32":
            raise ValueError(
                'backend="numba" computes in float64 on one device. Leave out dtype and devices.'
            )
        return NumbaRunner()

    # JAX takes a while to import, and starts threads that would break pm.sample's forks.
    import jax

    from pm_vae._runners.jax_runner import JaxRunner
    from pm_vae._runners.jax_translations import load_translations

    load_translations()

    if devices is not None:
        require_own_jax()
    if isinstance(devices, str):
        one_of("devices", devices, ("all",))
        devices = jax.devices()
    elif devices is not None and not isinstance(devices, Sequence):
        if whole_number("devices", devices) > jax.device_count():
            raise ValueError(
                f"devices={devices}, but JAX sees {jax.device_count()}. For several CPU devices, "
                "set the environment variable JAX_NUM_CPU_DEVICES before starting Python."
            )
        devices = jax.devices()[:devices]
    return JaxRunner(Precision.DOUBLE if dtype == "float64" else Precision.SINGLE, devices)
