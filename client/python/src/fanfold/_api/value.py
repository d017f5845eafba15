"""The values of a program, and their operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fanfold._errors import invalid

if TYPE_CHECKING:
    from fanfold._api.program import Program


class Value:
    """An input of a program or a result of one of its nodes. Operators add nodes."""

    __module__ = "fanfold"
    __slots__ = ("_index", "_program")

    # Makes `array + value` come here, where NumPy would add the value to each element.
    __array_ufunc__ = None

    def __init__(self, program: Program, index: int) -> None:
        self._program = program
        self._index = index

    def __repr__(self) -> str:
        return f"<fanfold.Value {self._program._labels[self._index]}>"

    def __bool__(self) -> bool:
        raise invalid(f"{self!r} has no elements until its program runs; use Program.where")

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Any) -> Value:
        return self._program.add(self, other)

    def __radd__(self, other: Any) -> Value:
        return self._program.add(other, self)

    def __sub__(self, other: Any) -> Value:
        return self._program.sub(self, other)

    def __rsub__(self, other: Any) -> Value:
        return self._program.sub(other, self)

    def __mul__(self, other: Any) -> Value:
        return self._program.mul(self, other)

    def __rmul__(self, other: Any) -> Value:
        return self._program.mul(other, self)

    def __truediv__(self, other: Any) -> Value:
        return self._program.div(self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self._program.div(other, self)

    def __floordiv__(self, other: Any) -> Value:
        return self._program.floor_div(self, other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self._program.floor_div(other, self)

    def __mod__(self, other: Any) -> Value:
        return self._program.floor_mod(self, other)

    def __rmod__(self, other: Any) -> Value:
        return self._program.floor_mod(other, self)

    def __pow__(self, other: Any) -> Value:
        return self._program.pow(self, other)

    def __rpow__(self, other: Any) -> Value:
        return self._program.pow(other, self)

    def __matmul__(self, other: Any) -> Value:
        return self._program.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return self._program.matmul(other, self)

    def __and__(self, other: Any) -> Value:
        return self._program.logical_and(self, other)

    def __rand__(self, other: Any) -> Value:
        return self._program.logical_and(other, self)

    def __or__(self, other: Any) -> Value:
        return self._program.logical_or(self, other)

    def __ror__(self, other: Any) -> Value:
        return self._program.logical_or(other, self)

    def __lt__(self, other: Any) -> Value:
        return self._program.less(self, other)

    def __le__(self, other: Any) -> Value:
        return self._program.less_equal(self, other)

    def __gt__(self, other: Any) -> Value:
        return self._program.greater(self, other)

    def __ge__(self, other: Any) -> Value:
        return self._program.greater_equal(self, other)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self._program.equal(self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return self._program.not_equal(self, other)

    def __neg__(self) -> Value:
        return self._program.neg(self)

    def __abs__(self) -> Value:
        return self._program.abs(self)

    def __invert__(self) -> Value:
        return self._program.logical_not(self)
