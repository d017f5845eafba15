"""The two ShmPipes of an elastic job's stream, whose slots take the place of chunks."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from fanfold._errors import Error
from fanfold._memory.arrays import Array
from fanfold._memory.memfd import use_huge_pages
from fanfold._memory.region import Regions
from fanfold._protocol import STRIPE_BYTES, pb, serialize
from fanfold._transport.service_thread import ServiceThread
from fanfold._transport.shm_pipe import ShmPipe

OnSlot = Callable[[Array], None]


class StreamPipes:
    """Each pipe has a thread, which carries transfers in the order that they were given.

    Any thread may use it. `on_broken` is called if a transfer cannot be finished.
    """

    def __init__(
        self, path: str, policy: Any, regions: Regions, on_broken: Callable[[], None]
    ) -> None:
        """`path` is the server's region socket, and `policy` its SendPolicy."""
        self._path = path
        self._slots: int = policy.pipe_slots
        self._min_bytes: int = policy.min_pipe_bytes
        self._regions = regions
        self._on_broken = on_broken
        self._lock = threading.Lock()
        self._may_open = True
        self._fields = b""
        self._pipes: list[ShmPipe] = []  # For uploads, and for results.
        self._threads: list[ServiceThread] = []
        self._transfers = [queue.SimpleQueue[Callable[[], None] | None]() for _ in range(2)]

    def fields_for(self, upload_bytes: int) -> bytes:
        """What names the pipes in a serialized Contribution, or nothing if it should use chunks.

        The first large upload opens them.
        """
        with self._lock:
            if self._may_open and upload_bytes >= self._min_bytes:
                self._may_open = False
                with contextlib.suppress(Error, OSError):
                    self._open()
            return self._fields

    def send(self, size: int, fill: OnSlot) -> None:
        """`fill` may raise ConnectionError, to give up this transfer and all later ones."""
        self._transfers[0].put(lambda: self._pipes[0].write(size, fill))

    def receive(self, size: int, take: OnSlot, on_done: Callable[[], None]) -> None:
        def transfer() -> None:
            self._pipes[1].read(size, take)
            on_done()

        self._transfers[1].put(transfer)

    def close(self) -> None:
        """Takes the results that are in their slots already, and waits for the threads to end."""
        with self._lock:
            self._may_open, self._fields = False, b""
        for pipe, transfers in zip(self._pipes, self._transfers, strict=False):
            transfers.put(None)
            pipe.stop()
        for thread in self._threads:
            thread.join()
        self._transfers = [queue.SimpleQueue(), queue.SimpleQueue()]
        for pipe in self._pipes:
            pipe.close()

    def _open(self) -> None:
        with contextlib.ExitStack() as unless_both_open:
            pipes = []
            for for_results in (False, True):
                pipes.append(open_pipe(self._path, self._regions, self._slots, for_results))
                unless_both_open.callback(pipes[-1].close)
            unless_both_open.pop_all()
        self._pipes = pipes
        self._fields = serialize(pb.Contribution, ring=pipes[0].token, result_ring=pipes[1].token)
        for name, transfers in zip(("pipe", "results"), self._transfers, strict=True):
            thread = ServiceThread(
                target=self._serve, args=(transfers,), name=f"fanfold-{name}", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def _serve(self, transfers: queue.SimpleQueue[Callable[[], None] | None]) -> None:
        try:
            while transfer := transfers.get():
                transfer()
                del transfer  # It holds its round's tensors.
        except BaseException as failure:
            self._on_broken()
            if not isinstance(failure, ConnectionError):
                raise


def open_pipe(path: str, regions: Regions, slots: int, for_results: bool) -> ShmPipe:
    """Raises Error or OSError unless the server at `path` takes it."""
    region = regions.create(slots * STRIPE_BYTES)
    pipe = ShmPipe(path, region.fd, region, for_results)
    use_huge_pages(region.fd, len(region))
    return pipe
