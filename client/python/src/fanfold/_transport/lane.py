"""One open lane: the frame that it is reading, and the one that it is writing."""

from collections.abc import Mapping

from fanfold._errors import invalid
from fanfold._transport.lane_socket import Buffer, LaneSocket
from fanfold._transport.transfers import FRAME_HEADER, Download, Upload, write_some

_MAX_FRAME_BYTES = 16 << 20

# The most of a frame that is left to gather in the kernel before the thread wakes to read it.
_MAX_GATHERED_BYTES = 256 << 10

# Where unwanted frames go. It is never read, so all threads share it.
_DISCARDED = memoryview(bytearray(64 << 10))


class Lane:
    """Only the lanes' thread uses it. No method blocks. OSError means that it has ended."""

    def __init__(self, socket: LaneSocket) -> None:
        self.socket = socket
        self.readable = True  # A read may find bytes. Otherwise the lane waits for `poll`.
        self.writable = True  # The lane has no frame, or may be able to go on with it.
        self.can_read = self.can_write = True  # That direction has not ended.
        self.awaited_tag = 0  # Unless 0: a frame has overtaken this announcement.
        self.ticks_since_read = self.ticks_since_write = 0
        self.frame: list[Buffer] = []  # What is left of the frame that is being written.
        self.upload: Upload | None = None  # The owner of that frame, if it has tensor bytes.

        self._header = memoryview(bytearray(FRAME_HEADER.size))
        self._header_bytes = 0  # How much of the next header has been read.
        self._download: Download | None = None  # The owner of the frame that is being read.
        self._start = self._offset = self._end = 0  # Positions of that frame in its transfer.

    def read(self, downloads: Mapping[int, Download], announced: int) -> None:
        """Reads at most one frame. `announced` is the last tag that the stream has announced."""
        if self._offset == self._end and self._header_bytes < FRAME_HEADER.size:
            count = self.socket.read_into([self._header[self._header_bytes :]])
            self._header_bytes += count
            self._on_read(count, self._header_bytes == FRAME_HEADER.size)
        if self._header_bytes == FRAME_HEADER.size:
            self._begin_frame(downloads, announced)
        if self._offset < self._end:
            self._read_body()
        if not self.readable:
            self.socket.expect(min(self._end - self._offset, _MAX_GATHERED_BYTES) or 1)

    def write(self) -> None:
        """Writes as much of `frame` as the socket takes."""
        if self.upload:
            self.upload.write(self.frame, self.socket)
        else:
            write_some(self.frame, self.socket)
        if not self.frame:
            self.upload = None
        self.writable = not (self.frame or self.socket.has_backlog)
        self.ticks_since_write = 0

    def _begin_frame(self, downloads: Mapping[int, Download], announced: int) -> None:
        tag, offset, length = FRAME_HEADER.unpack(self._header)
        is_heartbeat = tag == offset == length == 0
        if not (is_heartbeat or (tag and 0 < length <= _MAX_FRAME_BYTES)):
            raise invalid(f"a frame has the tag {tag} and the length {length}")
        self.awaited_tag = tag if tag > announced else 0
        if self.awaited_tag:
            return
        self._header_bytes = 0
        self._start, self._offset, self._end = offset, offset, offset + length
        self._download = downloads.get(tag)
        if self._download:
            self._download.claim(offset, length)

    def _read_body(self) -> None:
        """The next header is read along with the end of the body, which saves a system call."""
        download, left = self._download, self._end - self._offset
        outcome = download.read(self.socket, self._offset, left, self._header) if download else None
        if outcome is None:
            download = self._download = None
            count = self.socket.read_into([place := _DISCARDED[:left]])
            outcome = count, count == len(place)
        self._on_read(*outcome)
        self._offset += min(outcome[0], left)
        if self._offset == self._end:
            self._header_bytes = outcome[0] - left
            self._download = None
            if download:
                download.on_filled(self._start)

    def _on_read(self, count: int, may_have_more: bool) -> None:
        self.readable = may_have_more
        if count:
            self.ticks_since_read = 0
