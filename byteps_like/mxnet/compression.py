"""What an array becomes on the wire. MXNet's arrays are cast as NumPy's are."""

from .._arrays import Compression

__all__ = ["Compression"]
