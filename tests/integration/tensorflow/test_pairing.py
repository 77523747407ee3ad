"""Calls that only the program's order tells apart are paired rightly, whichever is ready first."""

import functools
import gc
import time

import jobs
import numpy as np
import pytest
import tensorflow as tf

import byteps_like.tensorflow as bps
from byteps_like._job import process_sets
from byteps_like.tensorflow._graph import ordering


@functools.cache
def delays():
    """Rank 0 is late for the first of two calls, and rank 1 for the second.

    They are in a variable, since TensorFlow would compute with a constant before the graph runs.
    """
    with tf.init_scope():
        return tf.Variable([0.2 * (bps.rank() == call) for call in (0, 1)])


def held_back(value, seconds):
    def wait(given, seconds):
        time.sleep(float(seconds))
        return given

    arrived = tf.numpy_function(wait, [value, seconds], value.dtype, stateful=False)
    return tf.ensure_shape(arrived, value.shape)


def input_of(call):
    return held_back(tf.constant([1.0, 100.0][call]), delays()[call])


def inner_functions():
    """TensorFlow itself orders those that use variables only by these variables."""

    def directly(value, name):
        return bps.allreduce(value, name=name)

    def with_a_variable(value, name):
        return bps.allreduce(value * one(), name=name)

    def in_function(value, name):
        return tf.function(with_a_variable)(value, name)

    def in_branch(value, name):
        return tf.cond(value > 0, lambda: with_a_variable(value, name), lambda: value)

    def in_loop(value, name):
        def body(count, value):
            return count + 1, in_function(value, name)

        return tf.while_loop(lambda count, _: count < 2, body, [0, value])[1]

    def in_xla(value, name):
        return tf.function(directly, jit_compile=True)(value, name)

    def traced_before(value, name):
        return earlier[name](value)

    variables = [tf.Variable(1.0) for _ in range(2)]

    def one():
        variables.reverse()
        return variables[0]

    earlier = {
        name: tf.function(with_a_variable).get_concrete_function(tf.TensorSpec([]), name)
        for name in (None, "same")
    }
    for name, first, second in [
        (None, in_function, in_function),
        (None, directly, in_branch),
        (None, in_loop, directly),
        (None, traced_before, traced_before),
        (None, in_xla, directly),
        ("same", traced_before, in_branch),
    ]:

        def step(name=name, first=first, second=second):
            return [first(input_of(0), name), second(input_of(1), name)]

        results = tf.function(step, autograph=False)()
        assert np.array(results).tolist() == [1, 100], (name, first, second)


def optimizers_that_have_run_alone():
    """Both send a gradient of one name, and neither trace knows of the other."""

    def step_of(weight):
        optimizer = bps.DistributedOptimizer(tf.keras.optimizers.SGD(1.0))
        step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]))
        step(tf.constant(0.0))
        return step

    weights = [tf.Variable(0.0, name="weight") for _ in range(2)]
    first, second = map(step_of, weights)
    tf.function(lambda: [first(input_of(0)), second(input_of(1))])()
    assert np.array(weights).tolist() == [-1, -100]


def gradients_of(losses_of, wrap):
    inputs = [tf.constant(1.0), tf.constant(1.0)]

    def differentiate():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = losses_of(*inputs)
        return tape.gradient(loss, inputs)

    return np.array(wrap(differentiate)()).tolist()


def backward_function():
    """TensorFlow makes one without any order, and here it calls one inner function twice."""
    inner = tf.function(lambda value: bps.allreduce(value, name="same"))

    @tf.custom_gradient
    def slow_backwards(value, seconds):
        return value, lambda gradient: (held_back(gradient, seconds), None)

    @tf.function
    def loss(*inputs):
        results = [slow_backwards(inner(inputs[call]), delays()[call]) for call in (0, 1)]
        return results[0] + 100 * results[1]

    assert gradients_of(loss, lambda function: function) == [1, 100]


def loss_in_the_ranks_own_order(first, second, name=None):
    """The ranks make the same calls, but their backward passes reach them in opposite orders."""
    terms = [bps.allreduce(first, name=name) * 1, bps.allreduce(second, name=name) * 100]
    return tf.add_n(terms[:: 1 - 2 * bps.rank()])


