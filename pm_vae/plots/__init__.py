"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the axes.

`data` has any form that a fit takes. `var_name` picks a variable where the model has several.
"""

from pm_vae.plots._charts import (
    elbo_trace,
    evidence_by_draws,
    kl_per_dimension,
    latent_space,
    pareto_k,
)
from pm_vae.plots._images import decoded_grid, interpolation, reconstructions, samples

__all__ = [
    "decoded_grid",
    "elbo_trace",
    "evidence_by_draws",
    "interpolation",
    "kl_per_dimension",
    "latent_space",
    "pareto_k",
    "reconstructions",
    "samples",
]
