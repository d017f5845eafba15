"""One worker's stream to one server, from joining to its end."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from fanfold._calls.call_stream import ServiceThread
from fanfold._calls.decode import fill
from fanfold._errors import Error, as_lost, from_rpc
from fanfold._protocol import parse_frame, pb
from fanfold._rounds.server_shard import ServerShard
from fanfold._rounds.shard_queue import ShardQueue
from fanfold._transport.channel_factory import greet, no_answer, open_channel
from fanfold._transport.credentials import Credentials


class JobStream:
    """It has its own connection, so a round never queues behind the client's other calls."""

    def __init__(
        self,
        target: str,
        credentials: Credentials,
        join: Any,
        timeout: float,
        on_end: Callable[["JobStream"], object],
        on_warning: Callable[[str], object] = lambda warning: None,
    ) -> None:
        """Joins within `timeout`, or raises. `on_end` runs once `error` is set."""
        self.target = target
        self.error: Error | None = None
        self.joined: Any = None  # The JoinResponse.
        self._on_end = on_end
        self._on_warning = on_warning
        self._lock = threading.Lock()  # Held while writing to a part's memory.
        self._parts: dict[int, ServerShard] = {}
        self._answered = threading.Event()
        self._sender = ShardQueue(join)
        self._channel = open_channel(target, credentials)
        try:
            if "rounds" not in greet(self._channel, target, credentials, timeout).features:
                raise Error(grpc.StatusCode.UNIMPLEMENTED, f"{target} does not serve rounds")
            stub: Any = self._channel.stream_stream("/fanfold.v1.Rounds/Join")
            self._call = stub(self._sender.frames(), metadata=credentials.metadata)
            self._reader = ServiceThread(target=self._read, name="fanfold-rounds", daemon=True)
            self._reader.start()
            self._answered.wait(timeout)
            if self.joined is None:
                raise self.error or no_answer(target, timeout)
        except BaseException as failure:
            self._sender.close()
            self._channel.close()
            if isinstance(failure, Error) and failure is not self.error:
                timed_out = failure.code is grpc.StatusCode.DEADLINE_EXCEEDED
                raise (no_answer(target, timeout) if timed_out else as_lost(failure)) from None
            raise

    def send(self, part: ServerShard) -> bool:
        """False, with nothing sent, if the stream has ended."""
        with self._lock:
            if self.error:
                return False
            self._parts[part.tag] = part
        self._sender.send(part)
        return True

    def forget(self, tag: int) -> None:
        """Once this returns, nothing more is written to the part's memory."""
        with self._lock:
            self._parts.pop(tag, None)

    def first_unanswered(self) -> int | None:
        with self._lock:
            return min(self._parts, default=None)

    def close(self, failure: str = "") -> None:
        """Leaves the job, and drops what has not been sent. Results still arrive."""
        self._sender.close(failure)

    def cancel(self) -> None:
        """Ends the stream as if it were lost."""
        self._call.cancel()

    def wait(self, timeout: float) -> None:
        self._reader.join(timeout)

    def _read(self) -> None:
        error = Error(grpc.StatusCode.UNAVAILABLE, f"{self.target}: the server ended the stream")
        try:
            for frame in self._call:
                self._on_frame(frame)
        except grpc.RpcError as failure:
            error = as_lost(from_rpc(failure, self.target))
        except Exception as failure:
            error = Error(grpc.StatusCode.INTERNAL, f"{self.target}: bad reply: {failure!r}")
        with self._lock:
            self.error = error
        self._sender.close()
        self._answered.set()
        if self.joined is not None:
            self._on_end(self)
        self._channel.close()

    def _on_frame(self, frame: bytes) -> None:
        message, chunk = parse_frame(pb.JobMessage, frame)
        if self.joined is None and message.HasField("joined"):
            self.joined = message.joined
            self._answered.set()
        for warning in message.warnings:
            self._on_warning(warning)
        if message.credit_bytes:
            self._sender.on_credit(message.credit_bytes)
        for tag in message.accepted:
            if part := self._parts.get(tag):
                self._sender.on_accepted(part)
        for result in message.results:
            self._sender.on_result(result.tag)
            self._advance(result.tag, result, b"")
        if chunk:
            self._advance(message.chunk_tag, None, chunk)

    def _advance(self, tag: int, result: Any, chunk: bytes | memoryview) -> None:
        """Takes a result, or one of the chunks that follow it."""
        with self._lock:
            part = self._parts.get(tag)
            if part is None:
                return
            if result is None:
                self._sender.on_chunk(part, len(chunk))
                fill(part.unfilled, chunk)
            else:
                part.result = result
                part.unfilled.extend(part.place(result))
                for tensor in result.tensors:
                    fill(part.unfilled, tensor.raw)
            if part.unfilled:
                return
            del self._parts[tag]
        part.done(part.result)
