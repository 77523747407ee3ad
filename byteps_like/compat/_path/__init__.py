"""The modules `byteps` and `horovod`, which only the compatibility runner puts on the path."""
