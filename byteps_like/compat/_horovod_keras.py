"""horovod.keras and horovod.tensorflow.keras."""

from .. import keras as ours
from . import _horovod_names

_names = _horovod_names.of(ours)
globals().update(_names)
__all__ = list(_names)
