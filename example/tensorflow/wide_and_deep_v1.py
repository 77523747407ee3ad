"""Wide & Deep in a v1 session: Ftrl for the wide part, Adagrad for the deep one.

python example/tensorflow/clicks.py clicks.csv
bps run -np 2 python example/tensorflow/wide_and_deep_v1.py clicks.csv
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import clicks
import numpy as np
import tensorflow.compat.v1 as tf

import byteps_like.tensorflow as bps


def dense(inputs: tf.Tensor, units: int, name: str) -> tf.Tensor:
    kernel = tf.get_variable(f"{name}/kernel", [inputs.shape[1], units])
    return inputs @ kernel + tf.get_variable(f"{name}/bias", initializer=tf.zeros(units))


def build(features: Any, clicked: tf.Tensor, wrap: Callable[[Any], Any]) -> tuple[Any, tf.Tensor]:
    """Build the model, and return its training op and its logits."""
    with tf.variable_scope("wide"):
        table = tf.get_variable("table", initializer=tf.zeros([clicks.WIDE_BUCKETS, 1]))
        logits = tf.reduce_sum(tf.nn.embedding_lookup(table, features["wide"]), 1)
    with tf.variable_scope("deep"):
        embedded = [
            tf.nn.embedding_lookup(tf.get_variable(name, [clicks.BUCKETS, 8]), features[name])
            for name in clicks.EMBEDDED
        ]
        hidden = tf.nn.relu(dense(tf.concat([*embedded, features["price"]], 1), 32, "hidden"))
        logits += dense(hidden, 1, "output")
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=clicked, logits=logits))
    wide = wrap(tf.train.FtrlOptimizer(1.0, initial_accumulator_value=1e-3))
    deep = wrap(tf.train.AdagradOptimizer(0.05, initial_accumulator_value=1e-3))
    train = tf.group(
        wide.minimize(loss, var_list=tf.trainable_variables("wide")),
        deep.minimize(loss, tf.train.get_or_create_global_step(), tf.trainable_variables("deep")),
    )
    return train, logits


def train(batches: Any, wrap: Callable[[Any], Any], hooks: list[Any]) -> tuple[float, list[Any]]:
    """Train, and return the AUC over all steps and the final weights."""
    features, clicked = tf.data.make_one_shot_iterator(batches).get_next()
    step, logits = build(features, clicked, wrap)
    auc, count = tf.metrics.auc(clicked, tf.sigmoid(logits))
    last = tf.train.FinalOpsHook([auc, tf.trainable_variables()])
    with tf.train.MonitoredTrainingSession(hooks=[*hooks, last]) as session:
        while not session.should_stop():
            session.run([step, count])
    return last.final_ops_values[0], last.final_ops_values[1]


def main() -> None:
    args = clicks.parse_arguments("Train Wide & Deep in a v1 session.")
    bps.init()
    with tf.Graph().as_default():
        tf.set_random_seed(bps.rank())
        batches = clicks.read(args.csv, args.batch_size, bps.rank(), bps.size()).repeat(args.epochs)
        hook = bps.BroadcastGlobalVariablesHook(root_rank=0)
        auc, weights = train(batches, bps.DistributedOptimizer, [hook])
    if bps.rank() == 0:
        print(f"AUC {auc:.3f}")
        if args.save:
            np.savez(args.save, *weights)


if __name__ == "__main__":
    main()
