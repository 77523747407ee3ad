"""Finds the Keras that the script uses, and TensorFlow if that has been loaded."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any


def wants_keras_2() -> bool:
    """Whether TensorFlow has been told to give the package tf_keras as `tf.keras`."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")


def load_keras() -> Any:
    """The module `keras`, or what stands for it."""
    if wants_keras_2():
        return importlib.import_module("tensorflow").keras
    return importlib.import_module("keras")


def is_tf_variable(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.Variable)


def is_tf_tensor(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.is_tensor(value)
