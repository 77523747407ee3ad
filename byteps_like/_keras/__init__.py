"""Keras's optimizers and variables, for the TensorFlow plugin and the Keras plugin alike.

Importing these modules loads neither Keras nor any of its back ends.
"""
