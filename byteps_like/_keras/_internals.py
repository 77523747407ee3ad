"""Every private name of Keras that the plugins use, and every patch of its classes, and why.

No other module may use one. A test checks that, and that each name exists in Keras 2, in Keras 3,
or in both, as stated here. Importing this module patches nothing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .library import load_keras

Method = Callable[..., Any]


def tf_variable(variable: Any) -> Any:
    """On TensorFlow, the tf.Variable inside a variable of Keras 3. Another value stays as it is.

    The public `value` is slower, and may return a cast.
    """
    return variable._value if hasattr(variable, "path") else variable


def all_layers(model: Any) -> list[Any]:
    """The model or layer itself, and all layers inside it. `layers` lists only one level."""
    return list(model._flatten_layers())


def is_built(optimizer: Any) -> bool:
    """Whether the optimizer has made its state. Keras 2 has no public attribute for that."""
    return bool(getattr(optimizer, "built", getattr(optimizer, "_built", False)))


def variables_built_for(optimizer: Any) -> list[Any]:
    """The variables that Keras 3's `apply(grads)` updates if it is given none."""
    variables: list[Any] = optimizer._trainable_variables
    return variables


def optimizer_state_of(optimizer: Any, variable: Any) -> list[Any]:
    """What the optimizer keeps for one variable, such as its momentum. Some may be no variables.

    The public `variables` lists all state, but does not say which variable each belongs to.
    """
    if hasattr(optimizer, "_slots"):  # A legacy optimizer of Keras 2.
        key = getattr(variable, "_unique_id", None)
        return list(optimizer._slots.get(key, {}).values())
    # The other optimizers keep lists, in the order of the variables that they were built for.
    of_keras_2 = getattr(optimizer, "_index_dict", {})
    indices = getattr(optimizer, "_trainable_variables_indices", of_keras_2)
    if not indices or (index := indices.get(optimizer._var_key(variable))) is None:
        return []
    lists = [one for name, one in vars(optimizer).items() if name != "_variables"]
    return [one[index] for one in lists if isinstance(one, list) and len(one) == len(indices)]


def weight_decay_of(optimizer: Any, variable: Any) -> float:
    """Keras 3's decay of this variable, which `exclude_from_weight_decay` may have turned off."""
    decays = optimizer.weight_decay and optimizer._use_weight_decay(tf_variable(variable))
    return float(optimizer.weight_decay) if decays else 0.0


def momentums_of(optimizer: Any) -> Any:
    """The velocities of SGD or RMSprop, for the momentum correction. RMSprop's are private."""
    return getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())


def override_moments(layer: Any, replacement: Method) -> None:
    """Replace how one BatchNormalization computes its batch's mean and variance.

    Its own `synchronized=True` works only with tf.distribute.
    """
    vars(layer)["_moments"] = replacement


def has_overridden_moments(layer: Any) -> bool:
    """Whether `override_moments` has been called for the layer."""
    return "_moments" in vars(layer)


def plain_moments(layer: Any, *arguments: Any) -> Any:
    """Call the method that `override_moments` has replaced."""
    return type(layer)._moments(layer, *arguments)


def reduction_axes(layer: Any) -> list[int]:
    """The axes that a BatchNormalization of Keras 3 averages over. Keras 2 passes them."""
    axes: list[int] = layer._reduction_axes
    return axes


def resumed_epoch(model: Any) -> int | None:
    """The epoch at which Keras 3's BackupAndRestore has told fit() to begin, or None."""
    return getattr(model, "_initial_epoch", None)


def set_resumed_epoch(model: Any, epoch: int | None) -> None:
    """Tell Keras 3's fit(), during `on_train_begin`, where to begin. Keras 2 cannot be told."""
    if hasattr(model, "_initial_epoch"):
        model._initial_epoch = epoch


def single_metrics(model: Any) -> list[Any]:
    """The model's metrics one by one. Keras 3 lists all those of compile() as one container."""
    container: Any = getattr(model, "_compile_metrics", None)
    return [one for top in model.metrics for one in (top.metrics if top is container else [top])]


def is_tracking_attribute(name: str) -> bool:
    """Whether checkpointing keeps this attribute, which repeats what an object's others hold."""
    return name.startswith("_self_")


def can_keep_from_saving(callback: Any) -> bool:
    """Whether `set_saving` works on this ModelCheckpoint or BackupAndRestore."""
    return hasattr(callback, "_save_model")


def set_saving(callback: Any, saves: bool) -> None:
    """Let such a callback write its files, or only have it keep track of the best value."""

    def judge(epoch: int = 0, batch: int | None = None, logs: Any = None) -> None:
        if hasattr(callback, "_should_save_model"):  # Only Keras 3's ModelCheckpoint has it.
            callback._should_save_model(epoch, batch, logs, callback.filepath)

    if saves:
        vars(callback).pop("_save_model", None)
    else:
        vars(callback)["_save_model"] = judge


def allow_ddp(model: Any, is_allowed: bool) -> None:
    """On PyTorch, say whether Keras may wrap the model in DDP, as it does if a group exists.

    Keras makes `ddp_model` only if it is None, and uses it only if it is true. False also keeps
    torch.compile from tracing the backward pass, as DDP does.
    """
    if not is_allowed:
        vars(model)["ddp_model"] = False
    elif vars(model).get("ddp_model") is False:
        vars(model)["ddp_model"] = None


def accept_tensor_logs(callback: Any) -> None:
    """Keep Keras 2 from copying every batch's logs to NumPy for this callback."""
    callback._supports_tf_logs = True


def loss_scale_classes() -> Iterator[type]:
    """LossScaleOptimizer and its direct subclasses, in each Keras that has been imported."""
    for package in sys.modules.keys() & {"keras", "tf_keras"}:
        base = sys.modules[package].mixed_precision.LossScaleOptimizer
        yield from (base, *base.__subclasses__())


def patch_loss_scale_class(
    kind: type, wrappers: Mapping[str, Callable[[Method], Method]], additions: Mapping[str, Method]
) -> None:
    """Wrap those of the named methods that the class itself defines, and add others.

    Under mixed precision, compile() puts a LossScaleOptimizer around the script's optimizer. The
    plugin never sees that instance, so it has to change the class.
    """
    for name in wrappers.keys() & vars(kind):
        setattr(kind, name, wrappers[name](vars(kind)[name]))
    for name, method in additions.items():
        setattr(kind, name, method)


def patch_callback_list(arrange: Callable[[list[Any], Any], None]) -> None:
    """Have Keras call `arrange(callbacks, model)` before any hook of a fit(), to edit the list.

    Keras shows a callback neither the list nor its neighbours. So this wraps
    `CallbackList.set_model`, which Keras calls first, and on its own copy of the script's list.
    """
    plain = load_keras().callbacks.CallbackList.set_model

    @functools.wraps(plain)
    def set_model(callback_list: Any, model: Any) -> None:
        arrange(callback_list.callbacks, model)
        plain(callback_list, model)

    load_keras().callbacks.CallbackList.set_model = set_model
