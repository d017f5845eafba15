"""From a Job's tensors to a RoundRequest, and from its results to what the call returns."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fanfold._errors import invalid
from fanfold._memory.arrays import (
    DTYPE_NAMES,
    DTYPES,
    Array,
    Kind,
    check_apart,
    describe,
    filled_out,
    to_destination,
    to_numpy,
    wire_dtype,
)
from fanfold._memory.cuda import Staging
from fanfold._memory.pool import Pool, allocate
from fanfold._protocol import pb, tied_names
from fanfold._rounds.compression.codec import Codec
from fanfold._rounds.compression.encoder import Encoding
from fanfold._rounds.parts import Part, Parts, by_number, part_numbers
from fanfold._rounds.round import Probe, RoundRequest
from fanfold._rounds.tensors import (
    Layout,
    Tensors,
    check_out,
    deliver,
    label,
    take_out,
    tie_indices,
)
from fanfold._rounds.trees import LONE, Structure, from_wire


@dataclass(frozen=True, slots=True)
class Caller:
    """What a request needs to know of the worker that makes it."""

    rank: int
    world_size: int
    buffers: Pool
    elastic: bool
    can_share_ties: bool


def with_ties_once(
    caller: Caller,
    fields: Any,
    tensors: Tensors,
    amend: Callable[[RoundRequest], None] | None = None,
) -> RoundRequest:
    """For a kind without parts. `amend` is given the request once its tensors are known."""

    def request(travelling: Tensors) -> RoundRequest:
        made = RoundRequest(fields, travelling, lambda arrays, step: deliver(tensors, arrays))
        if amend:
            amend(made)
        return made

    if not (tensors.ties and caller.can_share_ties):
        return request(tensors)
    if caller.elastic:
        return replace(request(tensors), tied=tensors.ties)

    def then(answer: Any) -> RoundRequest:
        return request(tensors.without(tied_names([*tensors.arrays], answer)))

    return _probing(
        fields, Probe([tensors.arrays], tie_indices(tensors.arrays, tensors.ties), then)
    )


def encoding_of(codec: Codec, request: RoundRequest) -> Encoding:
    """The request's encoding, without error feedback."""
    averaged = set(request.fields.average)
    sizes = {
        name: codec.encoded_bytes(array.size)
        for name, array in request.tensors.arrays.items()
        if codec.applies_to(array) and name not in averaged
    }
    return Encoding(codec, sizes)


def leaves_remainder(request: RoundRequest) -> bool:
    """Whether the request has encoded tensors that the server will read."""
    unread = request.fields.HasField("weight") and request.fields.weight == 0
    return bool(request.encoding and request.encoding.sizes) and not unread


# How the parts that a rank receives make its result: the one part as it is, along a new first axis,
# along their own first axis, or as a list of trees.
Join = Literal["only", "stack", "concatenate", "list"]


