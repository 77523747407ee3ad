"""`horovod.keras` and `horovod.tensorflow.keras`: the Keras plugin, with Horovod's other names."""

from .. import keras as ours
from . import _horovod_names

_names = _horovod_names.names_for(ours)
globals().update(_names)
__all__ = list(_names)
