"""Programs in the form that is sent, and the small ones that stand for a single op."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fanfold import _protocol
from fanfold._api.ops import is_update, result_count
from fanfold._calls.operands import Operand, check_text, encode_attributes
from fanfold._errors import invalid
from fanfold._protocol import field_key, pb, serialize

_PROGRAM = field_key(pb.RunRequest, "program")
_NODES = field_key(pb.Program, "nodes")


@dataclass(frozen=True)
class Graph:
    """`nodes` and `outputs` as part of a serialized Program, with what the client must know."""

    serialized: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]
    updates: bool
    # Inputs that the program brings along.
    constants: Sequence[tuple[str, Operand]] = ()
    # Serialized nodes that still lack attributes, with the input that gives each.
    open_nodes: Sequence[tuple[bytes, Mapping[str, str]]] = ()
    # For each of the user's output names, its entry in `outputs`.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def _closed_field(self) -> bytes:
        return _protocol.field(_PROGRAM, self.serialized)

    def to_field(self, inputs: Mapping[str, Any]) -> bytes:
        """The program, as part of a serialized RunRequest."""
        if not self.open_nodes:
            return self._closed_field
        parts = [self.serialized]
        for node, sources in self.open_nodes:
            for attribute, name in sources.items():
                if inputs.get(name) is None:
                    raise invalid(f"input {name!r}, which gives attribute {attribute}, is missing")
            values = {attribute: inputs[name] for attribute, name in sources.items()}
            parts.append(node_field(node + encode_attributes(values)))
        return _protocol.field(_PROGRAM, b"".join(parts))


def encode_node(op: str, inputs: Sequence[str], outputs: Sequence[str], attributes: bytes) -> bytes:
    return serialize(pb.Node, op=op, inputs=inputs, outputs=outputs) + attributes


def node_field(node: bytes) -> bytes:
    return _protocol.field(_NODES, node)


def _forward(op: str, count: int, attributes: bytes) -> tuple[list[str], list[str], bytes]:
    operands = [f"operand{i}" for i in range(count)]
    results = ["result", "result1"][: result_count(check_text(op, "the op"))]
    return operands, results, node_field(encode_node(op, operands, results, attributes))


@functools.lru_cache(maxsize=1024)
def single_op(op: str, count: int, attributes: bytes) -> Graph:
    """An update has no output: its result stays on the server."""
    operands, results, node = _forward(op, count, attributes)
    outputs = [] if is_update(op) else results
    return Graph(node + serialize(pb.Program, outputs=outputs), operands, outputs, is_update(op))


@functools.lru_cache(maxsize=1024)
def single_gradient(op: str, count: int, attributes: bytes, has_upstream: bool) -> Graph:
    """The upstream gradient, if there is one, is the last input."""
    operands, results, node = _forward(op, count, attributes)
    if is_update(op):
        raise invalid(f"{op} is an update, and has no gradient")
    upstream = "upstream" if has_upstream else ""
    outputs = [f"gradient{i}" for i in range(count)]
    backward = node_field(encode_node("grad", [results[0], upstream, *operands], outputs, b""))
    serialized = node + backward + serialize(pb.Program, outputs=outputs)
    return Graph(serialized, operands + [upstream] * has_upstream, outputs, updates=False)
