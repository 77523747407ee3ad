"""A parameter server for data-parallel training.

Import the plugin for your framework: `byteps_like.torch`, `.tensorflow`, `.keras`, `.mxnet` or
`.numpy`.
"""

from ._errors import ConfigError, Error, MismatchError, PeerLostError, StallError, UsageError

__version__ = "0.1.0"

__all__ = ["ConfigError", "Error", "MismatchError", "PeerLostError", "StallError", "UsageError"]
