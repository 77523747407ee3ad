"""Runs a script that imports `byteps` or `horovod` on byteps_like, without changing the script.

    bps run -np 2 python -m byteps_like.compat train.py --epochs 3

Those two names can be imported only under this command, and in the script's child processes.
There, MXNet's `dist_sync` and `dist_async` stores are this package's too.
"""
