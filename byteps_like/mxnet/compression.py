"""What an array becomes on the wire. It is the same as for NumPy's."""

from .._compression import Compression

__all__ = ["Compression"]
