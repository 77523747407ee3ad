"""The compressors that run in the core, and the state that they keep.

Version 0.1.0 pickled its compressors under the names that are exported here.
"""

from .compressors import Compression, Lossy, _Float16

__all__ = ["Compression", "Lossy", "_Float16"]
