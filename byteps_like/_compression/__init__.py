"""The compressors that run in the core, and the state that they keep."""
