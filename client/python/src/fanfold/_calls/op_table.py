"""What the servers have said about their ops, in InfoResponse.ops."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class OpTraits(NamedTuple):
    results: int
    is_update: bool


# An op that no server has listed is sent all the same, so that the server can name the mistake.
_UNKNOWN = OpTraits(results=1, is_update=False)


class OpTable:
    """The ops of every server that a client has connected to. Any thread may use it."""

    def __init__(self) -> None:
        self._traits: dict[str, OpTraits] = {}

    def learn(self, info: Any) -> None:
        """Adds the ops of an InfoResponse."""
        for op in info.ops:
            self._traits[op.name] = OpTraits(max(1, op.results), op.kind == "update")

    def traits(self, op: str) -> OpTraits:
        """Like the server, this ignores the case of the op's name."""
        return self._traits.get(op.lower(), _UNKNOWN)

    def may_update(self, ops: Iterable[str]) -> bool:
        """Whether one of these lower-case ops is an update, or is unknown and so might be."""
        return any(op not in self._traits or self._traits[op].is_update for op in ops)
