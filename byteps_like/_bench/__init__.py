"""The workers of `bps bench`."""
