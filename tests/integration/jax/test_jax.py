"""The JAX plugin: collectives on pytrees, inside and outside of jit, and optax."""

import functools

import jax
import jax.numpy as jnp
import job_cases
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.jax as bps

X = np.random.default_rng(0).normal(size=(4, 8, 3)).astype(np.float32)


def tree_of(rank):
    """Two small leaves share a bucket, and one leaf is large enough to be summed in place."""
    leaves = {"w": jnp.arange(6.0).reshape(2, 3) + rank, "big": jnp.full(300_000, 1.0 + rank)}
    return [leaves, (jnp.float32(rank), jnp.full(2, rank, jnp.bfloat16), jnp.zeros((0, 2)), None)]


def same(ours, wanted):
    jax.tree.map(functools.partial(assert_array_equal, strict=True), ours, wanted)


def collectives():
    own, trees = tree_of(bps.rank()), [tree_of(rank) for rank in range(2)]
    rows = jnp.arange(6).reshape(3, 2) * (1 + bps.rank())
    for run in (lambda function: function, jax.jit):
        same(run(bps.allreduce)(own), jax.tree.map(lambda a, b: (a + b) / 2, *trees))
        same(run(lambda tree: bps.broadcast(tree, 1))(own), trees[1])
        assert run(lambda: bps.allreduce(bps.rank(), op=bps.Max))() == 1
        same(run(bps.allgather)({"rows": rows})["rows"][::3, 1], jnp.array([1, 2]))
        share = run(functools.partial(bps.reducescatter, op=bps.Sum))(rows)
        same(share, jnp.split(3 * jnp.arange(6).reshape(3, 2), [2])[bps.rank()])
    same(own, tree_of(bps.rank()))
    assert bps.allgather(jnp.ones(1 + bps.rank())).shape == (3,)
    assert bps.allreduce(1 / 3, compression=bps.Compression.fp16) == np.float16(1 / 3)


def order():
    """Calls in a loop, in a branch and outside of jit pair up, though only rank 0 waits early."""

    @jax.jit
    def compiled(x):
        x = jax.lax.fori_loop(0, 3, lambda _, y: bps.allreduce(y, op=bps.Sum), x)
        unused = bps.allreduce(jnp.full(300_000, x))  # noqa: F841
        return jax.lax.cond(x > 0, bps.allreduce, lambda y: y, x + bps.rank())

    first = compiled(1.0 + bps.rank())
    if bps.rank() == 0:
        first.block_until_ready()
    assert bps.allreduce(10.0 * bps.rank()) == 5 and first == 12.5


def train(optimizer, rows, params=None, run=jax.jit):
    @run
    def step(params, state, x):
        gradients = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["w"]) + p["b"] - x[:, 0]) ** 2))(
            params
        )
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = params or {"w": jnp.ones(3), "b": jnp.zeros(())}
    state = optimizer.init(params)
    for batch in X:
        params, state = step(params, state, batch[rows])
    return jax.block_until_ready((params, state))


def training():
    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))
    shard, close = (
        slice(bps.rank(), None, 2),
        functools.partial(assert_allclose, rtol=1e-5, atol=1e-6),
    )
    start = bps.broadcast({"w": jnp.ones(3) + bps.rank(), "b": jnp.zeros(())}, 0)
    wanted = train(plain, slice(None))
    for run in (jax.jit, lambda function: function):
        jax.tree.map(close, train(bps.DistributedOptimizer(plain), shard, start, run), wanted)
    ours, wanted = (
        train(optax.MultiSteps(optimizer, 2), rows)[0]
        for optimizer, rows in ((bps.DistributedOptimizer(plain), shard), (plain, slice(None)))
    )
    jax.tree.map(close, ours, wanted)


def errors():
    rank, sgd = bps.rank(), optax.sgd(0.1)
    for error, text, call in (
        (byteps_like.UsageError, "must be an array", lambda: bps.allreduce({"name": "text"})),
        (byteps_like.UsageError, "random key", lambda: bps.broadcast(jax.random.key(0), 0)),
        (byteps_like.UsageError, "of optax", lambda: bps.DistributedOptimizer(optax.sgd)),
        (
            byteps_like.UsageError,
            "state, params",
            lambda: bps.DistributedOptimizer(sgd).update(1.0, ()),
        ),
        (
            byteps_like.MismatchError,
            "shape",
            lambda: bps.allreduce(jnp.ones([(2, 3), (3, 2)][rank])),
        ),
        (byteps_like.MismatchError, "name", lambda: bps.allreduce({"ab"[rank]: 1.0})),
        (
            byteps_like.MismatchError,
            "number of variables",
            lambda: bps.allreduce([1.0] * (1 + rank)),
        ),
    ):
        with pytest.raises(error, match=text):
            call()

    unlike = {"w": jnp.ones(3) + rank, "b": jnp.zeros(())}
    train(bps.DistributedOptimizer(sgd, ranks_may_differ=True), slice(None), unlike)
    for text, call in (
        (
            "differ in the values of \"\\['w'\\]\"",
            lambda: train(bps.DistributedOptimizer(sgd), slice(None), unlike),
        ),
        ("XLA cannot know", lambda: jax.jit(bps.allgather)(jnp.ones(1 + rank)).block_until_ready()),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match=text):
            call()
        bps.shutdown()
        bps.init()
        assert jax.jit(bps.allreduce)(2.0 * rank) == 1  # The failure is forgotten.


CASES = {case.__name__: case for case in (collectives, order, training, errors)}


def all_cases(run):
    run(CASES)


@pytest.fixture(scope="module")
def results(request):
    return job_cases.Results(request, all_cases)


@pytest.mark.parametrize("case", CASES)
def test_a_case_passes_on_every_rank(results, case):
    assert results[case] == [None, None]
