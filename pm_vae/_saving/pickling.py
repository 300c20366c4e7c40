"""A live fit as bytes, for another process of the same program. `save` never writes these."""

import io
from dataclasses import replace
from typing import Any

import cloudpickle

from pm_vae._saving.contents import origin_of
from pm_vae._variational.fit import Fit


def dumps(fit: Fit) -> bytes:
    """PyMC models need cloudpickle, so this serves plain pickle too. Rows on disk stay there."""
    parts = [fit.split.given, fit.split.validation] if fit.split else []
    tables = [table for rows in filter(None, parts) for table in rows.dataset.tables.values()]
    files = {id(table.values) for table in tables if table.on_disk}
    if files:
        fit = replace(fit, origin=origin_of(fit), split=None)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            return (type(None), ()) if id(value) in files else super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(fit)
    return file.getvalue()
