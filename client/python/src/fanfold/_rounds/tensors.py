"""The tensors of a round as the user gives them, and its result in the same form."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from fanfold._calls.operands import plain_array
from fanfold._errors import Error, invalid
from fanfold._memory.arrays import (
    DTYPE_NAMES,
    Array,
    Kind,
    byte_view,
    check_apart,
    check_writable,
    describe,
    filled_out,
    from_numpy,
    is_dense,
    to_destination,
    to_numpy,
    wire_dtype,
)
from fanfold._memory.cuda import Staging
from fanfold._rounds.trees import LONE, ONE_LEAF, Structure, flatten, is_array

_Key = TypeVar("_Key", str, tuple[int, str])


@dataclass(slots=True)
class Tensors:
    """A round's tensors, and any `out` for its results, by name."""

    kinds: dict[str, Kind] = field(default_factory=dict)  # The framework of each, in their order.
    arrays: dict[str, Array] = field(default_factory=dict)  # Sorted by name, as they are sent.
    outs: dict[str, Any] = field(default_factory=dict)  # The caller's own objects for out=.
    # Views of `outs`. Of tied tensors whose outs are one too, only the first has one.
    destinations: dict[str, Array] = field(default_factory=dict)
    structure: Structure | None = None  # With none, a result is a flat dict or a lone tensor.
    # For each tensor that is the same memory as one that sorts before it, the first such name.
    ties: dict[str, str] = field(default_factory=dict)

    def without(self, tied: Mapping[str, str]) -> "Tensors":
        """The tensors that travel, once all ranks have agreed on the `tied` ones."""
        arrays = {name: array for name, array in self.arrays.items() if name not in tied}
        destinations = {n: array for n, array in self.destinations.items() if n not in tied}
        return replace(self, arrays=arrays, destinations=destinations)


def to_tensors(value: Any, staging: Staging) -> Tensors:
    """Checks a round's argument. The arrays may be read once `staging` has been waited for."""
    leaves, structure = flatten(value)
    if value is None:
        raise invalid(
            "expected an array or a tree of them, not None; only in scatter may ranks other"
            " than the root pass None"
        )
    converted = {name: _to_array(name, leaf, staging) for name, leaf in leaves.items()}
    kinds = {name: kind for name, (_, kind) in converted.items()}
    arrays = {name: converted[name][0] for name in sorted(converted)}
    return Tensors(kinds, arrays, {}, {}, structure, _find_ties(arrays))


def take_out(tensors: Tensors, out: Any, staging: Staging) -> Structure:
    """Gives the tensors an out=, and returns its structure. `check_out` must follow."""
    tensors.outs, structure = flatten(out, keep_lists=True)
    destinations = {}
    for name, leaf in tensors.outs.items():
        try:
            destinations[name] = to_destination(leaf, staging)
        except Error as error:
            raise invalid(label(name) + error.message) from None
    for name, first in _find_ties(destinations).items():
        # A rank that only receives has nothing but its out= to say what is tied.
        if not tensors.arrays or tensors.ties.get(name) == first:
            tensors.ties[name] = first
            del destinations[name]
    check_apart(destinations, tensors.outs)
    tensors.destinations = destinations
    return structure


Layout = tuple[np.dtype[Any], tuple[int, ...]]


def check_out(tensors: Tensors, results: Mapping[str, Layout], what: str = "the result") -> None:
    """Requires each entry of out= to fit the result of its name."""
    if tensors.outs and (LONE in tensors.outs) != (LONE in results):
        raise invalid(f"out= must be one array if {what} is one, and else a dict or tree like it")
    if unknown := tensors.outs.keys() - results.keys():
        raise invalid(f"out= has the unknown name {min(unknown)!r}, which {what} lacks")
    for name in tensors.outs:
        destination = tensors.destinations[
            name if name in tensors.destinations else tensors.ties[name]
        ]
        dtype, shape = results[name]
        if destination.dtype != dtype or destination.shape != shape:
            given = describe(DTYPE_NAMES[destination.dtype], destination.shape)
            needed = describe(DTYPE_NAMES[dtype], shape)
            raise invalid(f"{label(name)}out= is {given}, but {what} is {needed}")


def to_tensors_with_out(
    value: Any, out: Any, staging: Staging, leading: tuple[int, ...] = ()
) -> Tensors:
    """For a result that has its tensor's shape behind the `leading` axes."""
    if out is value and not leading and is_array(value):
        # The commonest call, whose checks would otherwise be a good part of a small round's time.
        array, kind = to_numpy(value, staging)
        if isinstance(kind, str):
            arrays = {LONE: check_writable(value, array, kind)}
            return Tensors({LONE: kind}, arrays, {LONE: out}, arrays, ONE_LEAF)
    tensors = to_tensors(value, staging)
    if out is not None:
        take_out(tensors, out, staging)
        check_out(
            tensors, {n: (wire_dtype(a), leading + a.shape) for n, a in tensors.arrays.items()}
        )
    return tensors


