"""Refusing JAX in a forked process, where it would wait forever for its parent's threads."""

import os
import sys

from pm_vae._base import private

_has_inherited_jax = False


def _after_fork() -> None:
    global _has_inherited_jax
    _has_inherited_jax = private.has_jax_started()


def require_own_jax() -> None:
    """Call this before JAX computes. Unpickling must not, or a pool would lose the task."""
    if _has_inherited_jax:
        raise RuntimeError(
            "This process was forked from one that had used JAX, and JAX would hang here. Start "
            'workers with "spawn", as in multiprocessing.get_context("spawn").Pool(), or use '
            'joblib, or fit with backend="numba".'
        )


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
