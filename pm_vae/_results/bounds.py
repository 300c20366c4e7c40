"""The ELBO of each row."""

from typing import Any

import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pm_vae._data.rows import Rows
from pm_vae._q.terms import Terms, total
from pm_vae._results import kernels
from pm_vae._results.collect import by_row
from pm_vae._results.kernels import Query
from pm_vae._results.lengths import by_length
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import closed_forms
from pm_vae._variational.objectives import ELBO

# With this many held-out rows, one draw of each leaves little noise beside the spread of the rows.
_ROWS_FOR_ONE_DRAW = 5000


def _elbo_terms(terms: Terms) -> dict[Any, Variable]:
    once = pt.atleast_2d(total(terms.global_likelihood.values()))
    outputs: dict[Any, Variable] = {"likelihood": terms.log_likelihood, "once": once}
    for q, kl in terms.kl.items():
        outputs[q] = (
            terms.expectation(kl.sum(axis=-1)) if q.site.per_row else pt.atleast_2d(kl.sum())
        )
    return outputs


def elbo(
    fit: Fit,
    rows: Rows,
    n_draws: int,
    seed: int,
    kl: str | None = None,
    chunk_size: int | None = None,
    refine: int | None = None,
) -> xr.Dataset:
    # An objective that samples even the global KL terms has asked for no closed form at all.
    kl = fit.settings.objective.sampling().global_kl if kl is None else kl

    def score(fit: Fit, rows: Rows) -> xr.Dataset:
        query = Query(_elbo_terms, closed_forms(fit.program, ELBO(kl=kl).sampling()))
        means = kernels.means(fit, query, rows, n_draws, seed, chunk_size, refine)
        qs = sorted(fit.program.qs, key=lambda q: not q.site.per_row)
        kls = {f"kl_{q.site.name}": means[q] / (1 if q.site.per_row else fit.n_train) for q in qs}
        likelihood = means["likelihood"] + means["once"] / fit.n_train
        terms = {"elbo": likelihood - sum(kls.values()), "expected_log_likelihood": likelihood}
        return by_row(fit.structure, terms | kls, rows)

    return by_length(fit, rows, score)


def validation_score(fit: Fit, rows: Rows) -> float:
    """The ELBO per row of held-out rows, as the bare encoder gives it."""
    n_draws = 1 if len(rows) >= _ROWS_FOR_ONE_DRAW else 10
    return float(elbo(fit, rows, n_draws, fit.settings.seed, refine=0)["elbo"].to_numpy().mean())
