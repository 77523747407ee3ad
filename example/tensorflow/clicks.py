"""The data of the Wide & Deep examples: a CSV of who saw what, and whether they clicked.

    python example/tensorflow/clicks.py clicks.csv

That command writes made-up data. The clicks follow from the users' tastes, and from a few pairs of
city and item that get more clicks.
"""

from __future__ import annotations

import argparse
import csv
from typing import Any

import numpy as np
import tensorflow as tf

COLUMNS = {"user": "", "item": "", "city": "", "price": 0.0, "clicked": 0.0}
EMBEDDED = ("user", "item")
BUCKETS, WIDE_BUCKETS = 10_000, 100_000


def write(path: str, rows: int) -> None:
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(200, 2)), random.normal(size=(50, 2))
    luck = random.normal(0, 2, (10, 50))
    users, items, cities = (random.integers(count, size=rows) for count in (200, 50, 10))
    prices = random.uniform(0, 2, rows).round(2)
    odds = np.sum(tastes[users] * traits[items], 1) + luck[cities, items] + 2 - 2 * prices
    clicks = random.binomial(1, 1 / (1 + np.exp(-odds)))
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(COLUMNS)
        for user, item, city, *rest in zip(users, items, cities, prices, clicks, strict=True):
            table.writerow([f"u{user}", f"i{item}", f"c{city}", *rest])


def _features(*values: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    row = dict(zip(COLUMNS, values, strict=True))
    to_bucket = tf.strings.to_hash_bucket_fast
    features = {name: to_bucket(row[name], BUCKETS) for name in EMBEDDED}
    crosses = [row["item"], row["city"] + "/" + row["item"]]
    features["wide"] = to_bucket(tf.stack(crosses, 1), WIDE_BUCKETS)
    return features | {"price": row["price"][:, None]}, row["clicked"][:, None]


def read(path: str, batch_size: int, rank: int, size: int) -> Any:
    """Return this rank's rows of each batch. All ranks get the same number of batches."""
    lines = tf.data.TextLineDataset(path).skip(1).batch(batch_size * size, drop_remainder=True)
    defaults = [[value] for value in COLUMNS.values()]
    return lines.map(lambda batch: _features(*tf.io.decode_csv(batch[rank::size], defaults)))


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("csv", help=f"with a header and the columns {', '.join(COLUMNS)}")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--save", metavar="FILE", help="where rank 0 saves the weights: *.npz")
    return parser.parse_args()


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Write a made-up table of clicks.")
    command.add_argument("csv")
    command.add_argument("--rows", type=int, default=20_000)
    given = command.parse_args()
    write(given.csv, given.rows)
