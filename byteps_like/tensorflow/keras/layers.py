"""byteps_like.keras.layers, under the name that goes with tf.keras."""

from ...keras.layers import *  # noqa: F403
from ...keras.layers import __all__ as __all__
