"""Limits, deadlines, batching and fairness."""

import concurrent.futures

import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, assert_same, refused, sample
from harness.server import wait_until

MIB = 1 << 20

# With this flag, requests stay in the queue until their batch is full.
HOLD = "--max-batch-delay=1h"


def test_the_memory_limit_refuses_from_the_header_alone(start_server, connect):
    server = start_server("--memory-limit=32MiB")
    with raw.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(33 * MIB))
        stream.expect(1, Code.RESOURCE_EXHAUSTED, "--memory-limit")
        stream.assert_open()
    for target in server.targets:
        client = connect(target)
        terabytes = np.broadcast_to(np.float32(1), (10**6, 10**6))
        with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
            client.run("sum", terabytes)
        assert client.run("sum", terabytes[:5]) == 5e6
    server.assert_peak_under((32 + 150) * MIB)


def test_a_full_queue_names_its_flag_and_empties_by_deadline_and_cancel(start_server):
    server = start_server(HOLD, "--max-queue-size=2")
    with raw.Stream(server.tcp) as stream:
        for tag in (1, 2, 3):
            stream.call(tag, raw.small_request())
        stream.expect(3, Code.RESOURCE_EXHAUSTED, "--max-queue-size")
        stream.send(cancel=[1])
        stream.expect(1, Code.CANCELLED)
        stream.call(4, raw.small_request(), timeout_micros=1000)
        stream.expect(4, Code.DEADLINE_EXCEEDED)
        assert server.metric("fanfold_queue_depth") == 1
    wait_until(lambda: server.metric("fanfold_queue_depth") == 0)
    assert server.metric("fanfold_batch_size_count") == 0


def test_an_expired_unary_call_leaves_the_queue(start_server):
    server = start_server(HOLD)
    with raw.channel(server.tcp) as channel:
        run = channel.unary_unary("/fanfold.v1.Runtime/Run")
        future = run.future(raw.small_request().SerializeToString(), timeout=0.2)
        assert future.code() == Code.DEADLINE_EXCEEDED
        wait_until(lambda: server.metric("fanfold_queue_depth") == 0)


def test_a_batch_gives_each_request_its_own_bits_and_status(start_server):
    def requests():
        for seed in range(8):
            x = raw.tensor("x", sample((300, 20), "f8", seed))
            yield raw.one_op("sum", x, attributes=[pb.Attribute(name="axes", ints=[0])])
        for divisor in range(8):
            yield raw.one_op(
                "div", raw.tensor("x", np.int32(99)), raw.tensor("d", np.int32(divisor))
            )

    def replies(*flags):
        with raw.Stream(start_server(*flags).tcp) as stream:
            for tag, request in enumerate(requests()):
                stream.call(tag, request)
            return sorted((stream.reply() for _ in range(16)), key=lambda reply: reply.tag)

    together, alone = replies(HOLD, "--max-batch-size=8"), replies("--max-batch-size=1")
    assert [reply.code for reply in together] == [0] * 8 + [3] + [0] * 7
    assert {reply.run.batch_size for reply in together if not reply.code} == {8}
    assert {reply.run.batch_size for reply in alone if not reply.code} == {1}
    assert [list(r.run.outputs) for r in together] == [list(r.run.outputs) for r in alone]


def test_every_transport_and_thread_count_gives_the_same_bits(start_server, connect):
    x, s, g = sample((999, 257), "f8"), sample(257, "f8", 1), sample((999, 257), "f8", 2)
    outcomes = []
    for threads in (1, 7):
        server = start_server(f"--threads={threads}")
        tcp, unix = connect(server.tcp), connect(server.unix)
        offset = unix.shared_empty(x.size + 1, "float64")[1:].reshape(x.shape)
        offset[:] = x
        for client, operand in [(tcp, x), (unix, x), (unix, offset), (tcp, tcp.put("x", x))]:
            outcomes.append(client.grad("div", operand, s, upstream=g))

        request = raw.one_op("div", raw.tensor("x", x), raw.tensor("s", s))
        request.inputs.append(raw.tensor("g", g))
        request.program.nodes.add(op="grad", inputs=["y", "g", "x", "s"], outputs=["dx", "ds"])
        request.program.outputs[:] = ["dx", "ds"]
        outcomes.append([raw.to_array(t) for t in raw.run(server.tcp, request).outputs])

    np.testing.assert_allclose(outcomes[0][1], (-g * x / s**2).sum(0), rtol=1e-9)
    for dx, ds in outcomes[1:]:
        assert_same(dx, outcomes[0][0])
        assert_same(ds, outcomes[0][1])


@pytest.mark.parametrize("threads", [1, 2])
def test_small_requests_overtake_a_long_kernel_and_cancel_ends_it(start_server, connect, threads):
    server = start_server(f"--threads={threads}")
    client, other = connect(server.tcp), connect(server.unix)
    p = fanfold.Program()
    p.output(y=p.sum(p.input("a") ** p.input("b")))
    column = np.full((1 << 17, 1), 1.5)
    idle = server.cpu_seconds()
    long = client.submit(p, inputs={"a": column, "b": column.T})  # Minutes of work.
    wait_until(lambda: long.done() or server.cpu_seconds() > idle + 0.1)
    for i in range(20):
        assert client.run("neg", np.float32(i), timeout=30) == -i
        assert other.run("neg", np.float32(i), timeout=30) == -i
    assert long.cancel()
    wait_until(lambda: server.metric("fanfold_requests_total", code="CANCELLED") == 1)


def test_a_small_request_overtakes_a_long_upload(client):
    large = client.submit("max", np.broadcast_to(np.int8(1), (1 << 10, 1 << 20)))
    assert client.run("max", np.ones(MIB, "i1")) == 1
    assert large.cancel()


def test_overload_stays_within_the_limit_and_what_is_accepted_is_right(start_server, connect):
    limit = 48 * MIB
    server = start_server(f"--memory-limit={limit}")
    column, row = sample((2048, 1)), sample((1, 1024), seed=1)
    expected = column * row

    def flood(client):
        futures = [client.submit("mul", column, row) for _ in range(40)]
        for future in futures:
            if error := future.exception():
                assert error.code == Code.RESOURCE_EXHAUSTED and "--" in error.message
            else:
                assert np.array_equal(future.result(), expected)
        return sum(future.exception() is None for future in futures)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        accepted = sum(threads.map(flood, [connect(server.tcp) for _ in range(6)]))
    assert accepted > 0
    server.assert_peak_under(limit + 150 * MIB)


def test_a_tensor_over_2_gib_goes_there_and_back(start_server, connect):
    client = connect(start_server("--memory-limit=3GiB").tcp)
    row = np.arange((1 << 21) + 1021).astype("u1")
    # Row i starts at element i of `row`, so no two neighbours are equal and the whole takes 2 MiB.
    x = np.lib.stride_tricks.sliding_window_view(row, (1 << 21) - 3)
    assert x.nbytes > 2 << 30
    w = client.put("w", x)
    assert_same(client.run("gather_nd", w, [len(x) - 1]), x[-1])
    back = client.get(w)
    assert back.shape == x.shape and all(map(np.array_equal, back, x))
