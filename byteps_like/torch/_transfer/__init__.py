"""Hands PyTorch's tensors to the core, from any device and in any layout."""
