"""How a builder would have its model trained, where the call to `fit` does not say."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import pymc as pm

from pm_vae._variational.objective import Objective


class Preferences(NamedTuple):
    # From the number of steps.
    objective: Callable[[int], Objective] | None = None
    epochs: int = 200
    # Up to this many rows the weight decay is 1. Beyond, it falls so that it is the same per epoch.
    decay_rows: int = 0
    # Whether SOAP may take Adam's place.
    may_rotate: bool = True


_PREFERRED: weakref.WeakKeyDictionary[pm.Model, Preferences] = weakref.WeakKeyDictionary()


def prefer(preferences: Preferences) -> None:
    _PREFERRED[pm.modelcontext(None)] = preferences


def preferences_of(model: pm.Model) -> Preferences:
    return (isinstance(model, pm.Model) and _PREFERRED.get(model)) or Preferences()
