"""The protocol with no client in between, for tests in which a client must misbehave."""

import mmap
import os
import queue
import socket

import grpc
import numpy as np

from fanfold._memory.memfd import SEAL_SHRINK, sealed_memfd
from fanfold._protocol import pb
from harness.checks import Code
from harness.server import PATIENCE


def channel(target):
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    options += [("grpc.http2.bdp_probe", 0), ("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(target, options)


def unary(target, path, request):
    """Sends bytes to a method, and returns bytes."""
    with channel(target) as connection:
        return connection.unary_unary(path)(request, timeout=PATIENCE)


def run(target, request):
    response = unary(target, "/fanfold.v1.Runtime/Run", request.SerializeToString())
    return pb.RunResponse.FromString(response)


def tensor(name, array, **source):
    source = source or {"raw": array.tobytes()}
    return pb.Tensor(name=name, dtype=array.dtype.name, shape=array.shape, **source)


def to_array(message):
    return np.frombuffer(message.raw, message.dtype).reshape(tuple(message.shape))


def one_op(op, *inputs, attributes=(), **fields):
    """A RunRequest whose one node and one output are "y"."""
    node = pb.Node(op=op, inputs=[t.name for t in inputs], outputs=["y"], attributes=attributes)
    return pb.RunRequest(program=pb.Program(nodes=[node], outputs=["y"]), inputs=inputs, **fields)


def small_request():
    """Its result is [-1, -2]."""
    return one_op("neg", tensor("x", np.float32([1, 2])))


def chunked_request(size):
    """Negates `size` bytes that are to follow in chunks."""
    return one_op("neg", pb.Tensor(name="x", dtype="int8", shape=[size], chunked=True))


def assert_serving(target):
    assert to_array(run(target, small_request()).outputs[0]).tolist() == [-1, -2]


class Stream:
    """A Runtime.Stream on a connection of its own. It reads only when asked to."""

    METHOD, REQUEST, RESPONSE = "/fanfold.v1.Runtime/Stream", pb.StreamRequest, pb.StreamResponse

    def __init__(self, target):
        self._channel = channel(target)
        self._outbox = queue.SimpleQueue()
        method = self._channel.stream_stream(
            self.METHOD, response_deserializer=self.RESPONSE.FromString
        )
        self.messages = method(iter(self._outbox.get, None), timeout=2 * PATIENCE)
        self._replies = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut()

    def send_bytes(self, message):
        self._outbox.put(message)

    def send(self, **fields):
        self.send_bytes(self.REQUEST(**fields).SerializeToString())

    def call(self, tag, request, **fields):
        self.send(calls=[pb.Call(tag=tag, run=request, **fields)])

    def half_close(self):
        self._outbox.put(None)

    def cut(self):
        self._channel.close()
        self._outbox.put(None)

    def reply(self):
        """The next reply. Chunks are dropped."""
        while not self._replies:
            self._replies += next(self.messages).replies
        return self._replies.pop(0)

    def expect(self, tag, code=Code.OK, *words):
        reply = self.reply()
        assert (reply.tag, reply.code) == (tag, code.value[0]), reply.message
        for word in words:
            assert word in reply.message
        return reply

    def assert_open(self):
        self.call(1 << 40, small_request())
        assert to_array(self.expect(1 << 40).run.outputs[0]).tolist() == [-1, -2]


class RegionSocket:
    """A connection to PATH.shm."""

    def __init__(self, target):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(target.removeprefix("unix:") + ".shm")

    def ask(self, fds=(), **fields):
        socket.send_fds(self.socket, [pb.RegionRequest(**fields).SerializeToString()], fds)
        return pb.RegionResponse.FromString(self.socket.recv(1 << 16))

    def attach(self, size):
        """A new region's token and mapping."""
        with memfd(size) as file:
            response = self.ask([file.fileno()], attach=True)
            assert response.code == 0, response.message
            return response.region, mmap.mmap(file.fileno(), size)


def memfd(size, seals=SEAL_SHRINK):
    return os.fdopen(sealed_memfd(size, seals), "r+b")
