"""Measures the network through the core: what the workers of `bps bench` run."""
