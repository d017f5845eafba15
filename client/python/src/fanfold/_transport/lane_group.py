"""The open lanes of one stream, and the thread that moves their frames."""

import collections
import contextlib
import functools
import itertools
import math
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable

import grpc
import numpy as np
from numpy.typing import NDArray

from fanfold._errors import Error, invalid
from fanfold._transport import switch_interval
from fanfold._transport.lane import Lane
from fanfold._transport.lane_socket import LaneSocket
from fanfold._transport.service_thread import ServiceThread
from fanfold._transport.transfers import FRAME_HEADER, Download, Upload

# Liveness is counted in ticks of the thread's own clock, each of which reads every lane. So a
# process that was paused for an hour has lost one tick, and does not blame the server.
_TICKS_PER_KEEPALIVE = 12
_HEARTBEAT_TICKS = 3
_STALL_TICKS = 9

# A server that exits closes its lanes too. The stream's status names the real cause, so it is
# given this long to arrive.
_STATUS_GRACE_SECONDS = 1.0

# How many turns the lanes that are moving may take before `poll` looks at the others.
_TURNS_PER_POLL = 4


class LaneGroup:
    """Cuts uploads into frames for whichever lane has room, and puts arriving frames in place.

    One thread polls all the lanes. It runs none of the user's code, which could hold up heartbeats,
    so a second thread reports the downloads that have ended. No method blocks but `close`.
    """

    def __init__(self, keepalive: float, on_failed: Callable[[Error], None]) -> None:
        """`on_failed` learns of a lane that has ended or stalled, or has carried a bad frame."""
        self._keepalive = keepalive
        self._on_failed = on_failed
        self._closing = self._closed = False

        # Other threads reach these only by single operations, so they never wait for a lane.
        self._added: collections.deque[LaneSocket] = collections.deque()
        self._uploads: collections.deque[Upload] = collections.deque()  # They take turns.
        self._downloads: dict[int, Download] = {}  # By tag.
        self._receipts: collections.deque[int] = collections.deque()
        self._reports: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tags = itertools.count(1)
        self._announced = 0

        self._lanes: dict[int, Lane] = {}  # By descriptor. The first gets the next frame.
        self._loss: Error | None = None  # The first lane that has ended.
        self._report_loss_at = math.inf
        self._poll = select.poll()
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._waker_lock = threading.Lock()  # Keeps a write from a descriptor that is being closed.
        self._poll.register(self._wakeups, select.POLLIN)

        self._mover = threading.Thread(target=self._move, name="fanfold-lanes", daemon=True)
        self._reporter = ServiceThread(target=self._report, name="fanfold-results", daemon=True)
        self._reporter.start()
        try:
            self._mover.start()
        except RuntimeError:
            self._reports.put(None)
            raise

    def add(self, lane: LaneSocket) -> None:
        self._added.append(lane)
        self.wake()

    def send(
        self, size: int, take: Callable[[], list[memoryview]], on_sent: Callable[[], None]
    ) -> Upload:
        """Starts an Upload. Its tag must be announced before that of any later one."""
        upload = Upload(next(self._tags), size, take, on_sent)
        self._uploads.append(upload)
        self.wake()
        return upload

    def receive(
        self,
        tag: int,
        spans: Iterable[NDArray[np.uint8]],
        on_arrived: Callable[[int], None] | None,
        on_done: Callable[[], None],
    ) -> Download:
        """Starts the Download that has been announced. `spans` must hold some bytes.

        `on_done` follows on the reporting thread, once it is whole or has been cancelled.
        """
        download = Download(spans, on_arrived, functools.partial(self._end_download, tag, on_done))
        self._check_announcement(tag)
        self._downloads[tag] = download
        self._announced = tag
        self.wake()
        return download

    def discard(self, tag: int) -> None:
        """Refuses a transfer that has been announced."""
        self._check_announcement(tag)
        self._announced = tag
        self._receipts.append(tag)
        self.wake()

    def wake(self) -> None:
        """Makes the lanes ask the uploads for frames again."""
        with self._waker_lock, contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def close(self) -> None:
        """Reports each download whose bytes have all come, and closes the lanes.

        Once this returns, no memory is touched and no callback runs.
        """
        self._closing = True
        self.wake()
        self._mover.join()
        self._closed = True
        self._reports.put(None)
        self._reporter.join()
        lanes = self._lanes.values()
        for upload in [*self._uploads, *(lane.upload for lane in lanes if lane.upload)]:
            upload.cancel()
        for download in list(self._downloads.values()):
            download.cancel()
        for connection in [*self._added, *(lane.socket for lane in lanes)]:
            connection.close()
        self._lanes.clear()
        with self._waker_lock:
            self._waker.close()
        self._wakeups.close()

    def _check_announcement(self, tag: int) -> None:
        if tag <= self._announced:
            raise invalid(f"the lane tag {tag} was announced after {self._announced}")

    def _end_download(self, tag: int, on_done: Callable[[], None]) -> None:
        self._downloads.pop(tag, None)
        self._receipts.append(tag)
        if not self._closed:
            self._reports.put(on_done)
        if threading.current_thread() is not self._mover:
            self.wake()

    def _fail(self, failure: Exception) -> None:
        if not isinstance(failure, Error):
            failure = Error(grpc.StatusCode.INTERNAL, f"the lanes' thread failed: {failure!r}")
        if not self._closing:
            self._on_failed(failure)

    # The reporting thread

    def _report(self) -> None:
        while report := self._reports.get():
            try:
                report()
            except Exception as failure:
                self._fail(failure)
            del report  # It would keep a result's memory until the next one.

    # The moving thread

    def _move(self) -> None:
        try:
            next_tick = time.monotonic() + self._keepalive / _TICKS_PER_KEEPALIVE
            is_encrypted = False
            while not self._closing:
                while self._added:
                    lane = Lane(self._added.popleft())
                    self._lanes[lane.socket.fd] = lane
                    is_encrypted = lane.socket.is_encrypted
                if is_encrypted and (self._downloads or self._uploads):
                    switch_interval.shorten(self)
                busy = self._take_turns()
                if is_encrypted and not (self._downloads or self._uploads):
                    switch_interval.restore(self)
                now = time.monotonic()
                if now >= self._report_loss_at and self._loss:
                    raise self._loss
                if now >= next_tick:
                    self._tick()
                    next_tick = now + self._keepalive / _TICKS_PER_KEEPALIVE
                else:
                    self._wait(0 if busy else min(next_tick, self._report_loss_at) - now)
            self._read_what_has_come()
        except Exception as failure:
            self._fail(failure)
        finally:
            switch_interval.restore(self)

    def _wait(self, seconds: float) -> None:
        """Finds the lanes that can go on."""
        for fd, lane in self._lanes.items():
            events = select.POLLIN if lane.can_read and not lane.awaited_tag else 0
            events |= select.POLLOUT if lane.can_write and not lane.writable else 0
            if events:
                self._poll.register(fd, events)
            else:  # Even with no events, `poll` would report a lane that has ended.
                with contextlib.suppress(KeyError):
                    self._poll.unregister(fd)
        for fd, events in self._poll.poll(min(seconds, 60) * 1000):
            if ready := self._lanes.get(fd):
                ready.readable |= bool(events & ~select.POLLOUT)
                ready.writable |= bool(events & ~select.POLLIN)
            else:
                self._wakeups.recv(4096)

    def _take_turns(self) -> bool:
        """Returns whether there may be more to do at once."""
        for _ in range(_TURNS_PER_POLL):
            more_to_read = self._read()
            if not (self._write() or more_to_read):
                return False
        return True

    def _read(self) -> bool:
        """Reads at most a frame from each lane. Returns whether one may have more."""
        more = False
        for lane in self._lanes.values():
            if lane.readable and lane.can_read and lane.awaited_tag <= self._announced:
                try:
                    lane.read(self._downloads, self._announced)
                except OSError as failure:
                    lane.can_read = False
                    self._on_lane_ended(failure)
                more |= lane.readable
        return more

    def _write(self) -> bool:
        """Writes at most a frame to each lane. Returns whether there may be more to write."""
        more = False
        has_frames = True
        for lane in list(self._lanes.values()):
            if not (lane.writable and lane.can_write):
                continue
            if not (lane.frame or lane.socket.has_backlog):
                has_frames = has_frames and self._give_frame(lane)
                if not has_frames:
                    continue
            try:
                lane.write()
            except OSError as failure:
                lane.can_write = False
                self._on_lane_ended(failure)
            more |= lane.writable
        return more and has_frames

    def _give_frame(self, lane: Lane) -> bool:
        if self._receipts:
            lane.frame = [FRAME_HEADER.pack(self._receipts.popleft(), 0, 0)]
            return True
        for _ in range(len(self._uploads)):
            upload = self._uploads.popleft()
            frame = upload.cut()
            if upload.has_more:
                self._uploads.append(upload)
            if frame:
                lane.frame, lane.upload = frame, upload
                self._lanes[lane.socket.fd] = self._lanes.pop(lane.socket.fd)
                return True
        return False

    def _tick(self) -> None:
        for lane in self._lanes.values():
            lane.readable = True
            lane.ticks_since_write += 1
            is_awaited = (self._downloads or self._uploads) and not lane.awaited_tag
            lane.ticks_since_read = lane.ticks_since_read + 1 if is_awaited else 0
            if lane.ticks_since_write >= _HEARTBEAT_TICKS and lane.writable and not lane.frame:
                lane.frame = [FRAME_HEADER.pack(0, 0, 0)]
        self._read()
        if any(lane.ticks_since_read >= _STALL_TICKS for lane in self._lanes.values()):
            seconds = self._keepalive * (_STALL_TICKS - 1) / _TICKS_PER_KEEPALIVE
            message = f"a lane has stalled: nothing came for {seconds:.3g} s"
            raise Error(grpc.StatusCode.UNAVAILABLE, message)

    def _on_lane_ended(self, failure: OSError) -> None:
        if self._loss is None:
            message = f"a lane was lost: {failure.strerror or failure}"
            self._loss = Error(grpc.StatusCode.UNAVAILABLE, message)
            grace = min(_STATUS_GRACE_SECONDS, self._keepalive / 4)
            self._report_loss_at = time.monotonic() + grace

    def _read_what_has_come(self) -> None:
        for lane in self._lanes.values():
            lane.readable = True
        while self._downloads and self._read():
            pass
