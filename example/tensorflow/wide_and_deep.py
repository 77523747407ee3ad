"""Wide & Deep (Cheng et al., 2016) in Keras: Ftrl for the wide part, Adagrad for the deep one.

    python example/tensorflow/clicks.py clicks.csv
    bps run -np 2 python example/tensorflow/wide_and_deep.py clicks.csv

Every rank holds the whole embeddings, but only the rows that a batch has used are sent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import clicks
import keras
import numpy as np
import tensorflow as tf

import byteps_like.keras as bps


class WideAndDeep(keras.Model):
    def __init__(self, wrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self.wide = keras.layers.Embedding(clicks.WIDE_BUCKETS, 1, "zeros")
        self.tables = [keras.layers.Embedding(clicks.BUCKETS, 8) for _ in clicks.EMBEDDED]
        self.tower = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
        self.wide_optimizer = wrap(keras.optimizers.Ftrl(1.0, initial_accumulator_value=1e-3))
        self.compile(
            wrap(keras.optimizers.Adagrad(0.05, initial_accumulator_value=1e-3)),
            keras.losses.BinaryCrossentropy(from_logits=True),
            metrics=[keras.metrics.AUC(name="auc", from_logits=True)],
            jit_compile=False,
        )

    def call(self, features: dict[str, tf.Tensor]) -> tf.Tensor:
        pairs = zip(self.tables, clicks.EMBEDDED, strict=True)
        deep = tf.concat([*(table(features[name]) for table, name in pairs), features["price"]], 1)
        return self.tower(deep) + tf.reduce_sum(self.wide(features["wide"]), 1)

    def train_step(self, batch: Any) -> Any:
        features, clicked = batch
        with tf.GradientTape() as tape:
            logits = self(features)
            loss = self.compute_loss(y=clicked, y_pred=logits)
        wide = self.wide.weights
        deep = [weight for layer in (*self.tables, self.tower) for weight in layer.weights]
        of_wide, of_deep = tape.gradient(loss, [wide, deep])
        self.wide_optimizer.apply(of_wide, wide)
        self.optimizer.apply(of_deep, deep)
        return self.compute_metrics(features, clicked, logits) | {"loss": loss}


def main() -> None:
    args = clicks.parse_arguments("Train Wide & Deep with Keras.")
    bps.init()
    keras.utils.set_random_seed(bps.rank())
    model = WideAndDeep(bps.DistributedOptimizer)
    history = model.fit(
        clicks.read(args.csv, args.batch_size, bps.rank(), bps.size()),
        epochs=args.epochs,
        shuffle=False,
        callbacks=[
            bps.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            bps.callbacks.MetricAverageCallback(),
        ],
        verbose=0,
    )
    if bps.rank() == 0:
        for epoch, auc in enumerate(history.history["auc"], 1):
            print(f"Epoch {epoch}: AUC {auc:.3f}")
        if args.save:
            np.savez(args.save, *model.get_weights())


if __name__ == "__main__":
    main()
