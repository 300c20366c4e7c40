"""The options that decide a fit's result."""

from collections.abc import Callable
from dataclasses import dataclass

from pytensor.graph.basic import Variable

from pm_vae._options import absent
from pm_vae._training.objective import Objective

# One of PyMC's: from gradients and their variables to the new value of each shared variable.
Optimizer = Callable[[list[Variable], list[Variable]], dict[Variable, Variable]]


@dataclass(frozen=True)
class Settings:
    objective: Objective
    # None is the default optimizer.
    optimizer: Optimizer | None
    batch_size: int
    seed: int
    backend: str
    dtype: str
    global_guide: str
    total_grad_norm_constraint: float | None
    patience: int | None
    # The fraction of the rows that is held out, where validation is given that way.
    validation_fraction: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.objective, Objective):
            raise ValueError(
                "objective must be pv.ELBO(...), pv.IWAE(...) or a pv.extend.Objective, not "
                f"{self.objective!r}."
            )
        if not (self.optimizer is None or callable(self.optimizer)):
            raise ValueError(
                f"obj_optimizer must be like pm.adam(learning_rate=1e-3), not {self.optimizer!r}."
            )

    @property
    def lacking(self) -> list[str]:
        """The options of a loaded fit that held code, and have not been passed again."""
        is_absent = {
            "objective": any(x is absent for x in getattr(self.objective, "__dict__", {}).values()),
            "obj_optimizer": self.optimizer is absent,
        }
        return [name for name, flag in is_absent.items() if flag]
