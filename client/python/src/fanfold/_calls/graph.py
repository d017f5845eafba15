"""Programs in the form that is sent, and the small ones that stand for a single op."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fanfold import _protocol
from fanfold._calls.op_table import OpTraits
from fanfold._calls.operands import Operand, encode_attributes
from fanfold._errors import check_text, invalid
from fanfold._protocol import field_key, pb, serialize

_PROGRAM = field_key(pb.RunRequest, "program")
_NODES = field_key(pb.Program, "nodes")


@dataclass(frozen=True)
class Graph:
    """A serialized Program, and what the client needs in order to bind arguments to it."""

    serialized: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]
    ops: frozenset[str]  # In lower case.
    # Inputs whose values are part of the program.
    constants: Sequence[tuple[str, Operand]] = ()
    # Serialized nodes that still lack attributes, with the input that gives each.
    incomplete_nodes: Sequence[tuple[bytes, Mapping[str, str]]] = ()
    # For each of the user's output names, its entry in `outputs`.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def _complete_field(self) -> bytes:
        return _protocol.field(_PROGRAM, self.serialized)

    def to_field(self, inputs: Mapping[str, Any]) -> bytes:
        """The program, as part of a serialized RunRequest."""
        if not self.incomplete_nodes:
            return self._complete_field
        parts = [self.serialized]
        for node, sources in self.incomplete_nodes:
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


def _forward(op: str, traits: OpTraits, count: int, attributes: bytes) -> Graph:
    """One node with `count` operands. No output is declared yet in its serialized form."""
    operands = [f"operand{i}" for i in range(count)]
    results = [f"result{i or ''}" for i in range(traits.results)]
    node = node_field(encode_node(check_text(op, "the op"), operands, results, attributes))
    return Graph(node, operands, results, frozenset([op.lower()]))


@functools.lru_cache(maxsize=1024)
def single_op(op: str, traits: OpTraits, count: int, attributes: bytes) -> Graph:
    """The program that runs one op. An update has no output: its result stays on the server."""
    forward = _forward(op, traits, count, attributes)
    outputs = [] if traits.is_update else forward.outputs
    serialized = forward.serialized + serialize(pb.Program, outputs=outputs)
    return Graph(serialized, forward.inputs, outputs, forward.ops)


@functools.lru_cache(maxsize=1024)
def single_gradient(
    op: str, traits: OpTraits, count: int, attributes: bytes, has_upstream: bool
) -> Graph:
    """The program for one op's gradients. The upstream gradient, if any, is the last input."""
    forward = _forward(op, traits, count, attributes)
    if traits.is_update:
        raise invalid(f"{op} is an update, and has no gradient")
    upstream = "upstream" if has_upstream else ""
    outputs = [f"gradient{i}" for i in range(count)]
    backward = encode_node("grad", [forward.outputs[0], upstream, *forward.inputs], outputs, b"")
    serialized = forward.serialized + node_field(backward) + serialize(pb.Program, outputs=outputs)
    inputs = [*forward.inputs, upstream] if has_upstream else forward.inputs
    return Graph(serialized, inputs, outputs, forward.ops)
