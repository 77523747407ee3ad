"""Ranks on their shards against plain TensorFlow on the whole batches."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.tensorflow as bps

RANKS, BATCH, STEPS = 2, 8, 4
v1 = tf.compat.v1
K = keras.optimizers


def batches(shard):
    """`shard` is a slice of each batch."""
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        words, x = random.integers(0, 6, (BATCH, 2)), random.normal(size=(BATCH, 3))
        yield words[shard], np.float32(x[shard])


def own_shard():
    return slice(bps.rank() * BATCH // RANKS, (bps.rank() + 1) * BATCH // RANKS)


def make_variables(make, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"table": (9, 3), "kernel": (3, 3), "bias": (3,), "unused": (2,)}
    return [make(np.float32(random.normal(size=s)), name=name) for name, s in shapes.items()]


def loss_of(variables, words, x):
    table, kernel, bias, _ = variables
    embedded = tf.reduce_sum(tf.gather(getattr(table, "_value", table), words), 1)
    return tf.reduce_mean(tf.square(tf.tanh((x + embedded) @ kernel + bias) - 0.5))


class Centring(K.SGD):
    """Edits the gradients before Keras sees them, in a way that is not linear."""

    def apply_gradients(self, pairs):
        super().apply_gradients([(g if g is None else tf.sign(g), v) for g, v in pairs])


OPTIMIZERS = {
    "momentum": lambda: K.SGD(0.1, momentum=0.9, nesterov=True),
    "decay": lambda: K.AdamW(0.1, weight_decay=0.3),
    "clipnorm": lambda: K.SGD(0.5, clipnorm=0.05),
    "global_clipnorm": lambda: K.Adagrad(0.5, global_clipnorm=0.05),
    "clipvalue": lambda: K.RMSprop(0.01, clipvalue=0.01),
    "ftrl": lambda: K.Ftrl(0.5, l1_regularization_strength=0.01),
    "accumulation": lambda: K.Adam(0.1, gradient_accumulation_steps=2),
    "ema": lambda: K.SGD(0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "schedule": lambda: K.SGD(K.schedules.ExponentialDecay(0.5, 1, 0.5)),
    "scaled": lambda: K.LossScaleOptimizer(K.SGD(0.5), 8.0, dynamic_growth_steps=2),
    "subclass": lambda: Centring(0.1),
}


def train(optimizer, shard, graph, tape_options=None, loss=loss_of, make=keras.Variable):
    variables = make_variables(make)

    def step(words, x):
        with tf.GradientTape() as tape:
            value = optimizer.scale_loss(loss(variables, words, x))
        if tape_options is not None:
            tape = bps.DistributedGradientTape(tape, **tape_options)
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))

    step = tf.function(step) if graph else step
    for batch in batches(shard):
        step(*batch)
    return [variable.numpy() for variable in variables]


def with_optimizer(name, graph):
    make = OPTIMIZERS[name]
    return train(bps.DistributedOptimizer(make()), own_shard(), graph), train(make(), ..., graph)


def with_options(graph, as_tape, **options):
    factor = RANKS if options.get("op") == bps.Sum else 1
    plain = train(K.SGD(0.1 * factor, 0.9), ..., False, make=tf.Variable)
    optimizer = K.SGD(0.1, 0.9)
    if not as_tape:
        optimizer = bps.DistributedOptimizer(optimizer, **options)
    return train(
        optimizer, own_shard(), graph, options if as_tape else None, make=tf.Variable
    ), plain


def passes(graph, mean, name):
    """Each of a rank's samples is a pass of its own, through apply()."""
    count = BATCH // RANKS
    optimizer = bps.DistributedOptimizer(
        OPTIMIZERS[name](), backward_passes_per_step=count, average_aggregated_gradients=mean
    )
    variables = make_variables(keras.Variable)

    def one_pass(words, x):
        with tf.GradientTape() as tape:
            value = optimizer.scale_loss(loss_of(variables, words, x)) / (1 if mean else count)
        optimizer.apply(tape.gradient(value, variables), variables)

    traced = tf.function(one_pass)
    for words, x in batches(own_shard()):
        for i in range(count):
            (traced if graph and i else one_pass)(words[i : i + 1], x[i : i + 1])
    assert optimizer.iterations.numpy() == STEPS
    return [variable.numpy() for variable in variables], train(OPTIMIZERS[name](), ..., False)


def overflow(graph, inside):
    """One sample of the second batch overflows."""
    poisoned = list(batches(...))[1][1][0, 0]

    def loss(variables, words, x):
        return loss_of(variables, words, x) * tf.where(tf.reduce_any(x == poisoned), 1e38, 1.0)

    def make(wrap=lambda one: one):
        if inside:
            return K.LossScaleOptimizer(wrap(K.Adam(0.1)))
        return wrap(K.LossScaleOptimizer(K.Adam(0.1)))

    optimizer = make(bps.DistributedOptimizer)
    weights = train(optimizer, own_shard(), graph, loss=loss)
    assert optimizer.iterations.numpy() == STEPS - 1 and optimizer.dynamic_scale.numpy() == 2**14
    return weights, train(make(), ..., False, loss=loss)


