"""byteps_like.keras.callbacks, under the name that goes with tf.keras."""

from ...keras.callbacks import *  # noqa: F403
from ...keras.callbacks import __all__ as __all__
