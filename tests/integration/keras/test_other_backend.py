"""Keras 3 can also run on PyTorch or JAX, which the plugin does not support."""

import sys

from jobs import Process


def test_keras_on_another_backend_is_refused():
    command = [sys.executable, "-c", "import byteps_like.keras"]
    with Process(command, {"KERAS_BACKEND": "torch"}) as process:
        assert process.wait() == 1 and "KERAS_BACKEND=tensorflow" in process.output
