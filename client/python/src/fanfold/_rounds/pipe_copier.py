"""Copies the tensors of a strict job's large rounds through its ShmPipes, in order."""

import collections
import queue
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from fanfold._errors import Error
from fanfold._memory.arrays import Array
from fanfold._memory.region import Regions
from fanfold._memory.shared_memory import SharedMemory
from fanfold._protocol import pb, serialize
from fanfold._rounds.stream_pipes import open_pipe
from fanfold._transport.shm_pipe import ShmPipe


@dataclass(slots=True)
class PipeCopy:
    """One round's passage through the pipes. All of its arrays are flat bytes."""

    sources: list[Array]
    destinations: list[Array]
    # Each source's result replaces it in the first pipe. Otherwise results take the second.
    in_place: bool = False
    on_callers_thread: bool = False
    _outcome: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)

    def end(self, complete: bool) -> None:
        self.sources = self.destinations = []
        self._outcome.put(complete)

    def wait(self) -> bool:
        """Waits for `end`, and returns whether every result is in place. Call it only once."""
        return self._outcome.get()


class PipeCopier:
    """A job's pipes, and the thread that copies rounds through them. Any thread may use it.

    Only the oldest unfinished copy runs. A caller who waits for its round runs the copy itself if
    it is the oldest, which saves waking a thread. All others run on the copier's thread, which runs
    no user callbacks, so user code cannot hold up the copies.
    """

    def __init__(
        self, path: str, joined: Any, regions: Regions, on_failure: Callable[[Exception], None]
    ) -> None:
        """`path` is the server's region socket, and `joined` is its JoinResponse.

        `on_failure` gets any exception that ends the copier's thread, and must fail the job.
        """
        # These name the first pipe, and both pipes, in a serialized Contribution.
        self.one_pipe_field = self.two_pipes_field = b""
        policy = joined.policy
        self._path = path
        self._slots: int = policy.pipe_slots
        self._min_bytes: int = policy.min_pipe_bytes
        self._min_bytes_per_tensor: int = policy.min_pipe_bytes_per_tensor
        self._regions = regions
        self._on_failure = on_failure
        self._pipes: list[ShmPipe] = []  # For inputs, and then for results.
        self._open_lock = threading.Lock()
        self._max_pipes = 2 if "result_ring" in joined.features else 1
        self._stopped = False
        self._copying = threading.Lock()  # Held while a tensor is in use.
        self._order_lock = threading.Lock()
        self._unfinished: collections.deque[PipeCopy] = collections.deque()  # Oldest first.
        self._for_thread: queue.SimpleQueue[PipeCopy | None] = queue.SimpleQueue()

    def suits(self, arrays: Collection[Array], shared: SharedMemory, copies: int = 1) -> bool:
        """Whether the arrays are ordinary memory, and so many copies are enough for the policy."""
        least = max(self._min_bytes, copies * len(arrays) * self._min_bytes_per_tensor)
        size = copies * sum(array.nbytes for array in arrays)
        return size >= least and not any(map(shared.locate, arrays))

    def open(self, for_results: bool) -> bool:
        """Attaches the pipes on first use. False means that the round must travel another way."""
        wanted = 2 if for_results else 1
        with self._open_lock:
            while len(self._pipes) < wanted <= self._max_pipes:
                try:
                    self._attach()
                except (Error, OSError):
                    self._max_pipes = len(self._pipes)
            return wanted <= self._max_pipes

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
            if self._stopped:
                return
            copy.end(self._carry(copy))
            with self._order_lock:
                self._unfinished.popleft()
                if self._unfinished:
                    self._for_thread.put(self._unfinished[0])

    def stop(self) -> None:
        """Fails the unfinished copies. Once this returns, no tensor is read or written."""
        with self._open_lock:
            self._max_pipes = 0
        self._stopped = True
        self._for_thread.put(None)
        for pipe in self._pipes:
            pipe.stop()
        with self._copying, self._order_lock:
            while self._unfinished:
                self._unfinished.popleft().end(False)

    def close(self) -> None:
        """Lets the server free the pipes. It must follow `stop`."""
        while self._pipes:
            self._pipes.pop().close()

    def _carry(self, copy: PipeCopy) -> bool:
        if copy.in_place:
            return self._pipes[0].carry(zip(copy.sources, copy.destinations, strict=True))
        return self._pipes[0].exchange(copy.sources, self._pipes[1], copy.destinations)

    def _attach(self) -> None:
        pipe = open_pipe(self._path, self._regions, self._slots, for_results=bool(self._pipes))
        if self._pipes:
            result_ring = serialize(pb.Contribution, result_ring=pipe.token)
            self.two_pipes_field = self.one_pipe_field + result_ring
        else:
            self.one_pipe_field = serialize(pb.Contribution, ring=pipe.token)
            threading.Thread(target=self._serve, name="fanfold-pipe", daemon=True).start()
        self._pipes.append(pipe)

    def _serve(self) -> None:
        try:
            while copy := self._for_thread.get():
                self.run(copy)
        except Exception as failure:
            self._on_failure(failure)
