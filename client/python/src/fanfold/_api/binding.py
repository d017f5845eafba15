"""From the arguments of run, grad and explain to a request, and from its results to the user's."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from fanfold._api.program import Program
from fanfold._calls.call import Request, Results
from fanfold._calls.graph import (
    WITH_VARYING_RESULTS,
    Graph,
    result_count,
    single_gradient,
    single_op,
)
from fanfold._calls.op_table import OpTable
from fanfold._calls.operands import (
    Handle,
    Operand,
    Resident,
    encode_attributes,
    to_operand,
)
from fanfold._errors import Error, check_text, invalid
from fanfold._memory.arrays import Kind, filled_out, from_numpy, to_destinations
from fanfold._protocol import pb, serialize

Versions = Mapping[str, int] | Mapping[Handle, int]
Finish = Callable[[Results], Any]


class Outputs(dict[str, Any]):
    """A program's outputs by name. `updated` has a new handle for each tensor that it changed.

    `kernel_time` is how many seconds the device took over the batch that held the run, `queue_time`
    how long the run waited for the device, and `batch_size` how many runs that batch held.
    """

    __module__ = "fanfold"

    updated: dict[str, Handle]
    kernel_time: float
    queue_time: float
    batch_size: int

    def _with_report(self, response: Any, updated: dict[str, Handle]) -> "Outputs":
        self.updated = updated
        self.kernel_time = response.kernel_nanos / 1e9
        self.queue_time = response.queue_nanos / 1e9
        self.batch_size = response.batch_size
        return self


class Binder:
    """Builds the requests of one namespace, each with the function that finishes its results."""

    def __init__(self, namespace: str, ops: OpTable) -> None:
        self.ops = ops
        self.namespace = check_text(namespace, "the namespace")
        self._settings = serialize(pb.RunRequest, name_space=namespace, encoding="ENCODING_RAW")

    def name_of(self, tensor: Handle | str) -> str:
        if isinstance(tensor, Handle):
            self._check_namespace(tensor.name, tensor.namespace)
            return tensor.name
        return check_text(tensor, "a resident tensor's name")

    def handle(self, info: Any, kind: Kind = "numpy") -> Handle:
        return Handle(info.name, info.dtype, tuple(info.shape), info.version, self.namespace, kind)

    def guards(self, versions: Versions | None) -> list[Any]:
        if not isinstance(versions, Mapping | None):
            raise invalid('if_version takes a dict, such as {"w": 3}')
        guards = []
        for tensor, version in (versions or {}).items():
            name = self.name_of(tensor)
            try:
                guards.append(pb.VersionGuard(name=name, version=operator.index(version)))
            except (TypeError, ValueError):
                raise invalid(f"if_version: {version!r} is not a version of {name!r}") from None
        return guards

    def run(
        self,
        method: Literal["run", "explain"],
        op: str | Program,
        operands: Sequence[Any],
        inputs: Mapping[str, Any] | None,
        out: Any,
        versions: Versions | None,
        attributes: Mapping[str, Any],
    ) -> tuple[Request, Finish]:
        if isinstance(op, Program):
            if operands or attributes:
                raise invalid("a program takes its values as inputs={name: value}")
            return self._program(method, op._to_graph(), inputs, out, versions)
        if not isinstance(op, str):
            raise invalid(f"expected the name of an op or a Program, not {type(op).__name__}")
        if inputs is not None:
            raise invalid(f"inputs= is for a Program; {op} takes its operands by position")
        traits = self.ops.traits(op)
        varying = op.lower() in WITH_VARYING_RESULTS
        if varying:
            traits = traits._replace(results=result_count(op, attributes))
        encoded = encode_attributes(attributes) if attributes else b""
        graph = single_op(op, traits, len(operands), encoded)
        if traits.is_update and out is not None:
            raise invalid(f"{op} leaves its result on the server, so it takes no out=")
        outs = _outs_by_position(graph, out)
        values = zip(graph.inputs, operands, strict=True)
        request, kind = self._request(method, graph, {}, values, outs, versions)

        def finish(results: Results) -> Any:
            if traits.is_update:
                name = operands[0].name
                return next(
                    self.handle(t, kind) for t in results.response.updated if t.name == name
                )
            values = _deliver(results, outs, kind)
            return values[0] if len(values) == 1 and not varying else tuple(values)

        return request, finish

    def grad(
        self,
        op: str,
        operands: Sequence[Any],
        upstream: Any,
        out: Any,
        versions: Versions | None,
        attributes: Mapping[str, Any],
    ) -> tuple[Request, Finish]:
        if not isinstance(op, str):
            raise invalid("grad takes the name of an op; in a program, use Program.grad")
        seed = [] if upstream is None else [upstream]
        traits, encoded = self.ops.traits(op), encode_attributes(attributes)
        graph = single_gradient(op, traits, len(operands), encoded, bool(seed))
        outs = _outs_by_position(graph, out)
        values = zip(graph.inputs, [*operands, *seed], strict=True)
        request, kind = self._request("run", graph, {}, values, outs, versions)
        return request, lambda results: tuple(_deliver(results, outs, kind))

    def _program(
        self,
        method: Literal["run", "explain"],
        graph: Graph,
        inputs: Mapping[str, Any] | None,
        out: Any,
        versions: Versions | None,
    ) -> tuple[Request, Finish]:
        inputs = _check_names("inputs", inputs, graph.inputs)
        named_outs = _check_names("out", out, graph.aliases)
        outs = {graph.aliases[name]: a for name, a in named_outs.items() if a is not None}
        if len(outs) < sum(array is not None for array in named_outs.values()):
            raise invalid("out= names two outputs that are the same value; give one of them")
        # Inputs go in the program's order, so the dict's order does not change the cache key.
        values = [(name, inputs[name]) for name in graph.inputs if name in inputs]
        request, kind = self._request(method, graph, inputs, values, outs, versions)

        def finish(results: Results) -> Outputs:
            outputs = Outputs()
            taken = set(outs)
            for name, value in graph.aliases.items():
                array = results.arrays[value]
                if array is None:
                    outputs[name] = named_outs.get(name)
                elif named_outs.get(name) is not None:
                    outputs[name] = filled_out(named_outs[name], array)
                else:
                    outputs[name] = from_numpy(array.copy() if value in taken else array, kind)
                    taken.add(value)
            updated = {t.name: self.handle(t, kind) for t in results.response.updated}
            return outputs._with_report(results.response, updated)

        return request, finish

    def _request(
        self,
        method: Literal["run", "explain"],
        graph: Graph,
        attribute_inputs: Mapping[str, Any],
        values: Iterable[tuple[str, Any]],
        outs: Mapping[str, Any],
        versions: Versions | None,
    ) -> tuple[Request, Kind]:
        """The request, and the framework of its results.

        The first operand that is not a NumPy array decides. Handles count only if no operand is an
        array.
        """
        kind: Kind | None = None
        handle_kind: Kind | None = None
        inputs: list[tuple[str, Operand]] = []
        for name, value in values:
            try:
                operand, own_kind = to_operand(value)
            except Error as error:
                raise invalid(f"{name}: {error.message}") from None
            inputs.append((name, operand))
            if type(operand) is Resident:
                handle_kind = handle_kind or own_kind
            elif own_kind and kind in (None, "numpy"):
                kind = own_kind
        inputs += graph.constants

        attributes = graph.attributes_from(attribute_inputs)
        head = self._settings
        resident = False
        if versions is not None:
            head += serialize(pb.RunRequest, if_version=self.guards(versions))
            resident = True
        for _, operand in inputs:
            if type(operand) is Resident:
                self._check_namespace(operand.name, operand.namespace)
                resident = True
        updates = resident and method == "run" and self.ops.may_update(graph.ops)
        outputs = graph.outputs if method == "run" else ()
        destinations = to_destinations(outs) if outs else {}
        request = Request(
            method, head, inputs, outputs, destinations, resident, updates, graph, attributes
        )
        return request, kind or handle_kind or "numpy"

    def _check_namespace(self, name: str, namespace: str | None) -> None:
        if namespace is not None and namespace != self.namespace:
            raise invalid(
                f"the handle of {name!r} is from namespace {namespace!r},"
                f" and this client is in {self.namespace!r}"
            )


def _check_names(what: str, given: Any, known: Iterable[str]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise invalid(f"{what}= takes a dict for a program, not {type(given).__name__}")
    if unknown := given.keys() - known:
        names = ", ".join(map(repr, itertools.islice(known, 20))) or "none"
        raise invalid(f"{what}= has the unknown name {unknown.pop()!r}; the program has {names}")
    return dict(given)


def _outs_by_position(graph: Graph, out: Any) -> dict[str, Any]:
    if out is None:
        return {}
    arrays = out if isinstance(out, tuple | list) else [out]
    if len(arrays) != len(graph.outputs):
        raise invalid(f"out= must have {len(graph.outputs)} entries, each an array or None")
    return {name: a for name, a in zip(graph.outputs, arrays, strict=True) if a is not None}


def _deliver(results: Results, outs: Mapping[str, Any], kind: Kind) -> list[Any]:
    return [
        None
        if array is None
        else filled_out(outs[name], array)
        if name in outs
        else from_numpy(array, kind)
        for name, array in results.arrays.items()
    ]
