"""Learned axes between the standard Normal latents and the networks on either side of them.

Where the noise is small, the decoder's scale can change only together with the encoder's, and a fit
of few rows stops before it has. The rows' latents then do not match the prior, so generated rows
are too wide or too narrow. A change of axes that both networks share leaves the reconstruction as
it is, and the KL term alone soon sets it right.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._model.parameters import Fixed, declare
from pm_vae._q import families
from pm_vae._q.encoder import Encoder
from pm_vae._q.families import Family, Params
from pm_vae._q.guide import Guide


class Axes(NamedTuple):
    """The decoder reads origin + unit × z."""

    origin: Variable
    unit: Variable

    @classmethod
    def declared(cls, size: int) -> "Axes":
        origin = declare("decoder.origin", Fixed(np.zeros(size)), "direct")
        return cls(origin, pt.exp(declare("decoder.log_unit", Fixed(np.zeros(size)), "direct")))


@dataclass(frozen=True, kw_only=True)
class OnAxes(Guide):
    """A diagonal Gaussian, whose network works on the decoder's side of the axes."""

    axes: Axes = field(repr=False)

    def build(self, encoder: Encoder) -> tuple[Family, Params]:
        origin, unit = self.axes
        return families.Normal(), [(encoder.loc - origin) / unit, encoder.scale / unit]
