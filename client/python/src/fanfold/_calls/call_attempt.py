"""One attempt at a call: its message, and the way back from its reply."""

import collections
from collections.abc import Callable
from typing import Any

from fanfold._calls.call import Call, Resend, Results
from fanfold._calls.decode import decode
from fanfold._calls.encode import Payload
from fanfold._memory.arrays import Array, fill
from fanfold._memory.pool import Pool
from fanfold._memory.shared_memory import SharedMemory
from fanfold._transport.lane_group import LaneGroup
from fanfold._transport.transfers import Download, Upload


class CallAttempt:
    """A call on one stream.

    It lives until the server replies, even if the call has ended, because until then the server
    may use the payload's shared memory.
    """

    __slots__ = (
        "_download",
        "_lane_download",
        "_results",
        "call",
        "lane_upload",
        "payload",
        "replied",
        "sent",
        "tag",
    )

    def __init__(self, call: Call, tag: int, payload: Payload) -> None:
        self.call = call
        self.tag = tag
        self.payload = payload
        self.sent = False  # The call's message has been written, though its chunks may not have.
        self.replied = False  # The server needs no more chunks.
        # Transfers on lanes start under the call's lock, and only if the call has not ended.
        self.lane_upload: Upload | None = None
        self._lane_download: Download | None = None
        self._results: Results | None = None
        self._download: collections.deque[Array] | None = None  # What chunks have yet to fill.

    def on_reply(self, reply: Any, buffers: Pool, shared: SharedMemory | None) -> bool:
        """Takes a successful Reply. Returns whether the attempt is over."""
        self.replied = True
        if self.lane_upload:
            self.lane_upload.cancel()
        call = self.call
        with call.lock:
            if call.ended:
                return True
            response = getattr(reply, call.request.method)
            self._results, self._download = decode(
                call.request, self.payload, response, buffers, shared
            )
        return not self._download

    def receive_on_lanes(self, lanes: LaneGroup, tag: int, on_done: Callable[[], None]) -> bool:
        """Lets lanes bring the bytes that follow the reply. Returns false if nobody wants them."""
        with self.call.lock:
            if self.call.ended or not self._download:
                return False
            # `on_done` may finish the attempt before `receive` has returned.
            spans, self._download = self._download, collections.deque()
            self._lane_download = lanes.receive(tag, spans, None, on_done)
        return True

    def cancel_transfers(self) -> None:
        """Once this returns, no lane touches the call's memory."""
        for transfer in (self.lane_upload, self._lane_download):
            if transfer:
                transfer.cancel()

    def on_chunk(self, chunk: bytes | memoryview) -> bool:
        """Takes one of the chunks that follow the reply. Returns whether the attempt is over."""
        with self.call.lock:
            if self.call.ended or self._download is None:
                return True
            fill(self._download, chunk)
        return not (self._download or self._lane_download)

    def finish(self, resend: Resend | None = None) -> None:
        """Gives the call its results, unless it has ended already."""
        results, self._results = self._results, None
        self._release_memory()
        if results:
            results.resend = resend
            self.call.succeed(results)

    def abandon(self) -> Call:
        """Ends an attempt that has failed. Returns the call, to be failed or sent again."""
        self.replied = True
        self._results = None
        self.cancel_transfers()
        self._release_memory()
        return self.call

    def _release_memory(self) -> None:
        """Returns staging to its pool before the caller wakes and asks for more."""
        self.payload.staging = self.payload.output_space = self._download = None
