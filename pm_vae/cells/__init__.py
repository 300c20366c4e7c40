"""Expression from a fit of `pm_vae.models.count_vae`, or of any model with one table of counts.

Both functions take `data` in any form that the fit's methods take, an AnnData included. None means
the cells that the fit was given.
"""

from pm_vae.cells._differential import differential_expression
from pm_vae.cells._expression import normalized_expression

__all__ = ["differential_expression", "normalized_expression"]
