"""One Rounds.Join call: a worker's stream to one server, from dialling until it ends."""

import collections
import functools
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import grpc

from fanfold._calls.endpoint import Endpoint
from fanfold._errors import Error, as_lost, stream_ending
from fanfold._memory.arrays import Array
from fanfold._memory.region import Regions
from fanfold._protocol import parse_frame, pb, serialize
from fanfold._rounds.server_shard import ServerShard, ShardTarget
from fanfold._rounds.shard_queue import ShardQueue
from fanfold._rounds.stream_pipes import StreamPipes
from fanfold._transport.service_thread import ServiceThread
from fanfold._transport.stream_lanes import FIRST_LANES_SECONDS, StreamLanes


class StreamListener(Protocol):
    """Gets a stream's events, on its ServiceThreads and with none of its locks held."""

    def on_joined(self, stream: "JobStream", response: Any) -> None:
        """The server has admitted the worker, with this JoinResponse."""

    def warn(self, text: str) -> None:
        """The server has a warning for the user."""

    def on_shard_done(self, stream: "JobStream", shard: ServerShard) -> None:
        """The shard has its RoundResult, and all the bytes of that are in place.

        These calls come one at a time, and no shard overtakes a result that is on lanes.
        """

    def on_stream_ended(self, stream: "JobStream", error: Error) -> None:
        """The last event. It also reports a failure to join."""