def to_dense(array: Array) -> Array:
    return array if is_dense(array) else np.array(array, wire_dtype(array), order="C")


def safe_from_results(
    arrays: dict[_Key, Array], destinations: Mapping[_Key, Array]
) -> dict[_Key, Array]:
    """The arrays, with a copy in place of each that a result could overwrite before it is read.

    An array that is exactly its own destination needs none: each byte leaves before its result
    arrives.
    """
    if not destinations or arrays is destinations:
        return arrays
    spans = _spans_of(destinations)
    safe = {}
    for key, array in arrays.items():
        array = to_dense(array)
        overlapped = _last_overlapped(array, spans)
        safe[key] = (
            array if overlapped in (None, (array.ctypes.data, array.nbytes, key)) else array.copy()
        )
    return safe


def any_overlap(arrays: Mapping[str, Array], destinations: Mapping[str, Array]) -> bool:
    """Whether a result would be written over any of the dense arrays."""
    spans = _spans_of(destinations)
    return any(_last_overlapped(array, spans) for array in arrays.values()) if spans else False


def _spans_of(destinations: Mapping[_Key, Array]) -> list[tuple[int, int, _Key]]:
    """The start, size and key of each, in the order of their addresses."""
    return sorted((d.ctypes.data, d.nbytes, key) for key, d in destinations.items() if d.size)


def _last_overlapped(
    array: Array, spans: list[tuple[int, int, _Key]]
) -> tuple[int, int, _Key] | None:
    start = array.ctypes.data
    before_end = bisect.bisect(spans, (start + array.nbytes,))
    return spans[before_end - 1] if before_end and sum(spans[before_end - 1][:2]) > start else None


def deliver(tensors: Tensors, results: Mapping[str, Array]) -> Any:
    """The results in the caller's structure and kinds, copied to any out= that they are not in.

    Results that the structure has no place for make it a flat dict. They come last there, in the
    framework of the first tensor. A tied tensor may be missing from `results`.
    """
    first_kind: Kind = next(iter(tensors.kinds.values()), "numpy")
    values: dict[str, Any] = {}
    tied = _still_tied(tensors, results) if tensors.ties else {}
    if tied:
        results = {**results, **{name: results[first] for name, first in tied.items()}}
    for name, result in results.items():
        if (destination := tensors.destinations.get(name)) is not None:
            if result is not destination:
                np.copyto(destination, result)
            values[name] = filled_out(tensors.outs[name], destination)
        elif name not in tied:
            values[name] = from_numpy(result, tensors.kinds.get(name, first_kind))
    for name, first in tied.items():
        if name not in tensors.destinations:
            values[name] = tensors.outs.get(name, values[first])
    if LONE in values:
        return values[LONE]
    if tensors.structure and tensors.structure.fits(values):
        return tensors.structure.build(values)
    return {name: values[name] for name in {**tensors.kinds, **values} if name in values}


def tie_indices(arrays: Mapping[str, Array], ties: Mapping[str, str]) -> list[int]:
    """The ties as Contribution.ties has them."""
    indices = {name: i for i, name in enumerate(arrays)}
    return [indices[ties.get(name, name)] for name in arrays]


def label(name: str) -> str:
    """What goes before an error about one leaf."""
    return "" if name == LONE else f"{name!r}: "


def _still_tied(tensors: Tensors, results: Mapping[str, Array]) -> dict[str, str]:
    """The ties whose results are one. Those that travelled apart must have the same bytes."""
    tied = {}
    for name, first in sorted(tensors.ties.items()):
        if first in results and (name not in results or same_bytes(results[name], results[first])):
            tied[name] = first
        elif name in tensors.outs and name not in tensors.destinations:
            raise invalid(
                f"out= for {name!r} overlaps that for {first!r}, but their results differ, since"
                " another rank has not tied them"
            )
    return tied


def same_bytes(a: Array, b: Array) -> bool:
    if a is b:
        return True
    same_layout = (a.dtype, a.shape) == (b.dtype, b.shape)
    return same_layout and np.array_equal(byte_view(to_dense(a)), byte_view(to_dense(b)))


def _find_ties(arrays: Mapping[str, Array]) -> dict[str, str]:
    if len(arrays) < 2:
        return {}
    firsts: dict[tuple[Any, ...], str] = {}
    ties = {}
    for name in sorted(arrays):
        if (array := arrays[name]).size:
            view = array.ctypes.data, array.shape, array.strides, array.dtype
            if (first := firsts.setdefault(view, name)) != name:
                ties[name] = first
    return ties


def _to_array(name: str, value: Any, staging: Staging) -> tuple[Array, Kind]:
    try:
        if isinstance(value, str):
            raise invalid("expected an array, a number or None, not str")
        if isinstance(value, int | float | list | tuple | range):
            value = plain_array(value)
        return to_numpy(value, staging)
    except Error as error:
        raise invalid(label(name) + error.message) from None
