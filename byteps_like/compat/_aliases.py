"""Makes BytePS's and Horovod's module names lead to this package's modules."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._job.state import job
from .._training.step_counts import StepCounts

_VERSIONS = {"byteps": "0.2.5", "horovod": "0.28.1"}  # The releases that are imitated.
_TORCH, _TENSORFLOW = "byteps_like.torch", "byteps_like.tensorflow"
_KERAS, _MXNET = "byteps_like.keras", "byteps_like.mxnet"
_HOROVOD = "byteps_like.compat._horovod_"
_MODULES = {
    "byteps.keras": _KERAS,
    "byteps.keras.callbacks": f"{_KERAS}.callbacks",
    "byteps.mxnet": _MXNET,
    "byteps.mxnet.compression": f"{_MXNET}.compression",
    "byteps.mxnet.ops": f"{_MXNET}.ops",
    "byteps.server": "byteps_like.server",
    "byteps.tensorflow": _TENSORFLOW,
    "byteps.tensorflow.compression": f"{_TENSORFLOW}.compression",
    "byteps.tensorflow.keras": _KERAS,
    "byteps.tensorflow.keras.callbacks": f"{_KERAS}.callbacks",
    "byteps.tensorflow.ops": f"{_TENSORFLOW}.ops",
    "byteps.torch": _TORCH,
    "byteps.torch.compression": f"{_TORCH}.compression",
    "byteps.torch.cross_barrier": f"{_TORCH}.cross_barrier",
    "byteps.torch.ops": f"{_TORCH}.ops",
    "byteps.torch.parallel": f"{_TORCH}.parallel",
    "byteps.torch.parallel.distributed": f"{_TORCH}.parallel",
    "horovod.common": f"{_HOROVOD}common",
    "horovod.common.elastic": "byteps_like.elastic",
    "horovod.common.exceptions": f"{_HOROVOD}common",
    "horovod.common.process_sets": f"{_HOROVOD}common",
    "horovod.common.util": f"{_HOROVOD}common",
    "horovod.keras": f"{_HOROVOD}keras",
    "horovod.keras.callbacks": f"{_HOROVOD}callbacks",
    "horovod.keras.elastic": f"{_KERAS}.elastic",
    "horovod.mxnet": f"{_HOROVOD}mxnet",
    "horovod.mxnet.compression": f"{_MXNET}.compression",
    "horovod.mxnet.functions": f"{_HOROVOD}mxnet",
    "horovod.mxnet.mpi_ops": f"{_HOROVOD}mxnet",
    "horovod.tensorflow": f"{_HOROVOD}tensorflow",
    "horovod.tensorflow.compression": f"{_TENSORFLOW}.compression",
    "horovod.tensorflow.elastic": f"{_TENSORFLOW}.elastic",
    "horovod.tensorflow.functions": f"{_HOROVOD}tensorflow",
    "horovod.tensorflow.keras": f"{_HOROVOD}keras",
    "horovod.tensorflow.keras.callbacks": f"{_HOROVOD}callbacks",
    "horovod.tensorflow.keras.elastic": f"{_KERAS}.elastic",
    "horovod.tensorflow.mpi_ops": f"{_HOROVOD}tensorflow",
    "horovod.tensorflow.sync_batch_norm": f"{_HOROVOD}tensorflow",
    "horovod.torch": f"{_HOROVOD}torch",
    "horovod.torch.compression": f"{_TORCH}.compression",
    "horovod.torch.elastic": f"{_TORCH}.elastic",
    "horovod.torch.elastic.sampler": f"{_TORCH}.elastic",
    "horovod.torch.elastic.state": f"{_TORCH}.elastic",
    "horovod.torch.functions": f"{_HOROVOD}torch",
    "horovod.torch.mpi_ops": f"{_HOROVOD}torch",
    "horovod.torch.optimizer": f"{_HOROVOD}torch",
    "horovod.torch.sync_batch_norm": f"{_HOROVOD}torch",
}


class _Aliases(MetaPathFinder, Loader):
    """Imports an alias as a new module with the real module's objects, so no code runs twice."""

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
        if module.__name__ in ("byteps.tensorflow", "horovod.tensorflow"):
            # Their examples broadcast only after the first step.
            job.component(StepCounts).skips_first_comparison = True
        names = getattr(real, "__all__", ())
        vars(module).update({name: getattr(real, name) for name in names}, __all__=list(names))
        vars(module)["__getattr__"] = functools.partial(_refuse, module.__name__)
        vars(module).update(_submodules_of(module.__name__))


def _refuse(module: str, name: str) -> None:
    raise AttributeError(
        f"{module}.{name} is not in this version of byteps_like, which stands in for that package."
    )


def _submodules_of(package: str) -> dict[str, ModuleType]:
    """Import the package's aliased submodules, which scripts expect as its attributes."""
    names = [name for name in _MODULES if name.rpartition(".")[0] == package]
    return {name.rpartition(".")[2]: importlib.import_module(name) for name in names}


def stand_in(package: str) -> None:
    """Turn the module `byteps` or `horovod` from `_path` into a package of aliases."""
    vars(sys.modules[package]).update(__path__=[], __version__=_VERSIONS[package])
    sys.meta_path.insert(0, _Aliases(package))
