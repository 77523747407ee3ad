"""Collective operations, written once for the tensors of every framework.

A public call in `collectives` checks its arguments into a `Call` (`calls`), has the plugin wrap
each tensor in an `Exchange` (`adapter`), and submits both to the core (`operations`).
"""
