"""run, grad, submit, out= and info."""

import concurrent.futures
import pickle
import queue
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fanfold
from harness.checks import Code, assert_same, invalid, refused, sample

SHAPES = [(4, 8), (700, 1024)]


def test_attributes_in_the_forms_that_users_have_them(client):
    x = sample((2, 3, 4), "int32")
    for shape in ([3, 4], (3, 4), torch.Size([3, 4]), np.array([3, 4]), [np.int8(3), 4]):
        assert_same(client.run("sum_to", x, shape=shape), x.sum(0, dtype="int32"))
    for axes in (-1, np.int64(2), [2], range(2, 3)):
        y = client.run("max", x, axes=axes, keepdims=np.True_)
        assert_same(y, x.max(2, keepdims=True))
    assert_same(client.run("max", x, axes=None), x.max())
    assert_same(client.run("max", x, axes=[]), x)
    for dtype in ("Float16", np.float16, np.dtype("f2"), torch.float16, jnp.float16):
        assert_same(client.run("CAST", x, dtype=dtype), x.astype("f2"))
    assert_same(client.run("add", x, 1, activation="relu"), np.maximum(x + 1, 0))


@pytest.mark.parametrize("shape", [[1.5], [2**63], {1}, [[1]], object()])
def test_an_attribute_that_cannot_be_sent_is_named(client, shape):
    with invalid("attribute shape"):
        client.run("reshape", 1, shape=shape)


def test_an_op_with_two_results_gives_a_tuple(client):
    r0, r1 = client.run("broadcast_gradient_args", [2, 1, 5], [3, 1])
    assert_same(r0, np.int64([1]))
    assert_same(r1, np.int64([0, 2]))


@pytest.mark.parametrize("shape", SHAPES)
def test_grad_gives_each_operands_gradient(each_client, shape):
    x, s, g = sample(shape, "f8"), sample(shape[1], "f8", 1), sample(shape, "f8", 2)
    dx, ds = each_client.grad("mul", x, s, upstream=g)
    assert_same(dx, g * s)
    np.testing.assert_allclose(ds, (g * x).sum(0), atol=1e-8)


def test_grad_has_none_where_there_is_no_gradient_and_ones_for_upstream(client):
    dc, dx, dy = client.grad("where", np.array([True, False]), np.float32([1, 2]), np.float32(3))
    assert dc is None
    assert_same(dx, np.float32([1, 0]))
    assert_same(dy, np.float32(1))
    with invalid("does not exist"):
        client.grad("neg", np.int32([1]), out=(np.zeros(1, "i4"),))


@pytest.mark.parametrize("shape", SHAPES)
def test_out_receives_the_result_and_may_overlap_an_input(each_client, shape):
    x = sample(shape)
    expected = x + x[0]
    assert each_client.run("add", x, x[0], out=x) is x
    assert_same(x, expected)

    out = torch.empty(shape, dtype=torch.bfloat16)
    assert each_client.run("cast", x, dtype="bfloat16", out=out) is out
    assert torch.equal(out, torch.from_numpy(x).bfloat16())

    dx = np.empty_like(x)
    first, second = each_client.grad("sub", x, x, upstream=x, out=(dx, None))
    assert first is dx
    assert_same(dx, x)
    assert_same(second, -x)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_out_that_does_not_match_is_refused_and_left_alone(each_client, shape):
    for out in (np.zeros(shape, "f8"), np.zeros(shape[::-1], "f4")):
        with invalid("float32", str(shape[1])):
            each_client.run("neg", sample(shape), out=out)
        assert not out.any()
    assert_same(each_client.run("neg", sample(shape)), -sample(shape))


def test_an_out_that_cannot_be_written_is_refused(client):
    x = sample((4, 4))
    for out, word in [
        (np.empty_like(x).T, "contiguous"),
        (np.broadcast_to(x, x.shape), "read-only"),
        (jnp.asarray(x), "read-only"),
        (x.astype(">f4"), "little-endian"),
        ((x, x), "1 entries"),
    ]:
        with invalid(word):
            client.run("neg", x, out=out)
    with invalid("overlaps"):
        client.grad("add", x[:2], x[:2], out=(x[:2], x[1:3]))


def test_results_keep_their_values_while_buffers_are_reused(each_client):
    x = np.zeros(1 << 18, "f4")
    # Only a view is kept of each, and more of them than a pool has blocks.
    kept = [each_client.run("add", x, i)[1::2] for i in range(80)]
    assert [(view.min(), view.max()) for view in kept] == [(i, i) for i in range(80)]


def test_a_dropped_results_buffer_serves_the_next(each_client):
    x = np.zeros(1 << 20, "f4")
    addresses = {each_client.run("neg", x).ctypes.data for _ in range(20)}
    assert len(addresses) <= 3


def test_submitted_calls_of_all_sizes_each_get_their_own_outcome(each_client):
    sizes = [1, 100, 50_000, 600_000]
    futures = {}
    for i in range(200):
        x = np.full(sizes[i % 4], i, "int32")
        futures[each_client.submit("floor_div", x, i % 7)] = i
    for future in concurrent.futures.as_completed(futures):
        i = futures[future]
        if i % 7:
            assert_same(future.result(), np.full(sizes[i % 4], i // (i % 7), "int32"))
        else:
            assert future.exception().code == Code.INVALID_ARGUMENT


def test_a_finished_future_does_not_keep_its_operands(client):
    x = np.ones(4, "f4")
    reference = weakref.ref(x)
    future = client.submit("neg", x)
    future.result()
    client.run("neg", 1)
    del x
    assert reference() is None


def test_threads_share_a_client(each_client):
    def work(seed):
        for size in (3, 40_000, 400_000) * 5:
            x = sample(size, seed=seed)
            assert_same(each_client.run("add", x, seed), x + seed)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_a_callback_may_submit_but_is_told_not_to_wait(start_server, connect):
    server = start_server()
    client = connect(server.tcp)
    outcomes = queue.SimpleQueue()

    def callback(future):
        outcomes.put(client.submit("neg", future.result()))
        try:
            client.run("neg", 1)
        except fanfold.Error as error:
            outcomes.put(error)

    with server.paused():
        client.submit("neg", 5).add_done_callback(callback)
    assert outcomes.get(timeout=60).result() == 5
    assert "callback" in outcomes.get(timeout=60).message


def test_a_list_too_long_for_a_message_fails_alone(client):
    with refused(Code.RESOURCE_EXHAUSTED, "as arrays"):
        client.run("sum", [0.5] * 2_200_000)
    assert client.run("sum", [0.5] * 1_000_000) == 500_000


def test_errors_survive_pickling(client):
    error = client.submit("nonesuch", 1).exception()
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.code, str(copy)) == (Code.INVALID_ARGUMENT, str(error))
    assert "nonesuch" in str(error)


def test_info_describes_the_server(client):
    info = client.info()
    assert info.version == fanfold.__version__
    assert info.threads >= 1 and "stream" in info.features and "bfloat16" in info.dtypes
    assert info.ops["add"].attributes == ("activation",)
    assert info.limits.max_rank == 64
