"""How a builder would have its model trained, where the call to `fit` does not say."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import pymc as pm

from pm_vae._variational.objective import Objective


class Preferences(NamedTuple):
    # From the number of steps.
    objective: Callable[[int], Objective] | None = None
    # Only where the evidence of held-out rows is no guide to the length.
    epochs: int | None = None
    # Whether the weights decay from the first step on, and not only once the fit has overfitted.
    decays: bool = False
    # Whether SOAP may take Adam's place.
    may_rotate: bool = True
    # The factor on the rates outside its networks, where a short refit must get far.
    haste: float = 1.0


_PREFERRED: weakref.WeakKeyDictionary[pm.Model, Preferences] = weakref.WeakKeyDictionary()


def prefer(preferences: Preferences) -> None:
    _PREFERRED[pm.modelcontext(None)] = preferences


def preferences_of(model: pm.Model) -> Preferences:
    return (isinstance(model, pm.Model) and _PREFERRED.get(model)) or Preferences()
