"""Protocols for an objective or a guide of your own. The built-in ones follow them too.

A fit that uses one saves as usual. Pass it again to `pm_vae.load`, since a file holds no code.
"""

from pm_vae._q.encoder import Encoder
from pm_vae._q.families import Family
from pm_vae._q.guide import Guide
from pm_vae._q.terms import Terms
from pm_vae._variational.objective import Bound, Objective, Sampling, log_mean_exp

__all__ = ["Bound", "Encoder", "Family", "Guide", "Objective", "Sampling", "Terms", "log_mean_exp"]
