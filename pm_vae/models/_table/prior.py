"""The prior of a table's latents: a learned mixture, which starts as a standard normal.

Training moves the rows to where the encoder's errors matter least. A fixed prior would not follow
them, and would draw rows that are too narrow.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae.models._table.weights import estimate

_COMPONENTS = 8
# The sd of their first means, which lets them part.
_APART = 0.2


class Mixture(NamedTuple):
    shares: Variable
    # By (component, latent).
    means: Variable
    sds: Variable

    @classmethod
    def declared(cls, latent: int) -> "Mixture":
        half = np.random.default_rng(0).normal(0, _APART, (_COMPONENTS // 2, latent))
        first = np.vstack([half, -half])
        logs = np.broadcast_to(np.log1p(-first.var(axis=0)) / 2, first.shape)
        shares = pt.special.softmax(estimate("z_logits", np.zeros(_COMPONENTS)), axis=0)
        return cls(shares, estimate("z_means", first), pt.exp(estimate("z_log_sds", logs)))

    def moments(self) -> tuple[Variable, Variable]:
        """The mean and the sd of each latent."""
        shares = self.shares[:, None]
        mean = (shares * self.means).sum(axis=0)
        return mean, pt.sqrt((shares * (self.sds**2 + (self.means - mean) ** 2)).sum(axis=0))
