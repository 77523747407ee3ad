"""Makes BytePS's and Horovod's module names lead to this package's modules."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_VERSIONS = {"byteps": "0.2.5", "horovod": "0.28.1"}  # Those whose interfaces these are.
_TORCH = "byteps_like.torch"
_HOROVOD_TORCH = "byteps_like.compat._horovod_torch"
_HOROVOD_COMMON = "byteps_like.compat._horovod_common"
_MODULES = {
    "byteps.server": "byteps_like.server",
    "byteps.torch": _TORCH,
    "byteps.torch.compression": f"{_TORCH}.compression",
    "byteps.torch.cross_barrier": f"{_TORCH}.cross_barrier",
    "byteps.torch.ops": f"{_TORCH}.ops",
    "byteps.torch.parallel": f"{_TORCH}.parallel",
    "byteps.torch.parallel.distributed": f"{_TORCH}.parallel",
    "horovod.common": _HOROVOD_COMMON,
    "horovod.common.exceptions": _HOROVOD_COMMON,
    "horovod.common.process_sets": _HOROVOD_COMMON,
    "horovod.common.util": _HOROVOD_COMMON,
    "horovod.torch": _HOROVOD_TORCH,
    "horovod.torch.compression": f"{_TORCH}.compression",
    "horovod.torch.functions": _HOROVOD_TORCH,
    "horovod.torch.mpi_ops": _HOROVOD_TORCH,
    "horovod.torch.optimizer": _HOROVOD_TORCH,
    "horovod.torch.sync_batch_norm": _HOROVOD_TORCH,
}


class _Aliases(MetaPathFinder, Loader):
    """Each alias is a module of its own with the same objects, so no module runs twice."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _MODULES and fullname.startswith(f"{self._package}."):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        real = importlib.import_module(_MODULES[module.__name__])
        names = getattr(real, "__all__", ())
        vars(module).update({name: getattr(real, name) for name in names}, __all__=list(names))
        vars(module)["__getattr__"] = functools.partial(_refuse, module.__name__)
        if _MODULES[module.__name__] in (_TORCH, _HOROVOD_TORCH):
            vars(module).update(_submodules_of(module.__name__))


def _refuse(module: str, name: str) -> None:
    raise AttributeError(
        f"{module}.{name} is not in this version of byteps_like, which stands in for that package."
    )


def _submodules_of(package: str) -> dict[str, ModuleType]:
    """Importing these packages makes their submodules attributes too."""
    names = [name for name in _MODULES if name.rpartition(".")[0] == package]
    return {name.rpartition(".")[2]: importlib.import_module(name) for name in names}


def stand_in(package: str) -> None:
    vars(sys.modules[package]).update(__path__=[], __version__=_VERSIONS[package])
    sys.meta_path.insert(0, _Aliases(package))
