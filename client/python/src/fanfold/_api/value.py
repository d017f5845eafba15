"""The values of a program, and their operators."""

from __future__ import annotations

import abc
from typing import Any, NoReturn

from fanfold._api.indexing import steps_of_index
from fanfold._errors import invalid


def either(one: Any, other: Any) -> Any:
    """Whichever of `axis` and `axes` was given."""
    if one is not None and other is not None:
        raise invalid("axis and axes mean the same; give one of them")
    return other if one is None else one


class NodeBuilder(abc.ABC):
    """What a value needs from the program that it belongs to."""

    @abc.abstractmethod
    def _op(self, op: str, /, *operands: Any, **attributes: Any) -> Value:
        """Adds a node that has one result, and returns that result."""

    @abc.abstractmethod
    def _label(self, index: int) -> str:
        """The name that messages use for the value at this position."""


class Value:
    """An input of a program or a result of one of its nodes. Operators add nodes."""

    __module__ = "fanfold"
    __slots__ = ("_index", "_program")

    # Makes `array + value` call __radd__. NumPy would otherwise add the value to each element.
    __array_ufunc__ = None

    def __init__(self, program: NodeBuilder, index: int) -> None:
        self._program = program
        self._index = index

    def __repr__(self) -> str:
        return f"<fanfold.Value {self._program._label(self._index)}>"

    def __bool__(self) -> bool:
        raise invalid(f"{self!r} has no elements until its program runs; use Program.where")

    def __hash__(self) -> int:
        return id(self)

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no length until its program runs; use Program.unstack")

    def __getitem__(self, index: Any) -> Value:
        """NumPy's basic indexing: integers, slices, None and an ellipsis."""
        value = self
        for op, attributes in steps_of_index(index):
            value = self._program._op(op, value, **attributes)
        return value

    @property
    def T(self) -> Value:
        """The axes in reverse order."""
        return self._program._op("transpose", self)

    def reshape(self, *shape: Any) -> Value:
        """Takes the sizes one by one, or as one list."""
        return self._program._op("reshape", self, shape=shape[0] if len(shape) == 1 else shape)

    def sum(self, axis: Any = None, *, axes: Any = None, keepdims: bool | None = None) -> Value:
        return self._program._op("sum", self, axes=either(axis, axes), keepdims=keepdims)

    def __add__(self, other: Any) -> Value:
        return self._program._op("add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self._program._op("add", other, self)

    def __sub__(self, other: Any) -> Value:
        return self._program._op("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self._program._op("sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self._program._op("mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self._program._op("mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return self._program._op("div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self._program._op("div", other, self)

    def __floordiv__(self, other: Any) -> Value:
        return self._program._op("floor_div", self, other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self._program._op("floor_div", other, self)

    def __mod__(self, other: Any) -> Value:
        return self._program._op("floor_mod", self, other)

    def __rmod__(self, other: Any) -> Value:
        return self._program._op("floor_mod", other, self)

    def __pow__(self, other: Any) -> Value:
        return self._program._op("pow", self, other)

    def __rpow__(self, other: Any) -> Value:
        return self._program._op("pow", other, self)

    def __matmul__(self, other: Any) -> Value:
        return self._program._op("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return self._program._op("matmul", other, self)

    def __and__(self, other: Any) -> Value:
        return self._program._op("logical_and", self, other)

    def __rand__(self, other: Any) -> Value:
        return self._program._op("logical_and", other, self)

    def __or__(self, other: Any) -> Value:
        return self._program._op("logical_or", self, other)

    def __ror__(self, other: Any) -> Value:
        return self._program._op("logical_or", other, self)

    def __lt__(self, other: Any) -> Value:
        return self._program._op("less", self, other)

    def __le__(self, other: Any) -> Value:
        return self._program._op("less_equal", self, other)

    def __gt__(self, other: Any) -> Value:
        return self._program._op("greater", self, other)

    def __ge__(self, other: Any) -> Value:
        return self._program._op("greater_equal", self, other)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self._program._op("equal", self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return self._program._op("not_equal", self, other)

    def __neg__(self) -> Value:
        return self._program._op("neg", self)

    def __abs__(self) -> Value:
        return self._program._op("abs", self)

    def __invert__(self) -> Value:
        return self._program._op("logical_not", self)
