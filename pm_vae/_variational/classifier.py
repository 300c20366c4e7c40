"""The term that teaches the q of a partly observed label from the rows that have it.

The ELBO alone does not: a labelled row never consults that q (Kingma and others 2014).
"""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from pm_vae._data.rows import Rows
from pm_vae._q.pinning import log_q_of_labels
from pm_vae._q.program import Program
from pm_vae._q.q import Q
from pm_vae._q.terms import Terms, total

_EMPHASIS = 5


def classifier_weights(program: Program, rows: Rows, given: float | None) -> dict[Q, float]:
    """By default the labelled rows together count for more than all rows, behind a network.

    In any other model the labels would only add noise to a q that the ELBO can get right.
    """
    found = {}
    for item, twin in program.structure.twins.items():
        if twin.discrete and twin.size == 1 and (given or program.structure.has_network):
            labelled = np.mean(~np.isnan(rows.dataset.tables[item].raw(slice(None))))
            (q,) = (q for q in program.qs if q.site is twin)
            found[q] = given if given is not None else _EMPHASIS / labelled if labelled else 0.0
    if given and not found:
        raise ValueError(
            "classifier_weight needs a Bernoulli or Categorical label for each row, which other "
            "variables depend on, and which is missing in some rows or named in local_rv."
        )
    return {q: weight for q, weight in found.items() if weight}


def classifier_term(terms: Terms, weights: Mapping[Q, float]) -> Variable:
    """For each row."""
    shape = (terms.plan.batch_size, -1)
    return total(
        weight * terms.scope.fill_one(log_q_of_labels(q)).tensor.reshape(shape).mean(axis=1)
        for q, weight in weights.items()
    )
