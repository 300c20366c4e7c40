"""The Gaussian of the field given the scales, by Newton's method."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pm_vae._base import hashed
from pm_vae._whole.cholesky import Cholesky, Root

if TYPE_CHECKING:
    from pm_vae._whole.compiled import FieldDensity


@dataclass(frozen=True)
class Tolerances:
    """When Newton's method ends.

    Attributes
    ----------
    exact, rough
        The squared length of its last step, in standard deviations: for the marginal density of
        the scales, and for a Gaussian that Metropolis will correct.
    quadratic
        In nats. A density that is this near to its Gaussian at random points is that Gaussian.
    longest_exact
        The squared length of a step that is trusted for such a density. A longer one loses digits.
    most_steps, most_trials
        Factorizations, and trials of each step.
    dampings
        Shares of the diagonal that are added in turn to a Hessian that is not negative definite.
    """

    exact: float = 1e-5
    rough: float = 5.0
    quadratic: float = 1e-3
    longest_exact: float = 1e6
    most_steps: int = 60
    most_trials: int = 20
    dampings: tuple[float, ...] = (1e-8, 1e-4, 1e-2, 0.1, 1, 10, 1e3)


TOLERANCES = Tolerances()


class Gaussian(NamedTuple):
    mean: np.ndarray
    root: Root
    # Laplace's approximation of the log density of the scales, and the precision's diagonal.
    log_mass: float = math.nan
    diagonal: np.ndarray | None = None

    @property
    def log_volume(self) -> float:
        return self.root.log_det + len(self.mean) * math.log(2 * math.pi) / 2


class _Stretched(NamedTuple):
    """A root whose noise is first stretched along a few orthonormal axes."""

    inner: Root
    axes: np.ndarray
    factors: np.ndarray

    @property
    def log_det(self) -> float:
        return self.inner.log_det + float(np.log(self.factors).sum())

    def _stretched(self, x: np.ndarray) -> np.ndarray:
        return x + self.axes @ ((self.factors - 1) * (x @ self.axes))

    def times(self, noise: np.ndarray) -> np.ndarray:
        return self.inner.times(self._stretched(noise))

    def transposed_times(self, gradient: np.ndarray) -> np.ndarray:
        return self._stretched(self.inner.transposed_times(gradient))


class Laplace:
    """Newton's method for the field."""

    def __init__(self, density: "FieldDensity", cholesky: Cholesky) -> None:
        self.density, self.cholesky = density, cholesky
        # Whether the density is known to be a Gaussian, so that one step reaches its mode.
        self.is_quadratic = False
        shape = (2 * density.pattern.n_totals, density.size)
        self._probes = hashed.generator("totals").normal(size=shape)

    def _damped_root(self, entries: np.ndarray) -> Root | None:
        diagonal = np.abs(entries[self.cholesky.diagonal])
        diagonal[diagonal == 0] = 1
        for damping in TOLERANCES.dampings:
            damped = entries.copy()
            damped[self.cholesky.diagonal] = (1 + damping) * diagonal
            if root := self.cholesky.root(damped):
                return root
        return None

    def _with_totals(self, root: Root, scales: np.ndarray, field: np.ndarray) -> Root | None:
        """The totals add a matrix of low rank, whose range a few products reveal."""

        def whitened_products(vectors: np.ndarray) -> np.ndarray:
            products = self.density.times_rest(scales, field, vectors)
            return np.array([root.transposed_times(x) for x in products]).T

        axes, _ = np.linalg.qr(whitened_products(self._probes))
        rest = axes.T @ whitened_products(np.array([root.times(x) for x in axes.T]))
        if not np.isfinite(rest).all():
            return None
        added, turn = np.linalg.eigh((rest + rest.T) / 2)
        return _Stretched(root, axes @ turn, np.maximum(np.abs(1 + added), 1e-12) ** -0.5)

    def _root(self, scales: np.ndarray, field: np.ndarray, entries: np.ndarray) -> Root | None:
        root = self.cholesky.root(entries) or self._damped_root(entries)
        return self._with_totals(root, scales, field) if root and len(self._probes) else root

    def _line_search(
        self, scales: np.ndarray, field: np.ndarray, value: float, move: np.ndarray
    ) -> tuple[np.ndarray, float, np.ndarray] | None:
        for _ in range(TOLERANCES.most_trials):
            found, gradient = self.density.gradient(scales, field + move)
            if found >= value:
                return field + move, found, gradient
            move = move / 3
        return None

    def solve(self, scales: np.ndarray, start: np.ndarray, tolerance: float) -> Gaussian | None:
        field = start
        for _ in range(TOLERANCES.most_steps):
            value, gradient, entries = self.density.precision(scales, field)
            root = self._root(scales, field, entries) if math.isfinite(value) else None
            if root is None:
                return None
            diagonal = np.abs(entries[self.cholesky.diagonal])
            step = root.transposed_times(gradient)
            length = float(step @ step)
            found = Gaussian(field + root.times(step), root, diagonal=diagonal)
            if length < (TOLERANCES.longest_exact if self.is_quadratic else tolerance):
                return found._replace(log_mass=value + length / 2 + found.log_volume)
            better = self._line_search(scales, field, value, found.mean - field)
            if better is None:
                # The mode lies at a kink or on a bound.
                return found._replace(mean=field, log_mass=value + found.log_volume)
            field, value, gradient = better
            # Steps with the root in hand cost far less than a new one, and serve while they shrink.
            while (step := root.transposed_times(gradient)) @ step < length / 10:
                length = float(step @ step)
                if length < tolerance / 10:
                    break
                better = self._line_search(scales, field, value, root.times(step))
                field, value, gradient = better or (field, value, gradient)
        return None

    def log_weight(self, scales: np.ndarray, gaussian: Gaussian, noise: np.ndarray) -> float:
        """The density over the Gaussian's, at one of its draws."""
        value, _ = self.density.gradient(scales, gaussian.mean + gaussian.root.times(noise))
        return value + float(noise @ noise) / 2 + gaussian.log_volume

    def is_exact_at(self, scales: np.ndarray, gaussian: Gaussian, noise: np.ndarray) -> bool:
        error = self.log_weight(scales, gaussian, noise) - gaussian.log_mass
        return abs(error) < TOLERANCES.quadratic + 1e-10 * abs(gaussian.log_mass)
