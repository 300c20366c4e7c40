"""What a model's containers held when a fit was made, which ``pm.set_data`` may change later."""

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable

Snapshot = dict[str, np.ndarray]


def snapshot_of(model: pm.Model) -> Snapshot:
    containers = (x for x in model.data_vars if isinstance(x, SharedVariable))
    return {x.name: x.get_value(borrow=True) for x in containers}


def replaced_since(snapshot: Snapshot, model: pm.Model) -> list[str]:
    now = snapshot_of(model)
    return [
        name
        for name, old in snapshot.items()
        if not (now[name] is old or np.array_equal(now[name], old, equal_nan=True))
    ]
