"""The names under which version 0.1.0 pickled a process set, as in a saved model or optimizer."""

from ._job.process_sets import global_process_set, in_this_order

__all__ = ["global_process_set", "in_this_order"]
