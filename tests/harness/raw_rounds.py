"""The Rounds service with no client in between."""

import collections
import contextlib
import itertools
import math

import grpc
import numpy as np

from fanfold._protocol import pb
from harness import compression, raw
from harness.checks import Code
from harness.server import wait_until

Kind = pb.Contribution.Kind


def listed(target, name):
    """What ListJobs says of a job in the default namespace, or None."""
    jobs = pb.ListJobsResponse.FromString(
        raw.unary(target, "/fanfold.v1.Rounds/ListJobs", b"")
    ).jobs
    return next((job for job in jobs if job.name == name), None)


def wait_for_arrivals(target, name, ranks):
    """Until exactly these ranks are in an open round."""
    wait_until(lambda: ranks in [list(r.arrived) for r in listed(target, name).open_rounds])


def wait_for_workers(target, name, ranks):
    """Until exactly these ranks are connected."""

    def connected():
        job = listed(target, name)
        return [worker.rank for worker in job.workers if worker.connected] if job else []

    wait_until(lambda: connected() == ranks)


def chunked(shape, dtype="float32", name=""):
    return pb.Tensor(name=name, dtype=dtype, shape=shape, chunked=True)


def format_of(tensor):
    """How a result's tensor is compressed, such as "int8", or None."""
    return compression.FORMATS[tensor.compression - 1] if tensor.compression else None


def byte_count(tensor):
    count = math.prod(tensor.shape)
    if how := format_of(tensor):
        return compression.encoded_size(how, count)
    return count * np.dtype(tensor.dtype).itemsize


class Worker(raw.Stream):
    """A Rounds.Join stream that sends a JoinRequest of these fields. It reads only when asked."""

    METHOD, REQUEST, RESPONSE = "/fanfold.v1.Rounds/Join", pb.WorkerMessage, pb.JobMessage

    def __init__(self, target, **join):
        super().__init__(target)
        self.credit = 0
        self.accepted = set()
        self.joined = None
        self._results = {}
        self._chunks = collections.defaultdict(bytearray)
        if join:
            self.send(join=pb.JoinRequest(**join))

    def read_until(self, condition):
        while not condition():
            message = next(self.messages)
            self.joined = message.joined if message.HasField("joined") else self.joined
            self.credit += message.credit_bytes
            self.accepted.update(message.accepted)
            self._results |= {result.tag: result for result in message.results}
            self._chunks[message.chunk_tag] += message.chunk
        return self

    def admitted(self):
        return self.read_until(lambda: self.joined is not None)

    def contribute(self, tag, *tensors, kind=Kind.KIND_ALL_REDUCE, **fields):
        self.send(contributions=[pb.Contribution(tag=tag, kind=kind, tensors=tensors, **fields)])

    def upload(self, tag, data, sizes):
        """Sends `data` in chunks of these sizes, under credit or once it is accepted."""
        start = 0
        for size in sizes:
            if not (chunk := data[start : start + size]):
                return
            self.read_until(lambda c=chunk: tag in self.accepted or self.credit >= len(c))
            self.credit -= len(chunk)
            self.send(chunk_tag=tag, chunk=chunk)
            start += size

    def give(self, tag, arrays, how=None, sizes=None, encoded=None, **fields):
        """Contributes a dict of arrays, compressed `how`: raw, or else in chunks of these sizes.

        `encoded` has the bytes to send in the place of some arrays' own.
        """
        payloads = {
            name: compression.encode(how, x)
            if how and compression.applies(how, x) and name not in fields.get("average", ())
            else x.tobytes()
            for name, x in arrays.items()
        } | (encoded or {})
        tensors = [
            raw.tensor(name, x, **({"chunked": True} if sizes else {"raw": payloads[name]}))
            for name, x in arrays.items()
        ]
        self.contribute(tag, *tensors, compression=how and f"COMPRESSION_{how.upper()}", **fields)
        if sizes:
            self.upload(tag, b"".join(payloads.values()), itertools.cycle(sizes))

    def result(self, tag, code=Code.OK):
        """The RoundResult, with any chunks put into its tensors' `raw`."""
        result = self.read_until(lambda: tag in self._results)._results.pop(tag)
        assert result.code == code.value[0], result.message
        for tensor in (tensor for tensor in result.tensors if tensor.chunked):
            tensor.raw = self.download(tag, byte_count(tensor))
        return result

    def download(self, tag, size):
        """The next bytes of a result's chunks."""
        chunks = self._chunks[tag]
        self.read_until(lambda: len(chunks) >= size)
        data, chunks[:size] = bytes(chunks[:size]), b""
        return data

    def ending(self):
        """Reads to the end of the stream, and returns its code and message."""
        with contextlib.suppress(grpc.RpcError, StopIteration):
            self.read_until(lambda: False)
        return self.messages.code(), self.messages.details()