class JobStream:
    """Carries a worker's shards to one server, and their results back.

    The stream has its own connection, so a round never queues behind the client's other calls. Its
    reader thread dials and then reads, and gRPC's thread writes. Lanes and pipes have threads of
    their own. No method waits for the network but `wait`.
    """

    target: ShardTarget  # Set once the worker has joined.

    def __init__(
        self,
        endpoint: Endpoint,
        join: Any,
        timeout: float,
        job_timeout: float,
        regions: Regions,
        listener: StreamListener,
    ) -> None:
        """Starts to dial. `timeout` bounds the dial and the join, and `job_timeout` each round."""
        # Lanes that never open must leave a waiting round the time to go by chunks.
        self._first_lanes_seconds = min(FIRST_LANES_SECONDS, timeout, job_timeout / 2)
        self.server: int = join.server_index
        self._endpoint = endpoint
        self._listener = listener
        self._regions = regions
        self._pipes: StreamPipes | None = None  # Set on joining an elastic job that offers them.
        self._join = join
        self._strict = not join.min_workers
        self._channel = endpoint.channels.dial()
        self._rpc: Any = None

        self._download_lock = threading.Lock()  # Held while writing to a shard's memory.
        self._shards: dict[int, ServerShard] = {}  # By tag, until done.

        # The shards whose results are on lanes, and the done ones that came behind them, in order.
        self._in_line: collections.deque[ServerShard] = collections.deque()
        self._arrived: set[int] = set()  # The tags of those that are done.
        self._line_lock = threading.Lock()

        self._writer_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        wake_writer = functools.partial(self._writer_wakeups.put, None)
        self._lanes = StreamLanes(endpoint.channels.target, wake_writer, self.cancel)
        # Held around the queue, and so while reading a shard's memory for a chunk.
        self._upload_lock = threading.Lock()
        self._queue = ShardQueue(not self._strict, self._lanes, wake_writer)
        self._last_message: bytes | None = None  # Set by `close`.

        self._reader = ServiceThread(
            target=self._run, args=(timeout,), name="fanfold-rounds", daemon=True
        )
        self._reader.start()

    def send(self, shard: ServerShard) -> None:
        if self._pipes and (fields := self._pipes.fields_for(sum(map(len, shard.upload)))):
            shard.fields += fields
            shard.on_pipes = True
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
            shard.cancel_upload()
            self.cancel()

    def unanswered(self) -> list[int]:
        """The rounds whose shards are not done."""
        return [shard.round_id for shard in list(self._shards.values())]

    def close(self, failure: str) -> None:
        """Drops every shard, tells the server any `failure`, and half-closes the stream."""
        with self._download_lock:
            shards = list(self._shards.values())
            for shard in shards:
                shard.drop()
            self._shards.clear()
        self._stop_writing(serialize(pb.WorkerMessage, failure=failure))
        for shard in shards:
            shard.cancel_upload()
        self._lanes.settled.set()

    def is_dialling(self) -> bool:
        """Whether the stream has yet to send its JoinRequest."""
        return self._rpc is None

    def cancel(self) -> None:
        """Ends the stream, or the attempt to dial, as if the connection were lost."""
        if self.is_dialling():
            self._channel.close()
        else:
            self._rpc.cancel()
            self._lanes.settled.set()

    def wait(self, timeout: float) -> None:
        """Waits for the stream to end."""
        self._reader.join(timeout)

    # gRPC's thread

    def _write(self, first_message: bytes) -> Iterator[bytes]:
        """Each message holds what was queued while the last one was being written."""
        yield first_message
        while True:
            while not self._writer_wakeups.empty():
                self._writer_wakeups.get()
            with self._upload_lock:
                if self._last_message is not None:
                    break
                opened = self._lanes.take_opened()
                message = self._queue.next_message() if self._queue.has_message() else b""
            if opened:
                message += serialize(pb.WorkerMessage, lanes=opened)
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
        error = self._lanes.close(error)
        if self._pipes:
            self._pipes.close()
        # A result that is whole has succeeded, even behind one that was cut off.
        while self._in_line:
            if (shard := self._in_line.popleft()).tag in self._arrived:
                self._report_done(shard)
        self._listener.on_stream_ended(self, error)
        self._channel.close()

    def _dial_and_join(self, timeout: float) -> None:
        channels = self._endpoint.channels
        # A strict job borrows the shared memory of the client's own stream to this server.
        local = self._strict and channels.region_socket_path
        shared = self._endpoint.open_stream().shared if local else None
        try:
            info = channels.ask_info(self._channel, timeout)
            if "rounds" not in info.features:
                message = f"{channels.target} does not serve rounds"
                raise Error(grpc.StatusCode.UNIMPLEMENTED, message)
        except Error as error:
            timed_out = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
            raise (channels.no_answer(timeout) if timed_out else error) from None
        stub: Any = self._channel.stream_stream("/fanfold.v1.Rounds/Join")
        lanes = self._lanes.ask(channels.lane_address(), info)
        request = serialize(pb.WorkerMessage, join=self._join, lanes=lanes)
        self._rpc = stub(self._write(request), metadata=channels.metadata)
        first = pb.JobMessage.FromString(self._read_first_frame(timeout))
        policy = first.joined.policy
        max_lead_bytes = policy.max_lead_bytes or sys.maxsize
        self.target = ShardTarget(shared, policy.max_inline_bytes, max_lead_bytes)
        with self._upload_lock:
            self._queue.set_policy(policy)
        if not self._strict and policy.pipe_slots and (path := channels.region_socket_path):
            self._pipes = StreamPipes(path, policy, self._regions, self.cancel)
        self._on_message(first, b"")
        if first.HasField("lanes") and self._last_message is None:
            self._lanes.settled.wait(self._first_lanes_seconds)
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
        if message.HasField("lanes"):
            self._lanes.on_offer(message.lanes)
        for warning in message.warnings:
            self._listener.warn(warning)
        if message.credit_bytes or message.send_credit_bytes or message.accepted:
            with self._upload_lock:
                self._queue.on_credit(message.credit_bytes, message.send_credit_bytes)
                for tag in message.accepted:
                    if (shard := self._shards.get(tag)) and not shard.dropped:
                        self._on_accepted(shard)
                self._wake_writer()
        for result in message.results:
            self._on_result(result)
        if chunk:
            self._on_chunk(message.chunk_tag, chunk)

    def _on_accepted(self, shard: ServerShard) -> None:
        if self._pipes and shard.on_pipes:
            self._pipes.send(sum(map(len, shard.upload)), functools.partial(self._fill_slot, shard))
        else:
            self._queue.on_accepted(shard)

    def _on_result(self, result: Any) -> None:
        with self._download_lock:
            if shard := self._shards.get(result.tag):
                shard.on_result(result)
        if shard and not shard.sent:
            with self._upload_lock:
                self._queue.on_result(shard)
        if self._pipes and result.ring_bytes:
            self._receive_on_pipe(self._pipes, result.ring_bytes, shard)
            return
        if result.lane_tag:
            if shard and self._receive_on_lanes(result.lane_tag, shard):
                return
            self._lanes.group.discard(result.lane_tag)
        if shard and not shard.download:
            self._on_shard_done(shard)

    def _receive_on_pipe(self, pipes: StreamPipes, size: int, shard: ServerShard | None) -> None:
        if shard is None:
            pipes.receive(size, lambda slot: None, lambda: None)
            return
        with self._line_lock:
            self._in_line.append(shard)
        take = functools.partial(self._take_slot, shard)
        pipes.receive(size, take, functools.partial(self._on_download_done, shard.tag))

    def _receive_on_lanes(self, lane_tag: int, shard: ServerShard) -> bool:
        """Returns false if the shard wants no bytes."""
        with self._download_lock:
            spans, shard.download = shard.download, collections.deque()
            if shard.dropped or not spans:
                return False
            on_arrived = functools.partial(self._on_frames_arrived, shard)
            on_done = functools.partial(self._on_download_done, shard.tag)
            with self._line_lock:
                self._in_line.append(shard)
            shard.lane_download = self._lanes.group.receive(lane_tag, spans, on_arrived, on_done)
        return True

    def _on_chunk(self, tag: int, chunk: bytes | memoryview) -> None:
        if (shard := self._shards.get(tag)) is None:
            return
        # The upload is woken first, so that it goes on while the chunk is being copied.
        shard.downloaded_bytes += len(chunk)
        self._resume_upload(shard)
        with self._download_lock:
            shard.on_chunk(chunk)
        if not (shard.download or shard.lane_download):
            self._on_shard_done(shard)

    def _on_shard_done(self, shard: ServerShard) -> None:
        if self._in_line:
            with self._line_lock:
                if self._in_line:
                    if shard.tag not in self._arrived:  # A dropped one is done at every chunk.
                        self._arrived.add(shard.tag)
                        self._in_line.append(shard)
                    return
        self._report_done(shard)

    # The threads of the lanes or of the pipes

    def _fill_slot(self, shard: ServerShard, slot: Array) -> None:
        with self._upload_lock:
            shard.fill_slot(slot)

    def _take_slot(self, shard: ServerShard, slot: Array) -> None:
        with self._download_lock:
            shard.on_chunk(slot.data)

    def _on_frames_arrived(self, shard: ServerShard, size: int) -> None:
        shard.downloaded_bytes = size
        if not shard.lane_upload:
            self._resume_upload(shard)
        if shard.decode_through:
            shard.decode_through(size)

    def _on_download_done(self, tag: int) -> None:
        """A shard leaves the line only after its report, so that the reader's cannot overtake."""
        self._arrived.add(tag)
        while self._in_line[0].tag in self._arrived:
            self._report_done(self._in_line[0])
            with self._line_lock:
                self._arrived.remove(self._in_line.popleft().tag)
                if not self._in_line:
                    return

    # The reader's thread, or the lanes'

    def _resume_upload(self, shard: ServerShard) -> None:
        """Follows the arrival of some of the shard's result, which shortens its lead."""
        if shard.sent or not shard.max_lead_bytes:
            return
        if shard.lane_upload:
            self._lanes.wake()
        elif shard.max_lead_bytes < sys.maxsize:
            self._writer_wakeups.put(None)

    def _report_done(self, shard: ServerShard) -> None:
        self._shards.pop(shard.tag, None)
        with self._upload_lock:
            self._queue.on_shard_done(shard)
            self._wake_writer()
        self._listener.on_shard_done(self, shard)

    def _wake_writer(self) -> None:
        """Requires the upload lock. A needless wake-up would slow every small round."""
        if self._queue.has_message():
            self._writer_wakeups.put(None)
