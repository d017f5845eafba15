"""What users pass as operands and attributes, checked and put in the form that is sent."""

import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fanfold import _protocol
from fanfold._errors import Error, check_text, invalid
from fanfold._memory.arrays import Array, Kind, dtype_name, to_numpy
from fanfold._protocol import pb, serialize

_ATTRIBUTES = _protocol.field_key(pb.Node, "attributes")


@dataclass(frozen=True)
class Handle:
    """A resident tensor, usable as any operand or input of a client in its namespace.

    As an operand it stands for whatever the name holds when the request runs. The other fields
    tell what it held when the handle was made.
    """

    __module__ = "fanfold"

    name: str
    dtype: str
    shape: tuple[int, ...]
    version: int
    namespace: str
    _kind: Kind = field(default="numpy", repr=False, compare=False)


@dataclass(frozen=True)
class Plain:
    """A number or list with no dtype, as a serialized Tensor that has no name yet."""

    tensor: bytes
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Resident:
    """A reference to a resident tensor."""

    name: str
    namespace: str | None = None  # Where known, it must be the client's.


Operand = Array | Plain | Resident


def to_operand(value: Any) -> tuple[Operand, Kind | None]:
    """The operand, and the framework that it came from. A plain number or list has none."""
    if type(value) is not np.ndarray:
        if isinstance(value, Handle):
            return Resident(value.name, value.namespace), value._kind
        if isinstance(value, int | float | list | tuple | range) and not isinstance(
            value, np.generic
        ):
            return _to_plain(value), None
    return to_numpy(value)


def plain_array(value: Any) -> Array:
    """A number or a nested list of them, in the dtype that NumPy gives it."""
    first = value
    while isinstance(first, list | tuple) and first:
        if first[0] is first:
            raise invalid("the list contains itself")
        first = first[0]
    if isinstance(first, Handle) or (hasattr(first, "ndim") and first.ndim > 0):
        raise invalid("a list of arrays is ambiguous: pass each as an operand, or stack them")
    try:
        array = np.array(value)
        too_wide = array.dtype in (np.uint64, object)
        if too_wide and all(isinstance(number, numbers.Real) for number in array.flat):
            fits = all(isinstance(n, numbers.Integral) and int(n) < 1 << 63 for n in array.flat)
            array = array.astype(np.int64 if fits and array.dtype != object else np.float64)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise invalid(f"not a number or a rectangular list of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise invalid("a list may hold only real numbers or bools")
    return array


def _to_plain(value: Any) -> Plain:
    array = plain_array(value)
    typed_list = {"f": "floats", "i": "ints", "u": "ints", "b": "bools"}[array.dtype.kind]
    elements = {typed_list: array.ravel().tolist()}
    return Plain(serialize(pb.Tensor, shape=array.shape, **elements), array.shape)


def check_named(tensors: Any) -> Mapping[str, Any]:
    """Requires a dict from names to values that can be stored."""
    if not isinstance(tensors, Mapping):
        raise invalid(f"expected a dict of tensors or a file's path, not {type(tensors).__name__}")
    for name, value in tensors.items():
        if not check_text(name, "a resident tensor's name"):
            raise invalid("every tensor needs a name")
        try:
            if isinstance(to_operand(value)[0], Resident):
                raise invalid("expected an array; to copy a resident tensor, get it first")
        except Error as error:
            raise invalid(f"{name!r}: {error.message}") from None
    return tensors


def _attribute_value(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"text": value}
    if name == "dtype":
        return {"text": dtype_name(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool):
        return {"flag": value}
    if isinstance(value, int):
        return {"integer": value}
    if isinstance(value, numbers.Real):
        return {"number": float(value)}
    if isinstance(value, list | tuple | range):
        return {"ints": [operator.index(item) for item in value]}
    raise TypeError


def encode_attributes(attributes: Mapping[str, Any], key: bytes = _ATTRIBUTES) -> bytes:
    """The attributes, by default as part of a serialized Node. None leaves one at its default."""
    parts = []
    for name, value in attributes.items():
        if value is None:
            continue
        try:
            attribute = serialize(pb.Attribute, name=name, **_attribute_value(name, value))
        except (TypeError, ValueError):
            raise invalid(
                f"attribute {name} must be text, a flag, a number, or a list of 64-bit integers,"
                f" not {value!r:.80}"
            ) from None
        parts.append(_protocol.field(key, attribute))
    return b"".join(parts)
