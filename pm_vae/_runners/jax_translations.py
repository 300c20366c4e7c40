"""PyTensor's translations to JAX, without the side effect of importing them.

Their first import sets JAX's precision for the whole process, and PyMC's JAX samplers rely on
that. A fit must neither change the setting nor use up that first import.
"""

import sys
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax

_MODULE = "pytensor.link.jax.dispatch"


class _NextImport(MetaPathFinder, Loader):
    """Gives whoever imports the module next the one that we loaded, and the setting it made."""

    def __init__(self, module: ModuleType, x64: bool) -> None:
        self.module = module
        self.x64 = x64

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[_MODULE] = self.module
        sys.meta_path.remove(self)
        jax.config.update("jax_enable_x64", self.x64)


def load_translations() -> Any:
    """Call this for each fit, so that a package imported since can add its own translations.

    Call it outside `jax.enable_x64`, which hides the process's own setting.
    """
    before = jax.config.values["jax_enable_x64"]
    from pytensor.link.jax.dispatch import jax_funcify

    after = jax.config.values["jax_enable_x64"]
    if after != before:
        jax.config.update("jax_enable_x64", before)
        sys.meta_path.insert(0, _NextImport(sys.modules.pop(_MODULE), after))
    return jax_funcify


translations = cache(load_translations)
