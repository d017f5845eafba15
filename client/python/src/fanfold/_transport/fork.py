"""Keeping a forked child, such as a DataLoader's worker, away from its parent's connections."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from fanfold._errors import Error

_grpc_owner: int | None = None  # The pid of the process that started gRPC.

# The sockets to servers, as an inode for each descriptor. The inode tells whether a descriptor is
# still that socket, since gRPC closes them unannounced and the numbers are then used again.
_sockets: dict[int, int] = {}


def check_not_forked() -> None:
    """gRPC's threads do not survive a fork, and a child that uses it can hang or crash."""
    if _grpc_owner is not None and _grpc_owner != os.getpid():
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            "this process was forked after its parent connected, and gRPC does not survive a fork;"
            ' use the "spawn" or "forkserver" start method, or connect only after forking',
        )


def claim_grpc() -> None:
    """Call before making a channel, the first of which makes gRPC read its settings."""
    global _grpc_owner
    check_not_forked()
    _grpc_owner = os.getpid()
    # gRPC would start its threads again in every child. With a stream open it cannot do so safely,
    # and now and then aborts a child that never uses it.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def close_in_children(fd: int) -> None:
    """A child that kept a socket open would hide its parent's death from the server."""
    _sockets[fd] = os.fstat(fd).st_ino


@contextlib.contextmanager
def closed_in_children(is_server: Callable[[Any], bool]) -> Iterator[list[Any]]:
    """As `close_in_children` for each socket that this block opens, if its peer `is_server`.

    After the block, the list holds those peers.
    """
    earlier = set(_open_sockets())
    peers: list[Any] = []
    yield peers
    for fd, inode in set(_open_sockets()) - earlier:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as copy:
            if is_server(peer := copy.getpeername()):
                _sockets[fd] = inode
                peers.append(peer)


def _open_sockets() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                    yield fd, status.st_ino


def _close_inherited_sockets() -> None:
    for fd, _ in _sockets.items() & set(_open_sockets()) if _sockets else ():
        # The number stays taken, or the child's copy of gRPC might close another's file.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), fd, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)
