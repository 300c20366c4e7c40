"""Square roots of a sparse precision matrix: by QDLDL, or by LAPACK for a small or full one."""

import math
import threading
from typing import NamedTuple, Protocol

import numba
import numpy as np
import qdldl
from scipy import linalg, sparse
from scipy.sparse import csgraph

from pm_vae._model.refusals import Refusal

# Up to this size, or from this share of nonzero entries, a dense factorization is the faster.
_DENSE_UP_TO = 120
_DENSE_FROM_SHARE = 0.2
# How many times as many operations LAPACK does in a second.
_SPEED_OF_DENSE = 8
# Operations of one factorization: about ten seconds.
_MOST_OPERATIONS = 4e10


class Root(Protocol):
    """A matrix R such that R Rᵀ is a covariance."""

    @property
    def log_det(self) -> float: ...

    def times(self, noise: np.ndarray) -> np.ndarray: ...

    def transposed_times(self, gradient: np.ndarray) -> np.ndarray: ...


@numba.njit(nogil=True, cache=True)
def _solve_lower(ends: np.ndarray, rows: np.ndarray, entries: np.ndarray, x: np.ndarray) -> None:
    """In place, for a unit lower triangle by columns. SciPy's solver copies it at each call."""
    for column in range(len(x)):
        known = x[column]
        for i in range(ends[column], ends[column + 1]):
            x[rows[i]] -= entries[i] * known


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _solve_upper(ends: np.ndarray, rows: np.ndarray, entries: np.ndarray, x: np.ndarray) -> None:
    """In place, for the transpose of such a triangle."""
    for column in range(len(x) - 1, -1, -1):
        total = 0.0
        for i in range(ends[column], ends[column + 1]):
            total += entries[i] * x[rows[i]]
        x[column] -= total


class _SparseRoot(NamedTuple):
    # The ends, rows and entries of L, and the roots of D, in L D Lᵀ of the values in `order`.
    lower: tuple[np.ndarray, np.ndarray, np.ndarray]
    pivots: np.ndarray
    order: np.ndarray

    @property
    def log_det(self) -> float:
        return -float(np.log(self.pivots).sum())

    def times(self, noise: np.ndarray) -> np.ndarray:
        solved, found = noise / self.pivots, np.empty(len(noise))
        _solve_upper(*self.lower, solved)
        found[self.order] = solved
        return found

    def transposed_times(self, gradient: np.ndarray) -> np.ndarray:
        solved = gradient[self.order]
        _solve_lower(*self.lower, solved)
        return solved / self.pivots


class _DenseRoot(NamedTuple):
    upper: np.ndarray

    @property
    def log_det(self) -> float:
        return -float(np.log(self.upper.diagonal()).sum())

    def times(self, noise: np.ndarray) -> np.ndarray:
        return linalg.blas.dtrsv(self.upper, noise)

    def transposed_times(self, gradient: np.ndarray) -> np.ndarray:
        return linalg.blas.dtrsv(self.upper, gradient, trans=1)


@numba.njit(cache=True)
def _count_operations(ends: np.ndarray, rows: np.ndarray, limit: float) -> float:
    """Of factorizing an upper triangle as it is ordered, by its elimination tree, up to a limit."""
    size, total = len(ends) - 1, 0.0
    parents, visits, counts = np.full(size, -1), np.arange(size), np.zeros(size)
    for column in range(size):
        for row in rows[ends[column] : ends[column + 1]]:
            while visits[row] != column:
                visits[row] = column
                total += 2 * float(counts[row]) + 1
                counts[row] += 1
                if parents[row] < 0:
                    parents[row] = column
                row = parents[row]
        if total > limit:
            break
    return total


def _fills_up(upper: sparse.csc_array) -> bool:
    """Whether it does in two simple orders. QDLDL's own is better, but cannot be tried cheaply."""
    whole = (upper + upper.T).tocsr()
    degrees = np.diff(whole.indptr)
    # The first order suits factors, and the second chains and maps.
    by_degree = np.argsort(degrees, kind="stable")
    few, hubs = np.split(by_degree, [np.sum(degrees < 10 * math.sqrt(len(degrees)))])
    band = csgraph.reverse_cuthill_mckee(whole[few][:, few], symmetric_mode=True)
    for order in (by_degree, np.r_[few[band], hubs]):
        ordered = sparse.triu(whole[order][:, order], format="csc")
        if _count_operations(ordered.indptr, ordered.indices, _MOST_OPERATIONS) <= _MOST_OPERATIONS:
            return False
    return True


class Cholesky:
    """It factorizes matrices of one pattern, from any thread."""

    def __init__(self, upper: sparse.csc_array) -> None:
        self._upper, self._own, size = upper, threading.local(), upper.shape[0]
        self._columns = np.repeat(np.arange(size), np.diff(upper.indptr))
        self.diagonal = upper.indptr[1:] - 1
        self._is_dense = size <= _DENSE_UP_TO or upper.nnz > _DENSE_FROM_SHARE * size**2 / 2
        # What a factorization and a product with its root cost, in operations of QDLDL.
        self.operations = size**3 / 3 / _SPEED_OF_DENSE + size**2
        self.operations_of_product = size**2 / 2
        if self._is_dense:
            return
        if size**3 / 3 > _MOST_OPERATIONS and _fills_up(upper):
            raise Refusal("The Cholesky factor of the model's Hessian would fill up.")
        identity = np.zeros(upper.nnz)
        identity[self.diagonal] = 1
        counts = np.diff(self._solver(identity).factors()[0].indptr).astype(float)
        self.operations, self.operations_of_product = float(counts @ counts), 2 * counts.sum()

    def _solver(self, entries: np.ndarray) -> qdldl.Solver:
        matrix = sparse.csc_matrix((entries, self._upper.indices, self._upper.indptr))
        if hasattr(self._own, "solver"):
            self._own.solver.update(matrix, upper=True)
        else:
            self._own.solver = qdldl.Solver(matrix, upper=True)
        return self._own.solver

    def root(self, entries: np.ndarray) -> Root | None:
        """The root of the matrix's inverse, or None unless it is positive definite."""
        if not (np.isfinite(entries).all() and entries[self.diagonal].min() > 0):
            return None
        if self._is_dense:
            matrix = np.zeros(self._upper.shape, order="F")
            matrix[self._upper.indices, self._columns] = entries
            upper, failure = linalg.lapack.dpotrf(matrix, overwrite_a=True)
            return None if failure else _DenseRoot(upper)
        try:
            lower, pivots, order = self._solver(entries).factors()
        except RuntimeError:  # a pivot is zero
            return None
        if not pivots.min() > 0:
            return None
        # Unsigned indices spare Numba a test for negative ones.
        arrays = (lower.indptr.astype("uint64"), lower.indices.astype("uint32"), lower.data)
        return _SparseRoot(arrays, np.sqrt(pivots), order)
