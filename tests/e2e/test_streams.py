"""The stream's rules, and clients that break them."""

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, refused
from harness.server import wait_until

MIB = 1 << 20


@pytest.fixture
def stream(server):
    with raw.Stream(server.tcp) as stream:
        yield stream


def result(reply):
    return raw.to_array(reply.run.outputs[0]).tolist()


def test_chunks_of_any_size_may_alternate_and_span_tensors(stream):
    a, b = (pb.Tensor(name=name, dtype="int8", shape=[3], chunked=True) for name in "ab")
    stream.call(1, raw.one_op("sub", a, b))
    stream.call(2, raw.chunked_request(2))
    for tag, chunk in [(1, [10]), (2, [7]), (1, [20, 30, 1]), (1, []), (2, [8])]:
        stream.send(chunk_tag=tag, chunk=bytes(chunk))
    assert result(stream.expect(2)) == [-7, -8]
    stream.send(chunk_tag=1, chunk=bytes([2, 3]))
    assert result(stream.expect(1)) == [9, 18, 27]


def test_a_bad_call_fails_alone_in_its_message(stream):
    calls = [pb.Call(tag=tag, run=raw.small_request()) for tag in range(1, 5)]
    calls[1].run.program.nodes[0].op = "nonesuch"
    calls[2].ClearField("run")
    stream.send(calls=calls)
    stream.half_close()
    codes = {reply.tag: reply.code for message in stream.messages for reply in message.replies}
    assert codes == {1: 0, 2: 3, 3: 3, 4: 0}


def test_too_many_bytes_fail_the_call_and_strays_are_dropped(stream):
    stream.call(1, raw.chunked_request(4))
    stream.send(chunk_tag=1, chunk=b"123")
    stream.send(chunk_tag=1, chunk=b"45")
    stream.expect(1, Code.INVALID_ARGUMENT)
    stream.send(chunk_tag=1, chunk=b"6", cancel=[1, 99])
    stream.assert_open()


def test_too_few_bytes_fail_the_call_at_the_half_close(stream):
    stream.call(1, raw.chunked_request(4))
    stream.send(chunk_tag=1, chunk=b"123")
    stream.half_close()
    stream.expect(1, Code.INVALID_ARGUMENT)
    assert list(stream.messages) == []


def test_a_tag_may_be_used_again_but_not_while_in_use(server, stream):
    stream.assert_open()
    stream.assert_open()
    stream.call(1, raw.chunked_request(4))
    stream.call(1, raw.small_request())
    with pytest.raises(grpc.RpcError) as caught:
        list(stream.messages)
    assert caught.value.code() == Code.INVALID_ARGUMENT and "tag" in caught.value.details()
    raw.assert_serving(server.tcp)


@pytest.mark.parametrize("message", [b"\xff\xff\xff", b"\x7a\x7f", b"\x0a\x03\x08"])
def test_a_malformed_message_ends_only_its_stream(server, stream, message):
    stream.send_bytes(message)
    with pytest.raises(grpc.RpcError) as caught:
        list(stream.messages)
    assert caught.value.code() == Code.INVALID_ARGUMENT
    raw.assert_serving(server.tcp)


def test_an_upload_can_expire_or_be_cancelled(stream):
    stream.call(1, raw.chunked_request(4), timeout_micros=1000)
    stream.expect(1, Code.DEADLINE_EXCEEDED)
    stream.call(2, raw.chunked_request(4))
    stream.send(chunk_tag=2, chunk=b"1", cancel=[2])
    stream.expect(2, Code.CANCELLED)
    stream.assert_open()


def test_calls_on_one_name_keep_their_order_behind_an_upload(client, stream):
    space = {"name_space": client.namespace}
    w = pb.Tensor(name="w", resident="w")
    put = pb.PutRequest(tensor=pb.Tensor(name="w", dtype="int8", shape=[1], chunked=True), **space)
    add = raw.one_op("assign_add", w, pb.Tensor(name="x", ints=[1]), **space)
    get = pb.GetRequest(name="w", **space)
    stream.send(calls=[pb.Call(tag=1, put=put), pb.Call(tag=2, run=add), pb.Call(tag=3, get=get)])
    # An update that is dropped while it waits changes nothing.
    stream.call(4, add, timeout_micros=1000)
    stream.expect(4, Code.DEADLINE_EXCEEDED)
    stream.call(5, add)
    stream.send(cancel=[5])
    stream.expect(5, Code.CANCELLED)
    stream.assert_open()

    stream.send(chunk_tag=1, chunk=bytes([40]))
    replies = {reply.tag: reply for reply in (stream.reply() for _ in range(3))}
    assert raw.to_array(replies[3].get.tensor).tolist() == client.get("w").tolist() == [41]


def test_a_stream_cut_mid_tensor_gives_its_memory_back_and_stores_nothing(start_server, connect):
    server = start_server("--memory-limit=64MiB")
    client = connect(server.tcp)
    large = np.zeros(40 * MIB, "i1")
    with raw.Stream(server.tcp) as stream:
        put = pb.PutRequest(tensor=raw.tensor("w", large, chunked=True))
        stream.send(calls=[pb.Call(tag=1, put=put)], chunk_tag=1, chunk=bytes(MIB))
        stream.assert_open()
        with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
            client.run("max", large)
    wait_until(lambda: client.submit("max", large).exception() is None)
    assert client.list() == []


@pytest.mark.parametrize("result_bytes", [32 << 10, 4 * MIB])
def test_a_client_that_never_reads_harms_only_itself(start_server, connect, result_bytes):
    limit = 256 * MIB
    server = start_server(f"--memory-limit={limit}")
    shape = pb.Attribute(name="shape", ints=[result_bytes])
    request = raw.one_op("broadcast_to", raw.tensor("x", np.int8(1)), attributes=[shape])
    count = 4 * limit // result_bytes
    client = connect(server.tcp)
    with raw.Stream(server.tcp) as stream:
        for first in range(0, count, 8):
            stream.send(calls=[pb.Call(tag=tag, run=request) for tag in range(first, first + 8)])
            assert client.run("neg", np.float32(first)) == -first
        assert client.run("max", np.ones(8 * MIB, "i1")) == 1
        server.assert_peak_under(limit + 150 * MIB)
    wait_until(lambda: client.submit("max", np.ones(200 * MIB, "i1")).exception() is None)
