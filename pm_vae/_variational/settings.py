"""The options that decide a fit's result: as the user gave them, and completed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from pytensor.graph.basic import Variable

from pm_vae._base.described import absent
from pm_vae._variational.objective import Objective
from pm_vae._variational.optimizer import Own

# One of PyMC's: from gradients and their variables to the new value of each shared variable.
Optimizer = Callable[[list[Variable], list[Variable]], dict[Variable, Variable]]


@dataclass(frozen=True)
class Settings:
    """Nothing is left to choose. None means that there is no such thing in this fit."""

    objective: Objective
    optimizer: Optimizer | Own
    batch_size: int
    seed: int
    backend: str
    dtype: str
    global_guide: str
    total_grad_norm_constraint: float | None
    patience: int | None
    # The fraction of the rows that is held out, where validation is given that way.
    validation_fraction: float | None
    freeze: list[str]
    # None gives each partly observed label the weight that suits it.
    classifier_weight: float | None

    @property
    def own_optimizer(self) -> Own | None:
        """The optimizer, unless it is one of PyMC's."""
        return self.optimizer if isinstance(self.optimizer, Own) else None

    @property
    def lacking(self) -> list[str]:
        """The options of a loaded fit that held code, and have not been passed again."""
        found = []
        if any(x is absent for x in getattr(self.objective, "__dict__", {}).values()):
            found.append("objective")
        if absent in (self.optimizer, getattr(self.optimizer, "learning_rate", 0)):
            found.append("obj_optimizer")
        return found


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a call has said about how to train. None stands for what it has left out."""

    n: int | None = None
    epochs: int | None = None
    objective: Objective | None = None
    optimizer: Optimizer | Own | None = None
    batch_size: int | None = None
    seed: int | None = None
    backend: str | None = None
    dtype: str | None = None
    devices: int | str | Sequence[object] | None = None
    global_guide: str | None = None
    total_grad_norm_constraint: float | None = None
    patience: int | None = None
    validation_fraction: float | None = None
    freeze: list[str] | None = None
    classifier_weight: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.objective, Objective | None):
            raise ValueError(
                "objective must be pv.ELBO(...), pv.IWAE(...) or a pv.extend.Objective, not "
                f"{self.objective!r}."
            )
        is_class = isinstance(self.optimizer, type) and issubclass(self.optimizer, Own)
        if is_class or not (isinstance(self.optimizer, Own | None) or callable(self.optimizer)):
            raise ValueError(
                "obj_optimizer must be like pv.Adam(), pv.SOAP() or pm.adam(learning_rate=1e-3), "
                f"not {self.optimizer!r}."
            )

    def completed_by(self, earlier: Settings) -> "Options":
        """What was left out comes from a fit that goes on, unless a file could not hold it."""
        lacking = [name.removeprefix("obj_") for name in earlier.lacking]
        names = [field.name for field in fields(earlier) if field.name not in lacking]
        return replace(self, **{x: getattr(earlier, x) for x in names if getattr(self, x) is None})
