"""The options that decide a fit's result."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pytensor.graph.basic import Variable

from pm_vae._base.described import absent
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import Adam, Own

# One of PyMC's: from gradients and their variables to the new value of each shared variable.
Optimizer = Callable[[list[Variable], list[Variable]], dict[Variable, Variable]]


@dataclass(frozen=True)
class Settings:
    objective: Objective
    # None leaves the choice to the fit. Where that stays None, it is Adam.
    optimizer: Optimizer | Own | None
    batch_size: int
    seed: int
    backend: str
    dtype: str
    global_guide: str
    total_grad_norm_constraint: float | None
    patience: int | None
    # The fraction of the rows that is held out, where validation is given that way.
    validation_fraction: float | None
    freeze: list[str] = field(default_factory=list)
    classifier_weight: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.objective, Objective):
            raise ValueError(
                "objective must be pv.ELBO(...), pv.IWAE(...) or a pv.extend.Objective, not "
                f"{self.objective!r}."
            )
        is_class = isinstance(self.optimizer, type) and issubclass(self.optimizer, Own)
        if is_class or not (self.own_optimizer or callable(self.optimizer)):
            raise ValueError(
                "obj_optimizer must be like pv.Adam(), pv.SOAP() or pm.adam(learning_rate=1e-3), "
                f"not {self.optimizer!r}."
            )

    @property
    def own_optimizer(self) -> Own | None:
        """None where the optimizer is one of PyMC's."""
        found = self.optimizer or Adam()
        return found if isinstance(found, Own) else None

    @property
    def lacking(self) -> list[str]:
        """The options of a loaded fit that held code, and have not been passed again."""
        is_absent = {
            "objective": any(x is absent for x in getattr(self.objective, "__dict__", {}).values()),
            "obj_optimizer": absent
            in (self.optimizer, getattr(self.optimizer, "learning_rate", 0)),
        }
        return [name for name, flag in is_absent.items() if flag]
