"""What the ranks of a comparison run: a program rank_*.py for each framework, and their data.

The programs import their neighbours directly. Those for PyTorch and TensorFlow also run under
Horovod's Python 3.9, where byteps_like is not installed.
"""
