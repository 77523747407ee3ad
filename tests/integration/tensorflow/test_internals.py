"""The private names of TensorFlow and Keras stand in one module each, and they exist."""

import sys

import framework_names
import pytest
from jobs import Process
from needs import mxnet_python

# For each private name, its owner in TensorFlow 2.15 with Keras 2, and in the newest with Keras 3.
# These are variables of SCRIPT. None means that the plugin does without the name there.
OF_TENSORFLOW = {
    "__internal__": ("tf", "tf"),
    "_add_control_inputs": ("op", "op"),
    "_get_control_flow_context": ("graph", "graph"),
    "_initialize_physical_devices": ("runtime", "runtime"),
    "_learning_rate": ("v1_sgd", "v1_sgd"),
    "_lr": ("v1_adam", "v1_adam"),
    "_physical_devices": ("runtime", "runtime"),
    "_ZN3xla3ffi12GetXlaFfiApiEv": (None, None),  # A symbol. The tests of XLA need it.
    "ag_pass_through": (None, None),  # AutoGraph reads it from our errors. SCRIPT tries that.
    "capture_call_time_value": ("graph", "graph"),
    "control_outputs": ("graph", "graph"),
    "experimental_acd_manager": ("graph", "graph"),
    "function_captures": ("graph", "graph"),
    "is_control_flow_graph": ("graph", "graph"),
}
OF_KERAS = {
    "_built": ("sgd", None),
    "_compile_metrics": (None, "model"),
    "_flatten_layers": ("model", "model"),
    "_index_dict": ("sgd", None),
    "_initial_epoch": (None, "model"),
    "_moments": ("norm", "norm"),
    "_momentums": ("rmsprop", "rmsprop"),
    "_reduction_axes": (None, "norm"),
    "_save_model": ("checkpoint", "checkpoint"),
    "_self_": ("module", "module"),
    "_should_save_model": (None, "checkpoint"),
    "_slots": ("legacy", None),
    "_supports_tf_logs": ("callback", None),
    "_trainable_variables": (None, "sgd"),
    "_trainable_variables_indices": (None, "sgd"),
    "_unique_id": ("variable", "variable"),
    "_use_weight_decay": (None, "sgd"),
    "_value": (None, "weight"),
    "_var_key": ("sgd", "sgd"),
    "_variables": ("sgd", "sgd"),
}

SCRIPT = """
import sys, numpy as np, tensorflow as tf, byteps_like
from byteps_like._keras import _internals as _keras_internals
from byteps_like.tensorflow import _internals

K, v1, runtime = tf.keras.optimizers, tf.compat.v1.train, _internals.eager_context.context()
v1_sgd, v1_adam = v1.GradientDescentOptimizer(0.1), v1.AdamOptimizer()
variable, module, callback = tf.Variable(0.0), tf.Module(), tf.keras.callbacks.Callback()
module.variable, checkpoint = variable, tf.keras.callbacks.ModelCheckpoint("best.keras")
norm, sgd, rmsprop = tf.keras.layers.BatchNormalization(), K.SGD(), K.RMSprop(momentum=0.9)
legacy = None if hasattr(tf.keras, "ops") else K.legacy.SGD()
model = tf.keras.Sequential([tf.keras.Input([1]), norm])
model.compile(sgd, "mse", metrics=["mae"], run_eagerly=True)
arranged = []
_keras_internals.patch_callback_list(lambda listed, _: arranged.append(callback in listed))
model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0, callbacks=[callback])
assert arranged[0], "fit() does not call CallbackList.set_model"
method = "apply_gradients" if legacy else "apply"
assert any(method in vars(kind) for kind in _keras_internals.loss_scale_classes())
rmsprop.build(model.trainable_variables)
weight = model.weights[0]

def check_names():
    graph = tf.compat.v1.get_default_graph()
    objects = globals() | {"graph": graph, "op": tf.constant(0).op}
    for owner, name in (argument.split(".") for argument in sys.argv[1:]):
        is_prefix = name == "_self_" and any(one.startswith(name) for one in vars(module))
        assert is_prefix or hasattr(objects[owner], name), (owner, name)
    assert _internals.keeps_program_order(graph) and not _internals.is_in_xla_function()
    assert not _internals.is_in_dataset_function()

tf.function(check_names, autograph=False)()

seen = []
tf.data.Dataset.range(1).map(lambda x: (seen.append(_internals.is_in_dataset_function()), x)[1])
assert seen == [True], "tf.data no longer traces in StructuredFunctionWrapper"

class Unusual(byteps_like.Error):
    def __init__(self, first, second):  # AutoGraph could not construct it.
        super().__init__(first)

@tf.function
def fail():
    raise Unusual("first", "second")

try:
    fail()
except Unusual:
    print("All exist.")
"""


def test_the_modules_use_just_these_names():
    assert framework_names.listed_in("tensorflow/_internals.py") == OF_TENSORFLOW.keys()
    assert framework_names.listed_in("_keras/_internals.py") == OF_KERAS.keys()


def test_no_other_module_uses_a_private_name():
    plugins = ["tensorflow", "keras", "_keras", "jax", "compat"]
    found = framework_names.used_outside(plugins, OF_TENSORFLOW | OF_KERAS)
    # These are the names of folders of ours.
    assert found == ["compat/__main__.py: _mxnet_path", "compat/__main__.py: _path"]


@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_each_name_exists(version, tmp_path):
    is_newest = version == "newest"
    owners = {name: both[is_newest] for name, both in (OF_TENSORFLOW | OF_KERAS).items()}
    wanted = [f"{owner}.{name}" for name, owner in owners.items() if owner]
    script = tmp_path / "script.py"  # AutoGraph needs the source in a file.
    script.write_text(SCRIPT)
    with Process([sys.executable if is_newest else mxnet_python(), script, *wanted]) as process:
        assert "All exist." in process.succeed()
