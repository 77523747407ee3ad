"""Compressors, which make an array smaller while it is sent. NumPy's plugin has the same."""

from .._compression.compressors import Compression

__all__ = ["Compression"]