def branches():
    """Rank 0 has a None, a dense gradient or rows where rank 1 has another of these."""

    def of_rank(variables, rank):
        table, kernel, bias, _ = variables
        if rank == 0:
            return tf.reduce_sum(kernel * kernel) + tf.reduce_sum(tf.gather(bias, [1]) ** 2)
        return tf.reduce_sum(tf.gather(table, [2, 2]) ** 2) + tf.reduce_sum(bias**3)

    def own(variables, *_):
        return of_rank(variables, bps.rank())

    def whole(variables, *_):
        return (of_rank(variables, 0) + of_rank(variables, 1)) / 2

    make = OPTIMIZERS["decay"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="every rank needs the same form"):
        train(bps.DistributedOptimizer(make()), ..., True, loss=own, make=tf.Variable)
    weights = train(bps.DistributedOptimizer(make()), ..., False, loss=own, make=tf.Variable)
    return weights, train(make(), ..., False, loss=whole, make=tf.Variable)


def second_order():
    def gradient(shard, wrap):
        variables = make_variables(tf.Variable)[:3]
        with tf.GradientTape() as outer:
            with wrap(tf.GradientTape()) as inner:
                value = loss_of([*variables, None], *next(batches(shard)))
            found = inner.gradient(value, {"kernel": variables[1]})
            penalty = tf.reduce_sum(found["kernel"] ** 2)
        return [wrap(outer).gradient(penalty, variables[2]).numpy()]

    return gradient(own_shard(), bps.DistributedGradientTape), gradient(..., lambda tape: tape)


def session(style, resources=True):
    """The ranks start from different weights."""
    count = 2 if style == "passes" else 1

    def run(shard, distributed):
        with tf.Graph().as_default():
            make = functools.partial(v1.Variable, use_resource=resources)
            variables = make_variables(make, bps.rank() if distributed else 0)
            step = v1.train.get_or_create_global_step()
            words, x = v1.placeholder(tf.int64, [None, 2]), v1.placeholder(tf.float32, [None, 3])
            loss = loss_of(variables, words, x)
            optimizer = v1.train.AdamOptimizer(v1.train.exponential_decay(0.1, step, 1, 0.5))
            if distributed:
                options = {"backward_passes_per_step": count, "average_aggregated_gradients": True}
                options["merge_rows"] = style in ("minimize", "elsewhere")  # Clipping counts rows.
                optimizer = bps.DistributedOptimizer(optimizer, **options)
            if style in ("elsewhere", "passes"):
                optimizer.compute_gradients(2 * loss, variables)  # Never run.
            if style == "minimize":
                op = optimizer.minimize(loss, step)
            elif style == "elsewhere":
                pairs = zip(tf.gradients(loss, variables), variables, strict=True)
                op = optimizer.apply_gradients(pairs, step)
            else:
                gradients, _ = zip(*optimizer.compute_gradients(loss, variables), strict=True)
                optimizer.compute_gradients(3 * loss, variables)
                clipped, _ = tf.clip_by_global_norm(gradients, 0.05)
                op = optimizer.apply_gradients(zip(clipped, variables, strict=True), step)
            exported = v1.train.export_meta_graph()
            hooks = [bps.BroadcastGlobalVariablesHook(0)] * distributed
            with v1.train.MonitoredTrainingSession(hooks=hooks) as running:
                for batch in batches(shard):
                    parts = (np.split(part, count if distributed else 1) for part in batch)
                    for some_words, some_x in zip(*parts, strict=True):
                        running.run(op, {words: some_words, x: some_x})
                assert running.run(step) == STEPS
                weights = running.run(variables)
        with tf.Graph().as_default():
            v1.train.import_meta_graph(exported)
        return weights

    return run(own_shard(), True), run(..., False)


