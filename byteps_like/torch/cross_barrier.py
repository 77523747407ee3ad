"""CrossBarrier. Scripts import this module in place of the plugin, so it has those names too."""

from . import *  # noqa: F403
from . import __all__ as __all__