class PartedCall:
    """One call of a kind with parts. `request` may be called once."""

    def __init__(self, caller: Caller, verb: str, fields: Any, join: Join) -> None:
        self._caller, self._verb, self._fields, self._join = caller, verb, fields, join
        self._given, self._received = part_numbers(
            verb, caller.rank, caller.world_size, fields.root
        )
        self._from_any_rank = verb == "recv" and not fields.HasField("peer")
        self._tensors = Tensors()
        self._pieces: dict[str, Sequence[Array]] = {}
        self._results: list[Tensors] = []  # One for each tree that the call returns.
        self._out_structure: Structure | None = None
        self.rows: int | None = None  # How many each result must have, if the caller has said.

    def request(
        self,
        tensors: Tensors,
        out: Any,
        staging: Staging,
        split: Callable[[str, Array], Sequence[Array]] = lambda name, array: [array],
        predict: Callable[[Sequence[Array]], list[Layout]] | None = None,
    ) -> RoundRequest:
        """`split` cuts a tensor into a piece for each part that is given, in rank order.

        `predict` takes those pieces, and gives the tensor's layout in each part that is received.
        Without it, the server is asked.
        """
        self._tensors = tensors
        self._pieces = {name: split(name, array) for name, array in tensors.arrays.items()}
        self._take_out(out, staging)
        if self._given and self._verb in ("send", "scatter") and tensors.structure:
            labels = {
                n: kind if isinstance(kind, str) else "torch" for n, kind in tensors.kinds.items()
            }
            self._fields = _copy(self._fields, tree=tensors.structure.to_wire(labels))
        shares_ties = tensors.ties and self._caller.can_share_ties
        if predict and not shares_ties:
            return self._planned({n: predict(own) for n, own in self._pieces.items()}, {})

        def then(answer: Any) -> RoundRequest:
            if answer.match:
                self._fields = _copy(self._fields, match=answer.match, peer=answer.peer)
            layouts = (
                {name: predict(own) for name, own in self._pieces.items()}
                if predict
                else self._read(answer)
            )
            return self._planned(layouts, tied_names([*layouts], answer))

        given = list(self._given_parts({}).values())
        ties = tie_indices(tensors.arrays, tensors.ties) if shares_ties and given else []
        return _probing(self._fields, Probe(given, ties, then))

    def _take_out(self, out: Any, staging: Staging) -> None:
        count = len(self._received) if self._join == "list" else min(1, len(self._received))
        self._results = [
            replace(self._tensors, ties=dict(self._tensors.ties)) for _ in range(count)
        ]
        if out is None or not count:
            return
        if self._join == "list" and not (isinstance(out, list | tuple) and len(out) == count):
            raise invalid(
                f"with stack=False, out= must be a list with an entry for each of {count} ranks"
            )
        for result, own in zip(self._results, out if self._join == "list" else [out], strict=True):
            self._out_structure = take_out(result, own, staging)
        if count > 1:
            arrays, outs = {}, {}
            for rank, result in enumerate(self._results):
                for name, array in result.destinations.items():
                    path = f"{rank}/{name}".rstrip("/")
                    arrays[path], outs[path] = array, result.outs[name]
            check_apart(arrays, outs)

    def _given_parts(self, tied: Mapping[str, str]) -> dict[int, Part]:
        pieces = {name: own for name, own in self._pieces.items() if name not in tied}
        parts = [{name: own[i] for name, own in pieces.items()} for i in range(len(self._given))]
        return by_number(self._given, parts)

    def _read(self, answer: Any) -> dict[str, list[Layout]]:
        """Each tensor's layout in each part that is received. It also adopts a sender's tree."""
        ascending: dict[str, list[Layout]] = {name: [] for name in self._pieces}
        for tensor in answer.tensors:
            ascending.setdefault(tensor.name, []).append(
                (DTYPES[tensor.dtype], tuple(tensor.shape))
            )
        if not self._given and not self._pieces:
            self._adopt_tree(answer.tree, ascending)
        place = {number: i for i, number in enumerate(sorted(self._received))}
        return {
            n: [own[place[number]] for number in self._received] for n, own in ascending.items()
        }

    def _adopt_tree(self, tree: bytes, names: Mapping[str, object]) -> None:
        (result,) = self._results
        if tree:
            labels, result.structure = from_wire(tree)
            result.kinds = {name: _kind_here(text) for name, text in labels.items()}
        if self._out_structure and self._out_structure.fits(names):
            result.structure = self._out_structure

    def _planned(
        self, layouts: Mapping[str, list[Layout]], tied: Mapping[str, str]
    ) -> RoundRequest:
        """The round's own request, with memory for its results."""
        received: list[Part] = [{} for _ in self._received]
        wholes: list[dict[str, Array]] = []
        for index, result in enumerate(self._results):
            whole = {name: self._joined(name, own, index) for name, own in layouts.items()}
            check_out(result, whole, self._describe_result(index))
            result.ties = {**tied, **result.ties}
            arrays = {
                name: result.destinations[name]
                if name in result.destinations
                else allocate(shape, dtype, self._caller.buffers)
                for name, (dtype, shape) in whole.items()
                if name not in tied
            }
            wholes.append(arrays | {name: arrays[first] for name, first in tied.items()})
            parts = received[index : index + 1] if self._join == "list" else received
            for name, array in arrays.items():
                for part, piece in zip(parts, self._cut(array, layouts[name]), strict=True):
                    part[name] = piece

        def value(arrays: dict[str, Array], step: int) -> Any:
            trees = [deliver(*pair) for pair in zip(self._results, wholes, strict=True)]
            if self._from_any_rank:
                return self._fields.peer, trees[0]
            return (trees if self._join == "list" else trees[0]) if trees else None

        parts_by_number = Parts(self._given_parts(tied), by_number(self._received, received))
        return RoundRequest(self._fields, Tensors(), value, parts=parts_by_number)

    def _describe_result(self, index: int) -> str:
        sender = {"recv": self._fields.peer, "scatter": self._fields.root}.get(self._verb)
        sender = index if self._join == "list" else sender
        return "the result" if sender is None else f"what rank {sender} gave"

    def _joined(self, name: str, layouts: list[Layout], index: int) -> Layout:
        dtype, shape = layouts[index]
        if self.rows is not None and shape[:1] != (self.rows,):
            raise invalid(
                f"{label(name)}sizes= has {self.rows} rows for rank {self._caller.rank}, but"
                f" {self._describe_result(index)} it is {describe(DTYPE_NAMES[dtype], shape)}"
            )
        if self._join == "stack":
            return dtype, (len(layouts), *shape)
        if self._join != "concatenate":
            return dtype, shape
        for rank, (_, other) in enumerate(layouts):
            if not other or other[1:] != shape[1:]:
                ours, theirs = (describe(DTYPE_NAMES[dtype], sizes) for sizes in (other, shape))
                raise invalid(
                    f"{label(name)}rank {rank} gave {ours} and rank 0 gave {theirs}, which may"
                    " differ only along the first axis"
                )
        return dtype, (sum(own[0] for _, own in layouts), *shape[1:])

    def _cut(self, whole: Array, layouts: list[Layout]) -> Sequence[Array]:
        if self._join == "stack":
            return [whole[rank, ...] for rank in range(len(layouts))]
        if self._join == "concatenate":
            return _cut_rows(whole, [shape[0] for _, shape in layouts])
        return [whole]


