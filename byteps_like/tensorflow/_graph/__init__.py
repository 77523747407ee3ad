"""Makes collectives into ops of a TensorFlow graph, through its C interface."""
