"""Lanes with no client in between, written from the comments of lanes.proto."""

import contextlib
import socket
import struct

from fanfold._protocol import pb
from harness import raw, raw_rounds
from harness.server import PATIENCE

PREFACE = b"FANFOLD-LANE/1\r\n"
HEADER = struct.Struct("<QQQ40x")


def dial(target):
    host, _, port = target.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def read(connection, size):
    """That many bytes, or fewer if the connection ends."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while len(data) < size and (piece := connection.recv(size - len(data))):
            data += piece
    return bytes(data)


class Lane:
    """A connection that has sent a ticket. `tls` is an SSLContext."""

    def __init__(self, target, ticket, tls=None):
        self.socket = dial(target)
        self.socket.sendall(PREFACE)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self.socket.sendall(ticket)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def is_admitted(self):
        return read(self.socket, len(PREFACE)) == PREFACE

    def send(self, tag, offset=0, data=b""):
        self.socket.sendall(HEADER.pack(tag, offset, len(data)) + data)

    def next_frame(self):
        tag, offset, length = HEADER.unpack(read(self.socket, HEADER.size))
        return tag, offset, read(self.socket, length)

    def download(self, lane_tag, size):
        """A transfer that comes wholly on this lane. It sends no receipt."""
        data = b""
        while len(data) < size:
            tag, offset, piece = self.next_frame()
            if tag:
                assert (tag, offset) == (lane_tag, len(data))
                data += piece
        return data


class _WithLane:
    """A stream whose `lane` is open."""

    def open_lane(self, target, offer):
        self.offer, (self.ticket,) = offer, offer.tickets
        self.lane = Lane(target, self.ticket)
        assert self.lane.is_admitted()
        self.send(lanes=pb.LaneRequest(opened=[self.ticket]))

    def cut(self):
        super().cut()
        self.lane.socket.close()


def ask_for_lanes(stream):
    """The first offer on a raw.Stream."""
    stream.send(lanes=pb.LaneRequest(wanted=True))
    return next(stream.messages).lanes


class Stream(_WithLane, raw.Stream):
    def __init__(self, target):
        super().__init__(target)
        self.open_lane(target, ask_for_lanes(self))


class Worker(_WithLane, raw_rounds.Worker):
    def __init__(self, target, **join):
        super().__init__(target)
        self.send(join=pb.JoinRequest(**join), lanes=pb.LaneRequest(wanted=True))
        first = next(self.messages)
        assert first.HasField("joined")
        self.open_lane(target, first.lanes)

    def announced(self, tag):
        """A RoundResult, without its bytes."""
        return self.read_until(lambda: tag in self._results)._results.pop(tag)
