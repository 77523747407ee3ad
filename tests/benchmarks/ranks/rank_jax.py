"""One rank that trains an MLP with JAX and optax, in one compiled step."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import measure, timed

import byteps_like.jax as bps


class Library:
    def __init__(self, wrap, work):
        bps.init()
        self.rank, self.barrier, self.wrap = bps.rank(), bps.barrier, wrap


def _loss(params, values):
    for weight, bias in params:
        values = jnp.tanh(values @ weight + bias)
    return jnp.square(values).mean()


def steps(library, case, iterations):
    """A wrapped optimizer also checks that the ranks have the same weights."""
    same, own = np.random.default_rng(0), np.random.default_rng(1 + library.rank)
    params = [
        (jnp.asarray(same.normal(size=shape) / shape[0] ** 0.5, jnp.float32), jnp.zeros(shape[1]))
        for shape in itertools.pairwise(case["widths"])
    ]
    optimizer = library.wrap(optax.sgd(0.1))
    state = [params, optimizer.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, optimizer_state, inputs):
        gradients = jax.grad(_loss)(params, inputs)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    def train():
        inputs = own.normal(size=(case["batch"], case["widths"][0]))
        state[:] = jax.block_until_ready(step(*state, inputs))

    for _ in range(iterations):
        yield timed(library, train)


if __name__ == "__main__":
    wrappers = {"ours": bps.DistributedOptimizer, "unwrapped": lambda optimizer: optimizer}
    libraries = {name: functools.partial(Library, wrap) for name, wrap in wrappers.items()}
    measure(libraries, {"steps": steps})
