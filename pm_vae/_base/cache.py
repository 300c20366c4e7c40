"""Things that are built once, such as compiled kernels."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

T = TypeVar("T")


class Cache:
    """A pickle or a deep copy of it is empty, since compiled code belongs to one process."""

    def __init__(self) -> None:
        self._built: dict[Hashable, object] = {}

    def __call__(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        return cast(T, self._built[key])

    def __reduce__(self) -> tuple[type["Cache"], tuple[()]]:
        return Cache, ()
