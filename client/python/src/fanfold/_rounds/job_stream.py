"""One Rounds.Join call: a worker's stream to one server, from dialling until it ends."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import grpc

from fanfold._calls.endpoint import Endpoint
from fanfold._errors import Error, as_lost, stream_ending
from fanfold._protocol import parse_frame, pb, serialize
from fanfold._rounds.server_shard import ServerShard, ShardTarget
from fanfold._rounds.shard_queue import ShardQueue
from fanfold._transport.service_thread import ServiceThread


class StreamListener(Protocol):
    """Gets a stream's events, on the stream's reader thread and with none of its locks held."""

    def on_joined(self, stream: "JobStream", response: Any) -> None:
        """The server has admitted the worker, with this JoinResponse."""

    def warn(self, text: str) -> None:
        """The server has a warning for the user."""

    def on_shard_done(self, stream: "JobStream", shard: ServerShard) -> None:
        """The shard has its RoundResult, and all the bytes of that are in place."""

    def on_stream_ended(self, stream: "JobStream", error: Error) -> None:
        """The last event. It also reports a failure to join."""


class JobStream:
    """Carries a worker's shards to one server, and their results back.

    The stream has its own connection, so a round never queues behind the client's other calls. Its
    reader thread dials and then reads, and gRPC's thread writes. No method blocks but `wait`.
    """

    target: ShardTarget  # Set once the worker has joined.

    def __init__(
        self, endpoint: Endpoint, join: Any, timeout: float, listener: StreamListener
    ) -> None:
        """Starts to dial. `timeout` bounds connecting, and then the answer to the JoinRequest."""
        self.server: int = join.server_index
        self._endpoint = endpoint
        self._listener = listener
        self._first_message = serialize(pb.WorkerMessage, join=join)
        self._strict = not join.min_workers
        self._channel = endpoint.channels.dial()
        self._rpc: Any = None

        self._download_lock = threading.Lock()  # Held while writing to a shard's memory.
        self._shards: dict[int, ServerShard] = {}  # By tag, until done.

        # Held around the queue, and so while reading a shard's memory.
        self._upload_lock = threading.Lock()
        self._queue = ShardQueue(elastic=not self._strict)
        self._last_message: bytes | None = None  # Set by `close`.
        self._writer_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

        self._reader = ServiceThread(
            target=self._run, args=(timeout,), name="fanfold-rounds", daemon=True
        )
        self._reader.start()

    def send(self, shard: ServerShard) -> None:
        self._shards[shard.tag] = shard
        with self._upload_lock:
            self._queue.add(shard)
        self._writer_wakeups.put(None)

    def withdraw(self, tag: int) -> None:
        """Once this returns, the shard's memory is neither read nor written."""
        with self._download_lock:
            if (shard := self._shards.get(tag)) is None:
                return
            shard.drop()
        with self._upload_lock:
            if shard.sent:
                return
            # The protocol cannot take back half an upload, but a server drops it with its stream.
            self._queue.clear()
            self.cancel()

    def unanswered(self) -> list[int]:
        """The tags of the shards that are not done."""
        return list(self._shards)

    def close(self, failure: str) -> None:
        """Drops every shard, tells the server any `failure`, and half-closes the stream."""
        with self._download_lock:
            for shard in list(self._shards.values()):
                shard.drop()
            self._shards.clear()
        self._stop_writing(serialize(pb.WorkerMessage, failure=failure))

    def is_dialling(self) -> bool:
        """Whether the stream has yet to send its JoinRequest."""
        return self._rpc is None

    def cancel(self) -> None:
        """Ends the stream, or the attempt to dial, as if the connection were lost."""
        if self.is_dialling():
            self._channel.close()
        else:
            self._rpc.cancel()

    def wait(self, timeout: float) -> None:
        """Waits for the stream to end."""
        self._reader.join(timeout)

    # gRPC's thread

    def _write(self) -> Iterator[bytes]:
        """Each message holds what was queued while the last one was being written."""
        yield self._first_message
        while True:
            while not self._writer_wakeups.empty():
                self._writer_wakeups.get()
            with self._upload_lock:
                if self._last_message is not None:
                    break
                message = self._queue.next_message() if self._queue.has_message() else b""
            if message:
                yield message
            else:
                self._writer_wakeups.get()
        if self._last_message:
            yield self._last_message

    def _stop_writing(self, last_message: bytes) -> None:
        with self._upload_lock:
            self._queue.clear()
            if self._last_message is None:
                self._last_message = last_message
        self._writer_wakeups.put(None)

    # The reader's thread

    def _run(self, timeout: float) -> None:
        try:
            self._dial_and_join(timeout)
        except Error as failure:
            error = as_lost(Error(failure.code, failure.message))
        except Exception as failure:
            error = stream_ending(failure, self._endpoint.channels.target)
        else:
            error = self._read()
        self._stop_writing(b"")
        self._listener.on_stream_ended(self, error)
        self._channel.close()

    def _dial_and_join(self, timeout: float) -> None:
        channels = self._endpoint.channels
        # A strict job borrows the shared memory of the client's own stream to this server.
        local = self._strict and channels.region_socket_path
        shared = self._endpoint.open_stream().shared if local else None
        try:
            if "rounds" not in channels.ask_info(self._channel, timeout).features:
                message = f"{channels.target} does not serve rounds"
                raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
        except Error as error:
            timed_out = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
            raise (channels.no_answer(timeout) if timed_out else error) from None
        stub: Any = self._channel.stream_stream("/fanfold.v1.Rounds/Join")
        self._rpc = stub(self._write(), metadata=channels.metadata)
        first = pb.JobMessage.FromString(self._read_first_frame(timeout))
        policy = first.joined.policy
        self.target = ShardTarget(shared, policy.max_inline_bytes, policy.max_lead_bytes)
        with self._upload_lock:
            self._queue.set_policy(policy)
        self._on_message(first, b"")
        self._listener.on_joined(self, first.joined)

    def _read_first_frame(self, timeout: float) -> bytes:
        """A deadline on the gRPC call would bound the whole stream, so a timer cancels it."""
        timer = threading.Timer(timeout, self._rpc.cancel)
        timer.daemon = True
        timer.start()
        try:
            return bytes(next(self._rpc))
        except StopIteration:
            raise stream_ending(None, self._endpoint.channels.target) from None
        except grpc.RpcError:
            if self._rpc.cancelled():
                raise self._endpoint.channels.no_answer(timeout) from None
            raise
        finally:
            timer.cancel()

    def _read(self) -> Error:
        """Returns why the stream has ended."""
        try:
            for frame in self._rpc:
                self._on_message(*parse_frame(pb.JobMessage, frame))
        except Exception as failure:
            return stream_ending(failure, self._endpoint.channels.target)
        return stream_ending(None, self._endpoint.channels.target)

    def _on_message(self, message: Any, chunk: bytes | memoryview) -> None:
        for warning in message.warnings:
            self._listener.warn(warning)
        if message.credit_bytes or message.accepted:
            with self._upload_lock:
                self._queue.on_credit(message.credit_bytes)
                for tag in message.accepted:
                    if (shard := self._shards.get(tag)) and not shard.dropped:
                        self._queue.on_accepted(shard)
                self._wake_writer()
        for result in message.results:
            self._on_result(result)
        if chunk:
            self._on_chunk(message.chunk_tag, chunk)

    def _on_result(self, result: Any) -> None:
        with self._download_lock:
            if (shard := self._shards.get(result.tag)) is None:
                return
            shard.on_result(result)
        if not shard.sent:
            with self._upload_lock:
                self._queue.on_result(shard)
        if not shard.download:
            self._on_shard_done(shard)

    def _on_chunk(self, tag: int, chunk: bytes | memoryview) -> None:
        if (shard := self._shards.get(tag)) is None:
            return
        # The writer is woken first, so that it uploads while the chunk is being copied.
        shard.downloaded_bytes += len(chunk)
        if shard.max_lead_bytes and not shard.sent:
            self._writer_wakeups.put(None)
        with self._download_lock:
            shard.on_chunk(chunk)
        if not shard.download:
            self._on_shard_done(shard)

    def _on_shard_done(self, shard: ServerShard) -> None:
        self._shards.pop(shard.tag, None)
        with self._upload_lock:
            self._queue.on_shard_done()
            self._wake_writer()
        self._listener.on_shard_done(self, shard)

    def _wake_writer(self) -> None:
        """Requires the upload lock. A needless wake-up would slow every small round."""
        if self._queue.has_message():
            self._writer_wakeups.put(None)
