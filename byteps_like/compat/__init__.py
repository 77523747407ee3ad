"""Runs scripts that import `byteps` or `horovod`: python -m byteps_like.compat SCRIPT."""
