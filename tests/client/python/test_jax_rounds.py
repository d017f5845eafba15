"""What the error for a traced array advises is safe under jax.jit."""

import re

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from harness.checks import invalid
from harness.rounds import begin
from harness.server import PATIENCE


def test_following_the_advice_keeps_the_rounds_paired(server, client, join):
    plain, traced = join([server.tcp] * 2, timeout=10)
    with invalid("traced") as caught:
        jax.jit(lambda x: client.run("neg", x))(jnp.ones(1))
    name, ordered = re.search(
        r" (jax[\w.]+)(\(\.\.\., ordered=True\))?", caught.value.message
    ).groups()
    callback, options = eval(name), {"ordered": True} if ordered else {}

    def all_reduce(x):
        return callback(traced.all_reduce, jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options)

    @jax.jit
    def step(loss, gradient):
        all_reduce(loss)  # Only the other rank logs the loss.
        return all_reduce(gradient)

    other = begin(lambda: [plain.all_reduce(np.float32([x])).item() for x in (100, 1)])
    assert step(jnp.float32([100]), jnp.float32([1])).item() == 2
    assert other.result(PATIENCE) == [200, 2]