def in_session(loss):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.constant(1.0), tf.constant(1.0)]
        return session.run(tf.gradients(loss(*inputs), inputs))


def gradients_in_graphs():
    for name in (None, "same"):
        loss = functools.partial(loss_in_the_ranks_own_order, name=name)
        assert gradients_of(loss, tf.function) == [1, 100], name
        assert gradients_of(tf.function(loss), lambda plain: plain) == [1, 100], name
        assert in_session(loss) == in_session(tf.function(loss)) == [1, 100], name


def one_function_twice_in_a_session():
    """TensorFlow builds it once, and a session runs its two calls as their inputs are ready."""
    inner = tf.function(lambda value: bps.allreduce(value, name="same"), autograph=False)

    @tf.function(autograph=False)
    def outer(value):
        return tf.cond(value > 0, lambda: inner(value), lambda: value)

    for function in (inner, outer):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            own = tf.compat.v1.placeholder(tf.float32, [2])
            inputs = [held_back(tf.constant([1.0, 100.0][call]), own[call]) for call in (0, 1)]
            results = [function(one) for one in inputs]
            feed = {own: [0.2 * (bps.rank() == call) for call in (0, 1)]}
            assert session.run(results, feed) == [1, 100]
            assert session.run(results[1], feed) == 100


def two_backward_passes_in_a_session():
    """TensorFlow uses one backward function for both."""
    function = tf.function(lambda value: bps.allreduce(value, name="same"), autograph=False)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        own, source = tf.compat.v1.placeholder(tf.float32, [2]), tf.constant(1.0)
        result = function(source)
        tf.gradients(result, source)  # The first gets a backward function of its own.
        factors = [held_back(tf.constant([1.0, 100.0][call]), own[call]) for call in (0, 1)]
        gradients = [tf.gradients(result, source, factor)[0] for factor in factors]
        feed = {own: [0.2 * (bps.rank() == call) for call in (0, 1)]}
        assert session.run(gradients, feed) == [1, 100]


def more_names_than_are_counted():
    """The counts start anew at one point on all ranks, whatever the order of a graph's calls."""
    process_sets._MAX_COUNTED_NAMES = 3
    bps.join()  # It clears the counts so far.
    for name in ("old", "old", "second", "third"):
        bps.allreduce(1.0, name=name)

    def loss(first, second):
        terms = [(first, "new", 1), (second, "old", 100)][:: 1 - 2 * bps.rank()]
        return sum(bps.allreduce(value, name=name) * factor for value, name, factor in terms)

    assert gradients_of(loss, tf.function) == [1, 100]
    bps.allreduce(1.0, name="last")
    assert process_sets.group_state(bps.global_process_set).named == {"last": 1}


def dropped_functions():
    """Their graphs are freed, and nothing is kept of their order."""
    before = len(ordering._of_functions)
    for _ in range(10):
        tf.function(lambda: bps.allreduce(tf.constant(1.0)), autograph=False)()
    gc.collect()
    assert len(ordering._of_functions) <= before + 1


def in_graphs():
    tf.config.threading.set_inter_op_parallelism_threads(4)
    delays()
    inner_functions()
    optimizers_that_have_run_alone()
    backward_function()
    gradients_in_graphs()
    one_function_twice_in_a_session()
    two_backward_passes_in_a_session()
    dropped_functions()
    more_names_than_are_counted()


def test_a_graph_pairs_the_calls_that_the_program_means():
    jobs.run(in_graphs)


def eagerly(name):
    loss = functools.partial(loss_in_the_ranks_own_order, name=name)
    gradients_of(loss, lambda function: function)


@pytest.mark.parametrize("name", [None, "same"])
def test_eager_backward_passes_in_different_orders_end_in_an_error(name):
    program = jobs.Program(eagerly, name)
    command = [jobs.BPS, "run", "-np", 2, *program.command]
    first, second = (f'"{name or "unnamed"}.grad{number}"' for number in ("", "@1"))
    with jobs.Process(command, {"BYTEPS_STALL_TIMEOUT": 5}) as job:
        jobs.all_fail_with([job], "StallError", first, second, seconds=200)
