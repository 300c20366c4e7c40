"""The q of a twin, which has nothing to choose in the cells that are observed."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._problem.outcomes import n_classes
from pm_vae._q import families
from pm_vae._q.q import Q

# A logit whose probability is lost beside 1, and whose exponential float32 still holds.
_SURE = 80.0


def pinned(q: Q) -> Q:
    """There a class is the observed one, and a continuous base is the noise that `Q` expects."""
    data, missing = q.site.data, pt.isnan(q.site.data)
    if isinstance(q.family, families.Categorical):
        is_other = pt.neq(data[..., None], np.arange(n_classes(q.site)))
        fixed, missing = [-_SURE * is_other], missing[..., None]
    elif isinstance(q.family, families.Bernoulli):
        fixed = [_SURE * (2 * data - 1)]
    elif isinstance(q.family, families.Normal):
        fixed = [0.0, 1.0]
    else:
        raise ValueError(
            f"{q.site.label!r} is partly observed, so its q must be independent between its cells. "
            "Use pv.guides.Diagonal, or (mu, rho)."
        )
    params = [
        pt.specify_shape(pt.switch(missing, free, x), (None, *free.type.shape[1:]))
        for free, x in zip(q.params, fixed)
    ]
    return replace(q, params=params, unpinned=q.params)


def log_q_of_labels(q: Q) -> Variable:
    """How well a discrete twin's encoder would have guessed the observed cells, as a template."""
    guess = q.family.log_density(q.site.data.astype("int64"), q.unpinned)
    return pt.switch(pt.isnan(q.site.data), 0.0, guess)
