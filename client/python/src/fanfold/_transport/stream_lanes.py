"""A stream's side of lanes.proto: it takes the server's offers, and opens the lanes."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from fanfold._errors import Error
from fanfold._protocol import MAX_CHUNK_BYTES, pb
from fanfold._transport.lane_group import LaneGroup
from fanfold._transport.lane_socket import LaneAddress, LaneSocket, dial_lane

# How long anything waits for the first lanes. Those that open later are used from then on.
FIRST_LANES_SECONDS = 2.0

# A ticket is good for 10 s, in which the server must also hear that its lane has opened.
_DIAL_SECONDS = 5.0

# A socket takes no more while it has this many frames that it cannot send yet, so the next frame
# goes to a lane that is moving. With one, the link would idle while the writer wakes.
_UNSENT_FRAMES = 2


class StreamLanes:
    """The lanes of one CallStream or JobStream, which may never have any. It is thread-safe."""

    def __init__(
        self, target: str, on_dialled: Callable[[], None], cancel_stream: Callable[[], None]
    ) -> None:
        """`on_dialled` must not block, and should make the stream's writer `take_opened`."""
        self.frame_bytes = MAX_CHUNK_BYTES
        self.window_bytes = 0
        # Set unless lanes have been asked for, and the first offer's dials have yet to end.
        self.settled = threading.Event()
        self.settled.set()
        self.has_lanes = False  # A lane has opened.
        self._target = target
        self._on_dialled = on_dialled
        self._cancel_stream = cancel_stream
        self._address: LaneAddress | None = None
        self._min_transfer_bytes = 0
        self._keepalive = math.inf
        self._failure: Error | None = None
        self._lock = threading.Lock()
        self._dials = 0  # Those under way.
        self._opened: dict[bytes, LaneSocket] = {}  # By ticket, until the server is told.
        self._group: LaneGroup | None = None  # Its threads start with the first lane.
        self._closed = False

    def ask(self, address: LaneAddress | None, info: Any) -> Any:
        """The LaneRequest for the stream's first message, or None if there can be no lanes."""
        if address is None or "lanes" not in info.features:
            return None
        self._address = address
        self.settled.clear()
        return pb.LaneRequest(wanted=True)

    def on_offer(self, offer: Any) -> None:
        """Takes a LaneOffer, and dials all its lanes at once."""
        if self._address is None:
            return
        self.frame_bytes = offer.frame_bytes or MAX_CHUNK_BYTES
        self.window_bytes = offer.window_bytes
        self._min_transfer_bytes = offer.min_transfer_bytes
        self._keepalive = offer.keepalive_micros / 1e6 or math.inf
        self.wake()
        with self._lock:
            self._dials += len(offer.tickets) + 1
        for ticket in offer.tickets:
            dial = functools.partial(self._dial, self._address, ticket)
            try:
                threading.Thread(target=dial, name="fanfold-dial", daemon=True).start()
            except RuntimeError:  # There can be no more threads.
                self._end_dial(ticket, None)
        self._end_dial(b"", None)

    def take_opened(self) -> Any:
        """A LaneRequest that the writer must send next, or None. Its lanes are in use from now."""
        if not self._opened:
            return None
        with self._lock:
            if self._closed:
                return None
            opened, self._opened = self._opened, {}
            with contextlib.suppress(OSError, RuntimeError):  # For want of descriptors or threads.
                self._group = self._group or LaneGroup(self._keepalive, self._on_failed)
            if self._group is None:
                self.has_lanes = False
                for lane in opened.values():
                    lane.close()
                return None
            for lane in opened.values():
                lane.limit_unsent(_UNSENT_FRAMES * self.frame_bytes)
                self._group.add(lane)
        return pb.LaneRequest(opened=list(opened))

    def should_carry(self, size: int) -> bool:
        """Whether a transfer of this many bytes should go by lanes, and not by chunks."""
        return self._group is not None and size >= max(1, self._min_transfer_bytes)

    @property
    def group(self) -> LaneGroup:
        """What carries the transfers."""
        if self._group is None:
            message = "the server announced a transfer on lanes, and none is open"
            raise Error(grpc.StatusCode.INTERNAL, message)
        return self._group

    def wake(self) -> None:
        """As LaneGroup.wake."""
        if self._group:
            self._group.wake()

    def close(self, ending: Error) -> Error:
        """As LaneGroup.close, once the stream has ended. Returns the true cause of that."""
        with self._lock:
            self._closed = True
            opened, self._opened = self._opened, {}
        self.settled.set()
        for lane in opened.values():
            lane.close()
        if self._group:
            self._group.close()
        self._cancel_stream = lambda: None  # A cycle would keep the stream's tensors alive.
        return self._failure or ending

    def _dial(self, address: LaneAddress, ticket: bytes) -> None:
        self._end_dial(ticket, dial_lane(address, ticket, time.monotonic() + _DIAL_SECONDS))

    def _end_dial(self, ticket: bytes, lane: LaneSocket | None) -> None:
        with self._lock:
            if lane and self._closed:
                lane.close()
            elif lane:
                self._opened[ticket] = lane
                self.has_lanes = True
            self._dials -= 1
            if not self._dials:
                self.settled.set()
        self._on_dialled()

    def _on_failed(self, error: Error) -> None:
        self._failure = self._failure or Error(error.code, f"{self._target}: {error.message}")
        self._cancel_stream()
