"""What a fit chooses where its call does not say: by the model, or as its builder prefers."""

import math
from dataclasses import replace

import numpy as np
import pymc as pm

from pm_vae._model.structure import Structure
from pm_vae._q.q import unconstrained_shape
from pm_vae._saving.contents import Saved
from pm_vae._variational.fit import Fit
from pm_vae._variational.optimizer import SOAP, Adam, Own
from pm_vae._variational.preferences import preferences_of
from pm_vae._variational.settings import Settings

# Up to this many global values get a Gaussian with correlations.
_FEW_GLOBALS = 32
# On fewer rows a network is held back by overfitting, which SOAP only brings on sooner.
_MANY_ROWS = 10_000


def global_guide(structure: Structure, saved: Saved | None) -> str:
    if saved:
        return saved.settings.global_guide
    size = sum(math.prod(unconstrained_shape(x)) for x in structure.globals)
    return "fullrank" if size <= _FEW_GLOBALS else "meanfield"


def optimizer(
    model: pm.Model, structure: Structure, n_rows: int, saved: Saved | None
) -> Own | None:
    if saved and saved.settings.optimizer is None:
        return None
    preferred = preferences_of(model)
    decay = min(1, preferred.decay_rows / n_rows)
    if structure.has_deep_network and n_rows >= _MANY_ROWS and preferred.may_rotate:
        return SOAP(weight_decay=decay)
    return Adam(weight_decay=decay) if decay else None


def steps(fit: Fit) -> int:
    """PyMC's 10,000, but at least 10 epochs, and fewer where a network could memorize the rows."""
    epoch, count = fit.steps_per_epoch, 10_000
    if fit.structure.has_deep_network:
        count = int(np.clip(preferences_of(fit.model).epochs * epoch, 1_000, count))
    return max(count, 10 * epoch)


def with_objective(fit: Fit, n: int) -> Settings:
    """The fit's settings, with its builder's objective for `n` steps."""
    preferred = preferences_of(fit.model).objective
    return replace(fit.settings, objective=preferred(n)) if preferred else fit.settings
