"""byteps_like.keras.elastic, under the name that goes with tf.keras."""

from ...keras.elastic import *  # noqa: F403
from ...keras.elastic import __all__ as __all__