def many_variables():
    """The ranks list them in opposite orders, and have numbered their names differently."""

    def run(optimizer, shard, rank):
        variables = [tf.Variable(np.ones(i + 1), name=f"layer_{i + rank}/w") for i in range(300)]
        listed = variables[:: -1 if rank else 1]

        @tf.function(autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                value = tf.add_n([tf.reduce_sum(one) for one in variables]) * tf.reduce_mean(x)
            optimizer.apply_gradients(zip(tape.gradient(value, listed), listed, strict=True))

        for _, x in batches(shard):
            step(np.float64(x))
        return [variable.numpy() for variable in variables]

    def make():
        return v1.train.GradientDescentOptimizer(0.1)

    return run(bps.DistributedOptimizer(make()), own_shard(), bps.rank()), run(make(), ..., 0)


P = functools.partial
CASES = {
    f"{name}-{'function' if graph else 'eager'}": P(case, graph=graph)
    for graph in (False, True)
    for name, case in {
        **{name: P(with_optimizer, name) for name in OPTIMIZERS},
        "sum": P(with_options, as_tape=False, op=bps.Sum),
        "predivide": P(with_options, as_tape=False, gradient_predivide_factor=4),
        "tape": P(with_options, as_tape=True),
        "tape-sum-dense": P(with_options, as_tape=True, op=bps.Sum, sparse_as_dense=True),
        "passes-summed": P(passes, mean=False, name="decay"),
        "passes-averaged-scaled": P(passes, mean=True, name="scaled"),
        "overflow-outside": P(overflow, inside=False),
        "overflow-inside": P(overflow, inside=True),
    }.items()
} | {
    "branches": branches,
    "second-order": second_order,
    "many-variables": many_variables,
    **{f"session-{s}": P(session, s) for s in ("minimize", "elsewhere", "clipped", "passes")},
    "session-references": P(session, "minimize", resources=False),
}


def refusals():
    for arguments, options, text in (
        ([bps.DistributedOptimizer(K.SGD())], {}, "already"),
        ([K.LossScaleOptimizer(bps.DistributedOptimizer(K.SGD()))], {}, "already"),
        ([bps.DistributedOptimizer(v1.train.AdamOptimizer())], {}, "already"),
        ([K.SGD], {}, "Keras or v1 optimizer"),
        ([K.SGD()], {"op": bps.Max}, "Average or Sum"),
        ([K.SGD()], {"backward_passes_per_step": 0}, "1 or more"),
        ([K.SGD()], {"compression": "fp16"}, "compressor"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            bps.DistributedOptimizer(*arguments, **options)
    with pytest.raises(byteps_like.UsageError, match="GradientTape"):
        bps.DistributedGradientTape(K.SGD())
    weight, optimizer = tf.Variable(1.0), bps.DistributedOptimizer(K.SGD())
    with pytest.raises(byteps_like.UsageError, match="Set jit_compile=False"):
        tf.function(lambda: optimizer.apply([weight * 2], [weight]), jit_compile=True)()


def threads():
    """Two optimizers of variables with one name, in opposite orders on the two ranks."""
    weights = {name: tf.Variable(0.0, name="w") for name in "ab"}

    def step(name):
        optimizer = bps.DistributedOptimizer(K.SGD(1.0), name)
        optimizer.apply([tf.constant(1.0 + 99 * (name == "b"))], [weights[name]])

    with ThreadPoolExecutor() as pool:
        list(pool.map(step, "ab"[:: 1 - 2 * bps.rank()]))
    assert [weights[name].numpy() for name in "ab"] == [-1, -100]


def all_cases():
    warnings.filterwarnings("ignore", "Gradients do not exist")
    tf.config.threading.set_inter_op_parallelism_threads(1 + bps.rank())
    refusals()
    threads()
    return {name: case() for name, case in CASES.items()}


@pytest.fixture(scope="module")
def results():
    return jobs.run(all_cases, ranks=[1] * RANKS)


@pytest.mark.parametrize("case", CASES)
def test_ranks_end_with_the_weights_of_one_process(results, case):
    (first, plain), (second, _) = (rank[case] for rank in results)
    for one, other, wanted in zip(first, second, plain, strict=True):
        assert_array_equal(one, other)
        assert np.isfinite(wanted).all()
        assert_allclose(one, wanted, 1e-4, 1e-5)


def bytes_of_a_step():
    """What this host's link carries for a table of 6.4 MB, in each way of sending it."""

    def sent():
        (line,) = (one for one in Path("/proc/net/dev").read_text().splitlines() if "eth" in one)
        return int(line.split(":")[1].split()[8])

    table, counts = tf.Variable(tf.zeros([1_600_000, 1])), []
    for options in ({}, {"backward_passes_per_step": 2}, {"sparse_as_dense": True}):
        optimizer = bps.DistributedOptimizer(K.SGD(), **options)
        bps.barrier()
        before = sent()

        @tf.function
        def step(optimizer=optimizer):
            with tf.GradientTape() as tape:
                value = tf.reduce_sum(tf.gather(table, tf.range(0, 1_600_000, 16)))
            optimizer.apply([tape.gradient(value, table)], [table])

        step(), step()
        bps.barrier()
        counts.append(sent() - before)
    return counts


def test_only_the_rows_of_an_embedding_travel(netlab):
    rows = 2 * 100_000 * (4 + 8)
    for sparse, passes, dense in jobs.run(bytes_of_a_step, ranks=[1, 1], lab=netlab(2, 1000)):
        assert max(sparse, passes) < 1.2 * rows
        assert dense > 2 * 6_400_000
