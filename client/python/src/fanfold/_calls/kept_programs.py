"""The programs that the server keeps for one stream, so that they need not be sent again."""

import weakref
from collections.abc import Callable

from fanfold._calls.graph import Graph
from fanfold._protocol import pb, serialize


class KeptPrograms:
    """A token is given up only when its graph is gone, and so no unsent call can hold it."""

    def __init__(self, forget: Callable[[bytes], object]) -> None:
        """`forget` tells the server to drop a token. It must be safe in a finalizer."""
        self._forget = forget
        self._kept: dict[int, tuple[bytes, weakref.ref[Graph]]] = {}  # By the graph's id.

    def field(self, graph: Graph) -> bytes | None:
        """The graph's token, as part of a serialized RunRequest, if the server keeps the graph."""
        entry = self._kept.get(id(graph))
        return entry[0] if entry else None

    def add(self, graph: Graph, token: bytes) -> None:
        """Takes RunResponse.kept_program. Calls that were sent together each bring one."""
        key = id(graph)

        def on_gone(_: object) -> None:
            self._kept.pop(key, None)
            self._forget(token)

        if key in self._kept:
            self._forget(token)
        else:
            field = serialize(pb.RunRequest, kept_program=token)
            self._kept[key] = field, weakref.ref(graph, on_gone)

    def clear(self) -> None:
        self._kept.clear()
