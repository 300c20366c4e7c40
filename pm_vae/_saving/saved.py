"""What a file holds, once it has been read."""

from dataclasses import dataclass

import numpy as np

from pm_vae._marginal.calibration import Calibration
from pm_vae._model.structure import Factor
from pm_vae._problem.scaling import Scaling
from pm_vae._q.form import GuideChoice, PosteriorAsNoise, Preconditioner
from pm_vae._saving import probe
from pm_vae._variational.history import History
from pm_vae._variational.origin import Origin
from pm_vae._variational.schedule import Cycle
from pm_vae._variational.settings import Settings
from pm_vae._variational.state import Course, EarlyStopping, Recovery, TrainState
from pm_vae.guides import Guide


@dataclass(frozen=True)
class Saved:
    """All of a fit but its model and its rows."""

    # The version that the file was written in, before any migration.
    format_version: int
    written_by: str
    settings: Settings
    origin: Origin
    # The choices in `local_rv`. None is one that held code.
    guides: dict[str, Guide | None]
    factor: Factor | None
    is_series: bool
    guiding: GuideChoice
    preconditioner: Preconditioner
    posterior: PosteriorAsNoise | None
    frozen: dict[str, np.ndarray]
    calibration: Calibration | None
    masked: list[str]
    scaling: Scaling
    coords: dict[str, np.ndarray]
    label_digests: dict[str, int]
    constants: dict[str, probe.Constants]
    probe_rows: probe.Arrays
    probe_terms: probe.Arrays
    state: TrainState
    cycle: Cycle
    stopping: EarlyStopping
    course: Course | None
    recovery: Recovery
    history: History
