"""The compatibility runner puts this folder on the path. Otherwise its names cannot be imported."""
