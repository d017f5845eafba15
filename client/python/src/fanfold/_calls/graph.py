"""Programs in the form that is sent, and the small ones that stand for a single op."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fanfold import _protocol
from fanfold._calls.op_table import OpTraits
from fanfold._calls.operands import Operand, encode_attributes
from fanfold._errors import Error, check_text, invalid
from fanfold._protocol import field_key, pb, serialize

_PROGRAM = field_key(pb.RunRequest, "program")
_NODES = field_key(pb.Program, "nodes")
_NODE_ATTRIBUTES = field_key(pb.Node, "attributes")
_CHANGES = field_key(pb.RunRequest, "changes")
_CHANGED_ATTRIBUTE = field_key(pb.AttributeChange, "attribute")

_MAX_RESULTS = 1 << 16
WITH_VARYING_RESULTS = ("split", "unstack")


# For each attribute that an input gives, and that input: the Attribute, preceded by its length.
GivenAttributes = Mapping[tuple[str, str], bytes]


@dataclass(frozen=True, eq=False)
class Graph:
    """A serialized Program, and what the client needs in order to bind arguments to it."""

    serialized: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]
    ops: frozenset[str]  # In lower case.
    # Inputs whose values are part of the program.
    constants: Sequence[tuple[str, Operand]] = ()
    # Serialized nodes that still lack attributes, with the input that gives each. They come last.
    incomplete_nodes: Sequence[tuple[bytes, Mapping[str, str]]] = ()
    # For each of the user's output names, its entry in `outputs`.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # For each node of a Program, the line of the user's code that added it.
    source_lines: Sequence[str] = ()
    is_worth_keeping: bool = False  # A single op is shorter to send than to look up.

    def attributes_from(self, inputs: Mapping[str, Any]) -> GivenAttributes:
        given = {}
        for _, sources in self.incomplete_nodes:
            for attribute, name in sources.items():
                if inputs.get(name) is None:
                    raise invalid(f"input {name!r}, which gives attribute {attribute}, is missing")
                if (attribute, name) not in given:
                    given[attribute, name] = encode_attributes({attribute: inputs[name]}, key=b"")
        return given

    def to_field(self, attributes: GivenAttributes) -> bytes:
        """The program, as part of a serialized RunRequest."""
        parts = [self.serialized]
        for node, sources in self.incomplete_nodes:
            rest = b"".join(_NODE_ATTRIBUTES + attributes[pair] for pair in sources.items())
            parts.append(node_field(node + rest))
        return _protocol.field(_PROGRAM, b"".join(parts))

    def to_changes(self, attributes: GivenAttributes) -> bytes:
        """The attributes, as part of a serialized RunRequest for the kept program."""
        return b"".join(
            _protocol.field(_CHANGES, head + attributes[pair]) for head, pair in self._change_heads
        )

    def locate(self, error: Error, failed_node: int) -> Error:
        """Adds the source line of Reply.failed_node to an error, if that is known."""
        known = 0 < failed_node <= len(self.source_lines) and self.source_lines[failed_node - 1]
        return Error(error.code, f"{error.message} (at {known})") if known else error

    @functools.cached_property
    def _change_heads(self) -> list[tuple[bytes, tuple[str, str]]]:
        first = len(self.source_lines) - len(self.incomplete_nodes)
        return [
            (serialize(pb.AttributeChange, node=node) + _CHANGED_ATTRIBUTE, pair)
            for node, (_, sources) in enumerate(self.incomplete_nodes, first)
            for pair in sources.items()
        ]


def result_count(op: str, attributes: Mapping[str, Any]) -> int:
    """How many results split or unstack has."""
    name = "sizes" if op.lower() == "split" else "num"
    if (value := attributes.get(name)) is None:
        raise invalid(f"{op} needs the attribute {name}")
    if name == "sizes" and not np.iterable(value):
        raise invalid(f"{op}: sizes must list the size of each piece, and is {value!r:.80}")
    count = len(value) if name == "sizes" else value
    if not isinstance(count, numbers.Integral) or not 1 <= int(count) <= _MAX_RESULTS:
        raise invalid(f"{op} must have from 1 to {_MAX_RESULTS} results, not {count!r:.80}")
    return int(count)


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
    if op.lower() in WITH_VARYING_RESULTS:
        raise invalid(f"{op} has several results; for its gradient, use Program.grad")
    upstream = "upstream" if has_upstream else ""
    outputs = [f"gradient{i}" for i in range(count)]
    backward = encode_node("grad", [forward.outputs[0], upstream, *forward.inputs], outputs, b"")
    serialized = forward.serialized + node_field(backward) + serialize(pb.Program, outputs=outputs)
    inputs = [*forward.inputs, upstream] if has_upstream else forward.inputs
    return Graph(serialized, inputs, outputs, forward.ops)
