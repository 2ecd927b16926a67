"""A model that was pickled whole names the module of each of its classes. This finds those that have since moved."""

import importlib
import sys
import types
from typing import Any

_MOVED = "modules", "model", "norms", "gated_norms", "generation"


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__.replace("._mamba_", ".mamba._")), name)


sys.modules.update({name: _Moved(name) for name in (f"{__package__}._mamba_{each}" for each in _MOVED)})
