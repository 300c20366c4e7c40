"""Ready-made models. Each builder returns a plain ``pm.Model`` for ``pv.fit(model=...)``.

Data may have any form that ``fit(data=...)`` takes, missing cells included. It is held as ``"x"``
and observed as ``"obs"``. A saved fit of such a model loads from its file alone.
"""

from pm_vae.models._autoencoders import conv_vae, mixture_vae, vae
from pm_vae.models._counts import count_vae, topic_model
from pm_vae.models._linear import factor_analysis, item_response

__all__ = [
    "conv_vae",
    "count_vae",
    "factor_analysis",
    "item_response",
    "mixture_vae",
    "topic_model",
    "vae",
]
