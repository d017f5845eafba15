"""The tensors of a round as the user gives them, and its result in the same form."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fanfold._calls.operands import plain_array
from fanfold._errors import Error, check_text, invalid
from fanfold._memory.arrays import (
    DTYPE_NAMES,
    Array,
    Kind,
    describe,
    from_numpy,
    is_dense,
    to_destinations,
    to_numpy,
    wire_dtype,
)

LONE = ""  # The name of a tensor that is in no dict.


@dataclass(slots=True)
class Tensors:
    """A round's tensors, and any `out` for its results, by name."""

    kinds: dict[str, Kind]  # The framework of each, in the caller's order.
    arrays: dict[str, Array]  # Sorted by name, as they are sent.
    outs: dict[str, Any]  # The caller's own objects for out=.
    destinations: dict[str, Array]  # Views of `outs`.


def to_tensors(value: Any, out: Any = None, leading: tuple[int, ...] = ()) -> Tensors:
    """Checks a round's arguments. A result has its tensor's shape behind the `leading` axes."""
    if isinstance(value, Mapping):
        converted = {_check_name(name): _to_array(name, entry) for name, entry in value.items()}
        kinds = {name: kind for name, (_, kind) in converted.items()}
        arrays = {name: converted[name][0] for name in sorted(converted)}
    else:
        array, kind = _to_array(LONE, value)
        kinds, arrays = {LONE: kind}, {LONE: array}
    if out is None:
        return Tensors(kinds, arrays, {}, {})

    if isinstance(out, Mapping) != isinstance(value, Mapping):
        raise invalid("out= must be a dict for a dict of tensors, and one array for one tensor")
    outs = {LONE: out} if LONE in arrays else {k: v for k, v in out.items() if v is not None}
    if unknown := outs.keys() - arrays.keys():
        raise invalid(f"out= has the unknown name {unknown.pop()!r}")
    destinations = to_destinations(outs)
    for name, destination in destinations.items():
        dtype, shape = wire_dtype(arrays[name]), leading + arrays[name].shape
        if destination.dtype != dtype or destination.shape != shape:
            given = describe(DTYPE_NAMES[destination.dtype], destination.shape)
            needed = describe(DTYPE_NAMES[dtype], shape)
            raise invalid(f"{_label(name)}out= is {given}, but the result is {needed}")
    return Tensors(kinds, arrays, outs, destinations)


def to_dense(array: Array) -> Array:
    return array if is_dense(array) else np.array(array, wire_dtype(array), order="C")


def safe_from_results(tensors: Tensors) -> dict[str, Array]:
    """The arrays, with a copy in place of each that a result could overwrite before it is read.

    An array that is exactly its own out= needs none: each byte leaves before its result arrives.
    """
    if not tensors.destinations:
        return tensors.arrays
    spans = sorted(
        (destination.ctypes.data, destination.nbytes, name)
        for name, destination in tensors.destinations.items()
        if destination.size
    )
    safe = {}
    for name, array in tensors.arrays.items():
        array = to_dense(array)
        start = array.ctypes.data
        before_end = bisect.bisect(spans, (start + array.nbytes,))
        if before_end and (nearest := spans[before_end - 1]) != (start, array.nbytes, name):
            array = array.copy() if nearest[0] + nearest[1] > start else array
        safe[name] = array
    return safe


def deliver(tensors: Tensors, results: Mapping[str, Array]) -> Any:
    """The results in the caller's order and kinds, copied to any out= that they are not in.

    Results that the caller did not send come last, in the framework of its first tensor.
    """
    first: Kind = next(iter(tensors.kinds.values()), "numpy")
    values = {}
    for name in {**tensors.kinds, **results}:
        if (destination := tensors.destinations.get(name)) is not None:
            if results[name] is not destination:
                np.copyto(destination, results[name])
            values[name] = tensors.outs[name]
        elif name in results:
            values[name] = from_numpy(results[name], tensors.kinds.get(name, first))
    return values.get(LONE, values)


def _label(name: str) -> str:
    return "" if name == LONE else f"{name!r}: "


def _check_name(name: object) -> str:
    if name == LONE:
        raise invalid("a tensor in a dict needs a name, and this one's is empty")
    return check_text(name, "a tensor's name")


def _to_array(name: str, value: Any) -> tuple[Array, Kind]:
    try:
        if isinstance(value, Mapping):
            raise invalid("a dict of tensors may not hold dicts; flatten it")
        if isinstance(value, list | tuple) and any(getattr(v, "ndim", 0) for v in value[:1]):
            raise invalid("a list of arrays is ambiguous: put them in a dict, or stack them")
        if isinstance(value, int | float | list | tuple | range):
            value = plain_array(value)
        return to_numpy(value)
    except Error as error:
        raise invalid(_label(name) + error.message) from None
