"""Copies the tensors of a strict job's large all-reduces through its ShmPipe, in order."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fanfold._errors import Error
from fanfold._memory.memfd import use_huge_pages
from fanfold._memory.region import Regions
from fanfold._protocol import STRIPE_BYTES, pb, serialize
from fanfold._transport.shm_pipe import ShmPipe, Transfer


@dataclass(slots=True)
class PipeCopy:
    """One round's passage through the pipe."""

    transfers: list[Transfer]
    on_callers_thread: bool = False
    _outcome: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)

    def end(self, complete: bool) -> None:
        self.transfers = []
        self._outcome.put(complete)

    def wait(self) -> bool:
        """Waits for `end`, and returns whether every result is in place. Call it only once."""
        return self._outcome.get()


class PipeCopier:
    """A job's ShmPipe, and the thread that copies rounds through it. Any thread may use the copier.

    Only the oldest unfinished copy runs. A caller who waits for its round runs the copy itself if
    it is the oldest, which saves waking a thread. All others run on the copier's thread, which runs
    no user callbacks, so user code cannot hold up the copies.
    """

    def __init__(
        self, path: str, policy: Any, regions: Regions, on_failure: Callable[[Exception], None]
    ) -> None:
        """`path` is the server's region socket, and `policy` is its SendPolicy.

        `on_failure` gets any exception that ends the copier's thread, and must fail the job.
        """
        self.contribution_field = b""  # Names the pipe in a serialized Contribution.
        self._path = path
        self._slots: int = policy.pipe_slots
        self._min_bytes: int = policy.min_pipe_bytes
        self._min_bytes_per_tensor: int = policy.min_pipe_bytes_per_tensor
        self._regions = regions
        self._on_failure = on_failure
        self._pipe: ShmPipe | None = None
        self._open_lock = threading.Lock()
        self._may_open = True
        self._stopped = False
        self._copying = threading.Lock()  # Held while a tensor is in use.
        self._order_lock = threading.Lock()
        self._unfinished: collections.deque[PipeCopy] = collections.deque()  # Oldest first.
        self._for_thread: queue.SimpleQueue[PipeCopy | None] = queue.SimpleQueue()

    def is_worthwhile(self, sizes: Sequence[int]) -> bool:
        """Whether the server's policy favours the pipe for tensors of these sizes in bytes."""
        return sum(sizes) >= max(self._min_bytes, len(sizes) * self._min_bytes_per_tensor)

    def open(self) -> bool:
        """Attaches the pipe on first use. False means that rounds must travel another way."""
        with self._open_lock:
            if self._may_open:
                self._may_open = False
                with contextlib.suppress(Error, OSError):
                    self._attach()
            return self._pipe is not None

    def add(self, copy: PipeCopy, caller_waits: bool) -> None:
        """Queues a round's copy. The caller must `run` it if this sets `on_callers_thread`."""
        with self._order_lock:
            self._unfinished.append(copy)
            if len(self._unfinished) > 1:
                return
            if caller_waits:
                copy.on_callers_thread = True
            else:
                self._for_thread.put(copy)

    def run(self, copy: PipeCopy) -> None:
        """Carries out the oldest copy, and passes the next one to the copier's thread.

        If this raises, no other copy runs, and the caller must fail the job.
        """
        with self._copying:
            if self._stopped or self._pipe is None:
                return
            copy.end(self._pipe.carry(copy.transfers))
            with self._order_lock:
                self._unfinished.popleft()
                if self._unfinished:
                    self._for_thread.put(self._unfinished[0])

    def stop(self) -> None:
        """Fails the unfinished copies. Once this returns, no tensor is read or written."""
        with self._open_lock:
            self._may_open = False
        self._stopped = True
        self._for_thread.put(None)
        if self._pipe:
            self._pipe.stop()
        with self._copying, self._order_lock:
            while self._unfinished:
                self._unfinished.popleft().end(False)

    def close(self) -> None:
        """Lets the server free the pipe. It must follow `stop`."""
        if self._pipe:
            self._pipe.close()
            self._pipe = None

    def _attach(self) -> None:
        region = self._regions.create(self._slots * STRIPE_BYTES)
        pipe = ShmPipe(self._path, region.fd, region)
        use_huge_pages(region.fd, len(region))
        self.contribution_field = serialize(pb.Contribution, ring=pipe.token)
        threading.Thread(target=self._serve, name="fanfold-pipe", daemon=True).start()
        self._pipe = pipe

    def _serve(self) -> None:
        try:
            while copy := self._for_thread.get():
                self.run(copy)
        except Exception as failure:
            self._on_failure(failure)
