"""A reply counts against the memory limit until it has been sent."""

import collections
import itertools

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import hogs, raw
from harness.checks import Code, assert_same
from harness.server import wait_until

MIB = 1 << 20
LIMIT = 128 * MIB


def filled(count, dtype, **fields):
    attributes = [pb.Attribute(name="shape", ints=[count])]
    return raw.one_op("fill", raw.tensor("x", np.ones((), dtype)), attributes=attributes, **fields)


def long_names():
    """Its explanation takes several MiB."""
    names = [f"{i:0>400}" for i in range(2001)]
    nodes = [pb.Node(op="neg", inputs=[a], outputs=[b]) for a, b in itertools.pairwise(names)]
    program = pb.Program(nodes=nodes, outputs=names[-1:])
    return pb.RunRequest(program=program, inputs=[raw.tensor(names[0], np.ones(9, "f4"))])


LARGE_REPLIES = {
    "Get": lambda: ("Get", pb.GetRequest(name="w")),
    "Run": lambda: ("Run", filled(15 * MIB, "i1")),
    "Run as lists": lambda: ("Run", filled(3 * MIB // 2, "f2", encoding="ENCODING_LIST")),
    "Explain": lambda: ("Explain", long_names()),
}


def outcome(call):
    try:
        next(call)
    except grpc.RpcError as error:
        assert "--memory-limit" in error.details()
        return error.code()
    return Code.OK


@pytest.mark.parametrize("kind", LARGE_REPLIES)
def test_unread_unary_replies_are_counted_and_then_refused(start_server, connect, kind):
    server = start_server(f"--memory-limit={LIMIT}")
    bystander, w = connect(server.tcp), np.arange(15 * MIB).astype("i1")
    bystander.put("w", w)
    held = server.metric("fanfold_memory_bytes")
    method, request = LARGE_REPLIES[kind]()

    def wait_for_answer(made):  # Otherwise large requests would gather in gRPC's buffers.
        wait_until(lambda: server.metric("fanfold_requests_total", method=method) == made)

    with hogs.unread_calls(server.tcp, method, request, 120, wait_for_answer) as calls:
        assert server.metric("fanfold_memory_bytes") > held + LIMIT // 4
        server.assert_peak_under(LIMIT + 150 * MIB)
        assert_same(bystander.get("w"), w)
        assert_same(bystander.run("neg", w[: 4 * MIB]), -w[: 4 * MIB])
        response = raw.unary(
            server.tcp, "/fanfold.v1.Runtime/Run", filled(MIB, "i1").SerializeToString()
        )
        assert len(response) > MIB

        outcomes = collections.Counter(map(outcome, calls))
        assert set(outcomes) == {Code.OK, Code.RESOURCE_EXHAUSTED}
    wait_until(lambda: server.metric("fanfold_memory_bytes") == held)


def test_what_replies_held_is_reused_when_tensors_take_their_room(start_server, connect):
    limit = 4 * LIMIT
    server = start_server(f"--memory-limit={limit}")
    client = connect(server.tcp)
    client.put("w", np.ones(15 * MIB, "i1"))
    with hogs.unread_calls(server.tcp, "Get", pb.GetRequest(name="w"), 30):
        wait_until(lambda: server.metric("fanfold_requests_total", method="Get") == 30)
    wait_until(lambda: server.metric("fanfold_memory_bytes") < 16 * MIB)
    client.put("rest", np.ones(limit - 32 * MIB, "i1"))
    server.assert_peak_under(limit + 150 * MIB)


def test_what_programs_held_is_given_back_before_tensors_take_their_room(start_server, connect):
    limit = 4 * LIMIT
    server = start_server(f"--memory-limit={limit}")
    client, request = connect(server.tcp), long_names()
    request.inputs[0].chunked = True  # Each request waits for an upload that never comes.
    with raw.Stream(server.tcp) as stream:
        for tag in range(120):
            stream.call(tag, request)
            stream.assert_open()
        assert server.metric("fanfold_memory_bytes") > 200 * MIB
        client.put("keeps the heap from shrinking", np.ones(60_000, "i1"))
    wait_until(lambda: server.metric("fanfold_memory_bytes") < MIB)
    client.put("all", np.ones(limit - 16 * MIB, "i1"))
    server.assert_peak_under(limit + 150 * MIB)


def test_unread_lists_on_many_streams_are_counted(start_server):
    server = start_server(f"--memory-limit={LIMIT}")
    streams = [raw.Stream(server.tcp) for _ in range(30)]
    for stream in streams:
        stream.call(1, filled(MIB, "f2", encoding="ENCODING_LIST"))
    wait_until(lambda: server.metric("fanfold_requests_total", method="Run") == len(streams))
    assert server.metric("fanfold_refusals_total", reason="memory") > 0
    server.assert_peak_under(LIMIT + 150 * MIB)
    for stream in streams:
        stream.cut()
    wait_until(lambda: server.metric("fanfold_memory_bytes") == 0)


def test_an_idle_stream_keeps_nothing_of_its_last_request(start_server):
    server = start_server(f"--memory-limit={LIMIT}")
    request = raw.one_op("max", raw.tensor("x", np.ones(12 * MIB, "i1")))
    streams = [raw.Stream(server.tcp) for _ in range(30)]
    for stream in streams:
        stream.call(1, request)
        stream.expect(1)
    server.assert_peak_under(LIMIT + 150 * MIB)
    for stream in streams:
        stream.cut()


def test_a_reply_with_no_room_is_refused_before_its_update(start_server, connect):
    server = start_server("--memory-limit=8MiB")
    client = connect(server.tcp)
    version = client.put("w", np.zeros(MIB, "i1")).version
    request = raw.one_op(
        "assign_add",
        pb.Tensor(name="w", resident="w"),
        pb.Tensor(name="n", ints=[1]),
        encoding="ENCODING_LIST",
    )
    with pytest.raises(grpc.RpcError) as caught:
        raw.run(server.tcp, request)
    assert caught.value.code() == Code.RESOURCE_EXHAUSTED
    assert "the reply" in caught.value.details()
    assert client.list()[0].version == version and not client.get("w").any()


def test_long_names_are_listed_in_small_pages(start_server, connect):
    server = start_server()
    client, names = connect(server.tcp), [f"{i:0>1000}" for i in range(300)]
    for name in names:
        client.put(name, 1)
    assert len(raw.unary(server.tcp, "/fanfold.v1.Runtime/List", b"")) < 20_000
    assert [w.name for w in client.list()] == names
