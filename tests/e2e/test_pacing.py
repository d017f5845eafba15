"""The limit on chunk bytes that keeps uploads out of gRPC's buffers, and peers that predate it."""

import concurrent.futures
import queue

import grpc
import pytest

import fanfold
from fanfold._protocol import pb
from harness import raw, tools
from harness.checks import Code, assert_same, sample
from harness.rounds import MIB, begin
from harness.server import PATIENCE

WINDOW = 4 * MIB


@pytest.fixture
def server(start_server):
    return start_server("--memory-limit=256MiB")


def test_the_limit_follows_what_was_read_even_if_it_was_dropped(server):
    with raw.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(300 * MIB))
        stream.expect(1, Code.RESOURCE_EXHAUSTED)
        for count in range(1, 4):
            stream.send(paced=True, chunk_tag=1, chunk=bytes(MIB))
            assert next(stream.messages) == pb.StreamResponse(chunk_limit=count * MIB + WINDOW)
        # So little is not worth a message.
        stream.send(paced=True, chunk_tag=1, chunk=bytes(1000))
        stream.half_close()
        assert list(stream.messages) == []


def test_a_client_that_does_not_ask_gets_no_limit_and_needs_none(server):
    with raw.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(3 * WINDOW))
        for _ in range(3 * WINDOW // MIB):
            stream.send(chunk_tag=1, chunk=b"\x01" * MIB)
        stream.half_close()
        messages = list(stream.messages)
    assert all(message.chunk and not message.chunk_limit for message in messages)
    assert b"".join(message.chunk for message in messages) == b"\xff" * 3 * WINDOW


class Proxy(grpc.GenericRpcHandler):
    """Reads from its one client at once, as gRPC's buffers do, and notes chunks past the limit."""

    def __init__(self, target, old):
        self.upstream = raw.channel(target)
        self.old = old  # Behaves as a server that does not know `paced`.
        self.limit = 0
        self.limit_known = False  # To the client, which has had a reply since the first one.
        self.obedient_chunks = self.early_chunks = 0

    def service(self, details):
        if not details.method.endswith("/Stream"):
            method = self.upstream.unary_unary(details.method)
            return grpc.unary_unary_rpc_method_handler(lambda request, _: method(request))
        return grpc.stream_stream_rpc_method_handler(self._stream)

    def _stream(self, requests, _context):
        backlog = queue.SimpleQueue()
        begin(self._read, requests, backlog)
        method = self.upstream.stream_stream(raw.Stream.METHOD)
        for frame in method(iter(backlog.get, None), timeout=PATIENCE):
            self.limit = pb.StreamResponse.FromString(frame).chunk_limit or self.limit
            yield frame

    def _read(self, requests, backlog):
        sent = 0
        try:
            for frame in requests:
                message = pb.StreamRequest.FromString(frame)
                self.limit_known |= bool(message.calls and self.limit)
                if message.chunk and self.limit_known:
                    self.obedient_chunks += sent < self.limit
                    self.early_chunks += sent >= self.limit
                sent += len(message.chunk)
                message.paced &= not self.old
                backlog.put(message.SerializeToString())
        finally:
            backlog.put(None)


def upload_from_python(target):
    x = sample(8 * WINDOW // 4)
    with fanfold.connect(target) as client:
        for _ in range(2):
            assert_same(client.run("neg", x), -x)


def upload_from_cpp(target):
    flags = ["--op=neg", f"--input={8 * WINDOW // 4}", "--warmup=0s", "--duration=1ms"]
    load = tools.run("fanfold-load", *flags, f"--target={target}")
    assert load.returncode == 0, load.stderr


@pytest.mark.parametrize("upload", [upload_from_python, upload_from_cpp])
@pytest.mark.parametrize("old", [False, True], ids=["limit", "no limit"])
def test_the_clients_keep_to_a_limit_and_need_none(server, upload, old):
    proxy = Proxy(server.tcp, old)
    front = grpc.server(concurrent.futures.ThreadPoolExecutor(4), [proxy])
    port = front.add_insecure_port("127.0.0.1:0")
    front.start()
    try:
        upload(f"127.0.0.1:{port}")
    finally:
        front.stop(None).wait()
        proxy.upstream.close()
    assert proxy.early_chunks == 0
    assert proxy.limit == 0 if old else proxy.obedient_chunks >= 8 * WINDOW // MIB
