"""The client's end of a lane, against frames that the test writes and reads by hand."""

import queue
import socket
import struct
import time

import numpy as np
import pytest

from fanfold._transport.lane_group import LaneGroup
from fanfold._transport.lane_socket import LaneSocket
from harness.checks import Code, invalid
from harness.server import PATIENCE, wait_until

DATA = np.random.default_rng(0).bytes(24 << 20)

# A lane must not hold a whole frame of an upload, however large the host lets its buffers grow.
SOCKET_BUFFER = 256 << 10


def header(tag, offset, length):
    return struct.pack("<QQQ40x", tag, offset, length)


def frame(tag, offset, length):
    return header(tag, offset, length) + DATA[offset : offset + length]


class Link:
    """A group, and the server's ends of its two lanes. `events` gets all that the group reports."""

    def __init__(self, keepalive):
        self.events = queue.SimpleQueue()
        self.group = LaneGroup(keepalive, self.events.put)
        self.ends = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
            for _ in range(2):
                near = socket.create_connection(listener.getsockname())
                near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
                near.setblocking(False)
                self.group.add(LaneSocket(near))
                self.ends.append(listener.accept()[0])
                self.ends[-1].settimeout(PATIENCE)

    def receive(self, tag, *sizes):
        """Returns the download's memory, joined, and the download."""
        memory = np.zeros(sum(sizes), np.uint8)
        spans = np.split(memory, np.cumsum(sizes)[:-1])
        put = self.events.put
        return memory, self.group.receive(tag, spans, put, lambda: put("done"))

    def next_event(self):
        return self.events.get(timeout=PATIENCE)

    def read(self, lane, size):
        data = bytearray()
        while len(data) < size:
            data += (more := self.ends[lane].recv(size - len(data)))
            assert more, "the lane was closed"
        return bytes(data)


@pytest.fixture
def link(request):
    link = Link(getattr(request, "param", 3600))
    yield link
    link.group.close()
    for end in link.ends:
        end.close()


def test_frames_in_any_order_fill_many_spans_and_get_a_receipt(link):
    memory, _ = link.receive(7, *[3] * 2000, 4000)
    link.ends[1].sendall(frame(7, 5000, 4000) + header(0, 0, 0) + frame(7, 9000, 1000))
    wait_until(lambda: memory[9000:].tobytes() == DATA[9000:10000])
    assert link.events.empty()
    for byte in frame(7, 0, 10):
        link.ends[0].sendall(bytes([byte]))
    assert link.next_event() == 10
    link.ends[0].sendall(frame(7, 10, 4990))
    assert [link.next_event(), link.next_event()] == [10000, "done"]
    assert memory.tobytes() == DATA[:10000]
    assert link.read(0, 64) == header(7, 0, 0)


def test_a_frame_waits_for_its_announcement_and_an_unwanted_one_is_skipped(link):
    link.ends[0].sendall(frame(1, 0, 70_000) + frame(2, 0, 5))
    time.sleep(0.05)
    link.group.discard(1)
    assert link.read(0, 64) == header(1, 0, 0)
    memory, _ = link.receive(2, 5)
    assert [link.next_event(), link.next_event()] == [5, "done"]
    assert memory.tobytes() == DATA[:5]
    with invalid("lane tag 2"):
        link.receive(2, 5)


def test_a_download_that_is_cancelled_within_a_frame_is_written_no_more(link):
    memory, download = link.receive(1, 1 << 20)
    whole = frame(1, 0, 1 << 20)
    link.ends[0].sendall(whole[: 1 << 19])
    wait_until(memory.any)
    download.cancel()
    memory[:] = 0
    assert link.next_event() == "done"
    later, _ = link.receive(2, 5)
    link.ends[0].sendall(whole[1 << 19 :] + frame(2, 0, 5))
    assert [link.next_event(), link.next_event()] == [5, "done"]
    assert not memory.any() and later.tobytes() == DATA[:5]


def test_a_cancelled_upload_finishes_its_frames_with_their_true_bytes(link):
    memory, size = np.frombuffer(DATA, np.uint8).copy(), len(DATA) // 3
    frames = [[memory[at : at + size].data] for at in range(0, len(DATA), size)]
    upload = link.group.send(len(DATA), lambda: frames.pop(0), lambda: link.events.put("sent"))
    assert [link.read(lane, 64) for lane in (0, 1)] == [header(1, 0, size), header(1, size, size)]
    upload.cancel()
    memory[:] = 0
    assert link.read(0, size) + link.read(1, size) == DATA[: 2 * size]
    assert len(frames) == 1 and link.events.empty()


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (frame(1, 90, 11), "ends at 101"),
        (header(1, 2**64 - 1, 2), "ends at"),
        (frame(1, 50, 10) + frame(1, 41, 10), "overlaps"),
        (frame(1, 50, 10) + frame(1, 59, 10), "overlaps"),
        (frame(1, 0, 10) + frame(1, 9, 10), "overlaps"),
        (header(1, 0, (16 << 20) + 1), "length"),
        (header(1, 0, 0), "length"),
        (frame(0, 0, 1), "tag 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_fails_the_lanes(link, frames, words):
    link.receive(1, 100)
    link.ends[0].sendall(frames)
    while isinstance(error := link.next_event(), int):
        pass
    assert error.code is Code.INVALID_ARGUMENT and words in error.message


@pytest.mark.parametrize("link", [4], indirect=True)
def test_a_result_that_came_before_its_lane_ended_counts(link):
    link.ends[0].sendall(frame(1, 0, 5))
    link.ends[0].shutdown(socket.SHUT_WR)
    link.receive(1, 5)
    assert [link.next_event(), link.next_event()] == [5, "done"]
    error = link.next_event()
    assert error.code is Code.UNAVAILABLE and "lane was lost" in error.message


@pytest.mark.parametrize("link", [0.2], indirect=True)
def test_idle_lanes_send_heartbeats_and_stall_only_while_bytes_are_due(link):
    assert [link.read(lane, 8 * 64) for lane in (0, 1)] == [bytes(8 * 64)] * 2
    assert link.events.empty()
    link.receive(1, 5)
    error = link.next_event()
    assert error.code is Code.UNAVAILABLE and "stalled" in error.message