def layout_of(array: Array) -> Layout:
    return wire_dtype(array), array.shape


def split_rows(
    name: str, array: Array, sizes: Sequence[int] | None, world_size: int
) -> list[Array]:
    """A run of rows for each rank. Without `sizes` the runs are equal."""
    if not array.ndim:
        raise _refusal(name, array, "has no first axis to split among the ranks")
    if sizes is None and len(array) % world_size:
        raise _refusal(name, array, f"cannot be split evenly among {world_size} ranks; give sizes=")
    if sizes is not None and sum(sizes) != len(array):
        raise _refusal(name, array, f"has {len(array)} rows, but sizes= adds up to {sum(sizes)}")
    return _cut_rows(array, sizes or [len(array) // world_size] * world_size)


def unstack(name: str, array: Array, world_size: int) -> list[Array]:
    """One row for each rank, without the first axis."""
    if array.shape[:1] != (world_size,):
        raise _refusal(
            name,
            array,
            f"must have one row for each of {world_size} ranks. Each array of a tree is"
            " split, so stack a list of the ranks' arrays, or give sizes= for runs of rows. Ranks"
            " other than the root may pass None, with their buffers as out=",
        )
    return [array[rank, ...] for rank in range(world_size)]


def between_buffers(
    caller: Caller,
    verb: str,
    fields: Any,
    given: Sequence[Sequence[Any]],
    received: Sequence[Sequence[Any]],
    staging: Staging,
) -> RoundRequest:
    """A round with parts, for a caller that has a list of tensors for each, in rank order.

    Its value is the peer of a send or a receive.
    """

    def named(tensors: Sequence[Any], convert: Callable[[Any], Array]) -> Part:
        names = [f"{i:06}" for i in range(len(tensors))] if len(tensors) > 1 else [LONE]
        return dict(zip(names, map(convert, tensors), strict=False))

    sources = [named(part, lambda tensor: to_numpy(tensor, staging)[0]) for part in given]
    results = [named(part, lambda tensor: to_destination(tensor, staging)) for part in received]
    numbers = part_numbers(verb, caller.rank, caller.world_size, fields.root)
    parts = Parts(by_number(numbers[0], sources), by_number(numbers[1], results))

    def request(fields: Any) -> RoundRequest:
        def value(arrays: dict[str, Array], step: int) -> Any:
            for outs, part in zip(received, results, strict=True):
                for out, destination in zip(outs, part.values(), strict=True):
                    filled_out(out, destination)
            return fields.peer

        return RoundRequest(fields, Tensors(), value, parts=parts)

    if verb not in ("send", "recv"):
        return request(fields)
    return _probing(
        fields,
        Probe(
            sources, [], lambda answer: request(_copy(fields, match=answer.match, peer=answer.peer))
        ),
    )


def _refusal(name: str, array: Array, why: str) -> Exception:
    return invalid(f"{label(name)}{describe(DTYPE_NAMES[array.dtype], array.shape)} {why}")


def _probing(fields: Any, probe: Probe) -> RoundRequest:
    return RoundRequest(fields, Tensors(), lambda arrays, step: None, probe=probe)


def _copy(fields: Any, **changes: Any) -> Any:
    copy = pb.Contribution()
    copy.CopyFrom(fields)
    copy.MergeFrom(pb.Contribution(**changes))
    return copy


def _cut_rows(array: Array, sizes: Sequence[int]) -> list[Array]:
    return [array[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _kind_here(text: str) -> Kind:
    """The sender's framework, if this process uses it too."""
    if text == "torch" and text in sys.modules:
        return "torch"
    return "jax" if text == "jax" and text in sys.modules else "numpy"
