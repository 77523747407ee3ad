"""Lets pickle find what version 0.1.0 has stored under the names of modules that are gone.

A pickle of a whole model, optimizer or compressor names each class by its module.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

# For each old module, where each of its names is today.
_MOVED = {
    "_async": {"SharedWeights": "_training.asynchronous:SharedWeights"},
    "_calls": {"_Unchanged": "_ops.calls:_Unchanged"},
    "_codecs": {
        "Codec": "_ops.codecs:Codec",
        "Form": "_ops.codecs:StateFormat",
        "Options": "_ops.codecs:Options",
    },
    # Such a pickle has the first twelve fields of a `Call` in their order, with numbers for enums.
    "_operations": {"Call": "_ops.operations:Call"},
    "_process_sets": {
        "global_process_set": "_job.process_sets:global_process_set",
        "in_this_order": "_job.process_sets:in_this_order",
    },
    "_slots": {"Place": "_ops.slots:SlotAddress"},
}


class _OldModule(ModuleType):
    """Imports nothing until a pickle asks for one of its names."""

    def __getattr__(self, name: str) -> Any:
        moved = _MOVED[self.__name__.rpartition(".")[2]]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        import pkgutil  # Here, because every `import torch` loads this module.

        return pkgutil.resolve_name(f"byteps_like.{moved[name]}")


def install() -> None:
    """Put the old modules where an import finds them."""
    for old in _MOVED:
        sys.modules[f"byteps_like.{old}"] = _OldModule(f"byteps_like.{old}")
