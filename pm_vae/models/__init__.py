"""Ready-made models. Each builder returns a plain ``pm.Model`` for ``pv.fit(model=...)``.

Data may have any form that ``fit(data=...)`` takes, missing cells included. But for
`tabular_vae`, it is held as ``"x"`` and observed as ``"obs"``. A saved fit of such a model loads
from its file alone.
"""

from pm_vae.models._autoencoders import conv_vae, mixture_vae, vae
from pm_vae.models._counts import count_vae, topic_model
from pm_vae.models._items import item_response
from pm_vae.models._linear import factor_analysis
from pm_vae.models._sequences import sequence_vae
from pm_vae.models._table.builder import tabular_vae
from pm_vae.models._table.kinds import column_likelihoods

__all__ = [
    "column_likelihoods",
    "conv_vae",
    "count_vae",
    "factor_analysis",
    "item_response",
    "mixture_vae",
    "sequence_vae",
    "tabular_vae",
    "topic_model",
    "vae",
]
