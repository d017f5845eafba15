"""fanfold.jax.all_reduce, and the callback that the error for a traced array advises."""

import json
import re
import subprocess
import sys

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest

import fanfold.jax
from harness.checks import invalid
from harness.rounds import begin
from harness.server import PATIENCE, ROOT, environment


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


def test_calls_keep_their_order_under_jit_scan_and_cond(server, join):
    plain, traced = join([server.tcp] * 2, timeout=10)

    def total(x):
        return fanfold.jax.all_reduce(traced, x)

    @jax.jit
    def step(x):
        total(100 * x)  # Only the other rank uses this one.
        x, _ = jax.lax.scan(lambda x, _: (total(x), None), x, length=3)
        return jax.lax.cond(x[0] > 0, total, jnp.negative, x)

    other = begin(lambda: [plain.all_reduce(np.float32([x])).item() for x in (7, 1, 2, 3, 4)])
    assert step(jnp.float32([1])).item() == 11
    assert other.result(PATIENCE) == [107, 2, 4, 7, 11]


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_pytree_keeps_its_structure_and_pairs_with_a_plain_rank(server, join, transform):
    plain, traced = join([server.tcp] * 2)
    tree = {
        "z": [jnp.ones(2, jnp.bfloat16), (1.0, 2.0)],
        "a": {"none": None, "count": jnp.int32(4)},
    }
    same = jax.tree.map(jnp.asarray, tree)
    other = plain.all_reduce(jax.tree.map(lambda x: 5 * x, same), "mean", wait=False)
    mean = transform(lambda t, w: fanfold.jax.all_reduce(traced, t, "mean", weight=w))(tree, 3.0)
    assert jax.tree.structure(mean) == jax.tree.structure(tree)
    for leaves in zip(*map(jax.tree.leaves, (mean, other.result(PATIENCE), same)), strict=True):
        ours, theirs, given = leaves
        assert isinstance(ours, jax.Array) and ours.dtype == given.dtype
        assert (ours == 2 * given).all() and (theirs == ours).all()


def test_an_elastic_key_may_be_traced_or_wider_than_jaxs_integers(client):
    with client.join("job", world_size=1, min_workers=1) as job:
        keyed = jax.jit(lambda x, key: fanfold.jax.all_reduce(job, x, key=key))
        assert [keyed(x, key).item() for x, key in [(1.0, 0), (2.0, 1), (3.0, 0)]] == [1, 2, 1]
        assert jax.jit(lambda x: fanfold.jax.all_reduce(job, x, key=1 << 40))(4.0) == 4


def test_a_failed_round_is_raised_with_its_message(server, job_name):
    """A failed effect spoils its thread's later ones, so this takes a process of its own."""
    script = f"""
import jax, fanfold, fanfold.jax
job = fanfold.connect().join("{job_name}", rank=0, world_size=2)
print(jax.jit(lambda x: fanfold.jax.all_reduce(job, x, timeout=0.01))(1.0))
"""
    env = environment(FANFOLD_TARGET=server.tcp)
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=env, timeout=120
    )
    assert done.returncode != 0 and "timed out waiting for rank 1" in done.stderr


def test_the_manuals_script_learns_the_same_weights_on_each_rank(start_server):
    section = (ROOT / "docs/pytorch.md").read_text().partition("\n## JAX")[2]
    script = (
        re.search(r"```python\n(.*?)```", section, re.DOTALL)[1] + "print(params['w'].tolist())"
    )
    env = environment(FANFOLD_TARGET=start_server().tcp, WORLD_SIZE="2")
    runs = [
        begin(
            subprocess.check_output,
            [sys.executable, "-c", script],
            env=env | {"RANK": str(rank)},
            timeout=120,
        )
        for rank in range(2)
    ]
    first, second = (json.loads(run.result()) for run in runs)
    assert first == second
    np.testing.assert_allclose(first, np.ones(4), atol=0.01)
