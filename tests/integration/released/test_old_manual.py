"""The code blocks of the manual of version 0.1.0, as it has them, with what they leave out added.

These must not follow the package. If one has to change, CHANGELOG.md needs a row for that.
"""

import jobs
import pytest

# Rank r has the input r + 1, so the average gradient of a linear layer's weight is 1.5.
AFTER_A_STEP = 1 - 0.5 * 1.5


def in_pytorch(path):
    import torch

    import byteps_like.torch as bps

    def start(width=1):
        model = torch.nn.Linear(width, 1, bias=False)
        torch.nn.init.constant_(model.weight, 1 + bps.rank())
        return model, torch.optim.SGD(model.parameters(), 0.5)

    def take_step():
        optimizer.zero_grad()
        model(torch.full((model.in_features,), 1.0 + bps.rank())).backward()
        optimizer.step()
        return model.weight.min().item()

    model, optimizer = start()
    bps.init()
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    assert take_step() == AFTER_A_STEP

    if bps.rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), 7), path)
    take_step()
    step = 0
    if bps.rank() == 0 and path.exists():
        weights, state, step = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    step = bps.broadcast_object(step, root_rank=0)
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    assert (step, take_step()) == (7, 2 * AFTER_A_STEP - 1)

    rank = bps.rank()
    bps.suspend()
    bps.resume(num_workers=1, num_servers=0, global_rank=rank)
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    assert take_step() == 3 * AFTER_A_STEP - 2

    model, optimizer = start()
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = bps.CrossBarrier(
        model,
        optimizer,
        named_parameters=None,
        compression=bps.Compression.none,
        backward_passes_per_step=1,
        num_steps=10**6,
    )
    assert take_step() == AFTER_A_STEP

    model, sgd_without_momentum = start(20_000)
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    compression = bps.Compression.topk(0.01, momentum=0.9)
    optimizer = bps.DistributedOptimizer(sgd_without_momentum, compression=compression)
    assert take_step() == pytest.approx(1 - 0.5 * 1.5 * 1.9)
    assert (model.weight != 1).sum() == 200
    state = compression.state_dict()
    compression.load_state_dict(state)
    assert compression.state_dict() == state

    @bps.elastic.run
    def train(state):
        while state.step < 100:
            take_step()
            state.step += 1
            if state.step % 50 == 0:
                state.commit()

    model, optimizer = start()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
    train(bps.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0))
    assert model.weight.item() == 1 - 100 * 0.5 * 1.5


def in_tensorflow():
    import numpy as np
    import tensorflow as tf

    import byteps_like.tensorflow as bps

    def start():
        first = tf.keras.initializers.Constant(1 + bps.rank())
        layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=first)
        return tf.keras.Sequential([tf.keras.Input((1,)), layer]), tf.keras.optimizers.SGD(0.5)

    inputs = np.full((1, 1), 1 + bps.rank(), "f4")
    model, optimizer = start()
    bps.init()
    optimizer = bps.DistributedOptimizer(optimizer)
    optimizer.build(model.trainable_variables)
    bps.broadcast_variables(model.weights + optimizer.variables, root_rank=0)
    with tf.GradientTape() as tape:
        output = model(inputs)
    optimizer.apply(tape.gradient(output, model.trainable_variables))
    assert model.get_weights()[0].item() == AFTER_A_STEP

    import byteps_like.keras as bps

    model, optimizer = start()
    loss, own_shard = "mae", tf.data.Dataset.from_tensors((inputs, 0 * inputs))
    bps.init()
    model.compile(bps.DistributedOptimizer(optimizer), loss, jit_compile=False)
    callbacks = [
        bps.callbacks.BroadcastGlobalVariablesCallback(0),
        bps.callbacks.MetricAverageCallback(),
    ]
    history = model.fit(own_shard, callbacks=callbacks)
    assert (model.get_weights()[0].item(), history.history["loss"]) == (AFTER_A_STEP, [1.5])


def test_the_blocks_for_pytorch(tmp_path):
    jobs.run(in_pytorch, tmp_path / "checkpoint.pt")


def test_the_blocks_for_tensorflow_and_keras():
    jobs.run(in_tensorflow)
