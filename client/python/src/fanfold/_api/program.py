"""Program, the builder of a graph of ops."""

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fanfold._api.ops import Ops
from fanfold._api.value import Value
from fanfold._calls.encode import encode_whole
from fanfold._calls.graph import Graph, encode_node, node_field
from fanfold._calls.operands import (
    Handle,
    Operand,
    Resident,
    encode_attributes,
    to_operand,
)
from fanfold._errors import Error, check_text, invalid
from fanfold._protocol import pb, serialize

_NO_VALUE = -1  # The position of an operand that is left out.

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


@dataclass(frozen=True)
class _Node:
    op: str
    operands: Sequence[int]
    results: range
    attributes: bytes
    attribute_inputs: Mapping[str, str]  # By attribute, the input that gives it at each run.
    source_line: str = ""


def _user_line() -> str:
    """The file and line of the innermost caller outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Program(Ops):
    """A graph of ops, which a client runs in one call, with inputs of any shape and dtype.

    Each op is a method. Its operands are values of this program, handles, arrays, or plain numbers
    and lists. `shape=` and `axes=` also take a value that folds to a constant, or a list that
    mixes such values with numbers. Any other attribute takes an input, so that `lr=p.input("lr")`
    can change from run to run.

    One thread builds a program; any number may then run it.
    """

    __module__ = "fanfold"

    def __init__(self) -> None:
        self._labels: list[str] = []  # A value's position in this list identifies it.
        self._inputs: dict[str, int] = {}
        self._constants: dict[int, Operand] = {}
        self._residents: dict[str, int] = {}
        self._nodes: list[_Node] = []
        self._outputs: dict[str, int] = {}
        self._graph: Graph | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of release 0.1.0 may hold a cached graph, with other fields than Graph has.
        vars(self).update(state, _graph=None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None}

    def input(self, name: str) -> Value:
        """The value that each run gives as `inputs[name]`."""
        if not check_text(name, "an input's name"):
            raise invalid("an input's name must not be empty")
        if name not in self._inputs:
            self._inputs[name] = self._new_value(name)
        return Value(self, self._inputs[name])

    def constant(self, value: Any) -> Value:
        """A number, a list or a copy of an array, which is sent with each run."""
        if isinstance(value, Handle):
            raise invalid("a handle is not a constant; use Program.resident")
        operand, _ = to_operand(value)
        index = self._new_value(f"constant#{len(self._labels)}")
        self._constants[index] = operand.copy() if isinstance(operand, np.ndarray) else operand
        return Value(self, index)

    def resident(self, tensor: Handle | str) -> Value:
        """What a handle or name holds when the program runs, before any of its updates."""
        if isinstance(tensor, Handle):
            resident = Resident(tensor.name, tensor.namespace)
        else:
            resident = Resident(check_text(tensor, "a resident tensor's name"))
        if resident.name not in self._residents:
            self._residents[resident.name] = self._new_value(resident.name or "resident")
        index = self._residents[resident.name]
        known = self._constants.get(index)
        if not isinstance(known, Resident) or known.namespace is None:
            self._constants[index] = resident
            self._graph = None
        elif resident.namespace not in (None, known.namespace):
            raise invalid(f"the program has handles of {resident.name!r} from two namespaces")
        return Value(self, index)

    def grad(
        self, y: Value, values: Sequence[Value | Handle], upstream: Any = None
    ) -> tuple[Value, ...]:
        """The gradient of sum(y * upstream) for each of `values`; `upstream` is 1 by default.

        A gradient that does not exist is None as an output, and zeros to other nodes.
        """
        if not isinstance(values, Sequence) or not values:
            raise invalid("grad takes a list of the values to differentiate with respect to")
        if not all(isinstance(value, Value | Handle) for value in values):
            raise invalid("grad differentiates only with respect to values and handles")
        seed = _NO_VALUE if upstream is None else self._index_of(upstream)
        operands = [self._index_of(y), seed, *map(self._index_of, values)]
        return tuple(self._append("grad", operands, len(values), b"", {}))

    def output(self, /, **values: Any) -> None:
        """Names values that each run returns."""
        for name in values:
            if not check_text(name, "an output's name") or name in self._outputs:
                raise invalid(f"output name {name!r} is empty or already taken")
        self._outputs |= {name: self._index_of(value) for name, value in values.items()}
        self._graph = None

    def save(self, path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> None:
        """Writes one run of the program on `inputs`, for `fanfold-load --program` to repeat.

        The file is a serialized RunRequest. It has the names of resident tensors, not their data.
        """
        graph, inputs = self._to_graph(), inputs or {}
        if wrong := sorted(inputs.keys() ^ set(graph.inputs)):
            raise invalid(f"input {wrong[0]!r} is {'unknown' if wrong[0] in inputs else 'missing'}")
        operands = list(graph.constants)
        for name, value in inputs.items():
            try:
                operands.append((name, to_operand(value)[0]))
            except Error as error:
                raise invalid(f"{name}: {error.message}") from None
        namespaces = {o.namespace for _, o in operands if isinstance(o, Resident)} - {None}
        if len(namespaces) > 1:
            raise invalid("the program and its inputs have handles from two namespaces")
        head = serialize(pb.RunRequest, name_space=next(iter(namespaces), None))
        program = graph.to_field(graph.attributes_from(inputs))
        Path(path).write_bytes(head + program + encode_whole(operands))

    def _node(
        self, op: str, operands: Sequence[Any], results: int, **attributes: Any
    ) -> list[Value]:
        indices = [self._index_of(operand) for operand in operands]
        attribute_inputs = {}
        for name in ("shape", "axes"):
            items = attributes.get(name)
            if isinstance(items, list | tuple) and any(isinstance(item, Value) for item in items):
                attributes[name] = self.concat(
                    [
                        self.reshape(item, [1]) if isinstance(item, Value) else [item]
                        for item in items
                    ]
                )
        for name in [name for name, value in attributes.items() if isinstance(value, Value)]:
            index = self._index_of(attributes.pop(name))
            if name in ("shape", "axes"):
                indices.append(index)
            elif self._inputs.get(self._labels[index]) == index:
                attribute_inputs[name] = self._labels[index]
            else:
                raise invalid(f"{op}: attribute {name} takes an input, but no computed value")
        return self._append(op, indices, results, encode_attributes(attributes), attribute_inputs)

    def _append(
        self, op: str, operands: list[int], count: int, attributes: bytes, inputs: dict[str, str]
    ) -> list[Value]:
        results = range(len(self._labels), len(self._labels) + count)
        self._nodes.append(_Node(op, operands, results, attributes, inputs, _user_line()))
        return [Value(self, self._new_value(f"{op}#{index}")) for index in results]

    def _label(self, index: int) -> str:
        return self._labels[index]

    def _new_value(self, label: str) -> int:
        self._graph = None
        self._labels.append(label)
        return len(self._labels) - 1

    def _index_of(self, operand: Any) -> int:
        if isinstance(operand, Handle):
            operand = self.resident(operand)
        elif not isinstance(operand, Value):
            operand = self.constant(operand)
        if operand._program is not self:
            raise invalid(f"{operand!r} belongs to another program")
        index: int = operand._index
        return index

    def _without_outputs(self) -> "Program":
        """A copy with no outputs, which can grow separately. Its values keep their positions."""
        other = Program()
        for name in ("_labels", "_inputs", "_constants", "_residents", "_nodes"):
            setattr(other, name, copy.copy(getattr(self, name)))
        return other

    def _names(self) -> dict[int, str]:
        """A distinct name for each value. Errors and plans show them, so the user's come first."""
        wishes = [*self._inputs.items(), *self._outputs.items()]
        wishes += [(label, index) for index, label in enumerate(self._labels)]
        names, taken = {_NO_VALUE: ""}, set()
        for name, index in wishes:
            if index not in names:
                while name in taken:
                    name += "'"
                names[index] = name
                taken.add(name)
        return names

    def _to_graph(self) -> Graph:
        if self._graph is None:
            names = self._names()
            parts, incomplete_nodes = [], []
            for node in self._nodes:
                operands, results = ([names[i] for i in v] for v in (node.operands, node.results))
                encoded = encode_node(node.op, operands, results, node.attributes)
                if node.attribute_inputs:
                    incomplete_nodes.append((encoded, node.attribute_inputs))
                else:
                    parts.append(node_field(encoded))
            aliases = {name: names[index] for name, index in self._outputs.items()}
            outputs = list(dict.fromkeys(aliases.values()))
            self._graph = Graph(
                serialized=b"".join(parts) + serialize(pb.Program, outputs=outputs),
                inputs=list(self._inputs),
                outputs=outputs,
                ops=frozenset(node.op for node in self._nodes),
                constants=[(names[index], value) for index, value in self._constants.items()],
                incomplete_nodes=incomplete_nodes,
                aliases=aliases,
                is_worth_keeping=True,
                source_lines=[
                    node.source_line
                    for node in sorted(self._nodes, key=lambda n: bool(n.attribute_inputs))
                ],
            )
        return self._graph
