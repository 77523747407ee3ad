"""byteps_like.keras, under the name that goes with tf.keras."""

from ...keras import *  # noqa: F403
from ...keras import __all__ as __all__
