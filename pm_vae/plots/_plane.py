"""The plane of a local variable's values that a picture shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pm_vae._base.validate import whole_number
from pm_vae._model.structure import Site


class Plane(NamedTuple):
    origin: np.ndarray
    # Two unit vectors, across and up.
    directions: np.ndarray
    labels: list[str]

    def project(self, values: np.ndarray) -> np.ndarray:
        return (values - self.origin) @ self.directions.T


def of_dimensions(site: Site, dims: Sequence[int], rest: np.ndarray | float = 0.0) -> Plane:
    chosen = [whole_number("dims", dim, 0) for dim in dims]
    if len(chosen) != 2 or chosen[0] == chosen[1] or max(chosen) >= site.size:
        raise ValueError(
            f"dims must be two of the {site.size} dimension(s) of {site.name!r}, not {dims!r}."
        )
    directions = np.equal.outer(chosen, range(site.size)) * 1.0
    origin = np.where(directions.any(axis=0), 0, rest)
    return Plane(origin, directions, [f"{site.name}[{dim}]" for dim in chosen])


def through(site: Site, means: np.ndarray, dims: Sequence[int] | None) -> Plane:
    """Two `dims`, or else the plane in which the rows' `means` vary most."""
    centre = means.mean(axis=0)
    if dims is not None or site.size <= 2 or len(means) < 3:
        return of_dimensions(site, (0, 1) if dims is None else dims, centre)
    _, spreads, vectors = np.linalg.svd(means - centre, full_matrices=False)
    # A component's sign is arbitrary. This one is the same for similar rows.
    directions = np.array([x * np.sign(x[np.abs(x).argmax()]) for x in vectors[:2]])
    shares = spreads**2 / (np.sum(spreads**2) or 1)
    labels = [f"{site.name}, component {i + 1} ({shares[i]:.0%} of the variance)" for i in (0, 1)]
    return Plane(centre, directions, labels)
