"""A typed method for each op. An attribute left at None takes the server's default."""

import abc
from collections.abc import Sequence
from typing import Any

from fanfold._api.value import NodeBuilder, Value

# An operand is a Value, a Handle, an array, or a plain number or list.
Axes = int | Sequence[int] | Value
Shape = int | Sequence[int] | Value
Setting = float | Value


class Ops(NodeBuilder):
    """The op methods of `Program`, which supplies `_node`."""

    @abc.abstractmethod
    def _node(
        self, op: str, operands: Sequence[Any], results: int, **attributes: Any
    ) -> list[Value]:
        """Adds a node, and returns its results."""

    def _op(self, op: str, /, *operands: Any, **attributes: Any) -> Value:
        return self._node(op, operands, 1, **attributes)[0]

    # Shapes

    def broadcast_args(self, s0: Any, s1: Any) -> Value:
        """The shape that two shapes broadcast to."""
        return self._op("broadcast_args", s0, s1)

    def broadcast_gradient_args(self, s0: Any, s1: Any) -> tuple[Value, Value]:
        """For each of two shapes, the axes to sum its gradient over."""
        r0, r1 = self._node("broadcast_gradient_args", [s0, s1], 2)
        return r0, r1

    def broadcast_to(self, x: Any, shape: Shape) -> Value:
        return self._op("broadcast_to", x, shape=shape)

    def sum_to(self, x: Any, shape: Shape) -> Value:
        """Sums over the axes along which `shape` broadcasts to x's shape."""
        return self._op("sum_to", x, shape=shape)

    def reshape(self, x: Any, shape: Shape) -> Value:
        return self._op("reshape", x, shape=shape)

    def expand_dims(self, x: Any, axis: int) -> Value:
        return self._op("expand_dims", x, axis=axis)

    def transpose(self, x: Any, perm: Sequence[int] | None = None) -> Value:
        return self._op("transpose", x, perm=perm)

    def tile(self, x: Any, multiples: Sequence[int]) -> Value:
        return self._op("tile", x, multiples=multiples)

    def fill(self, value: Any, shape: Shape, dtype: Any = None) -> Value:
        return self._op("fill", value, shape=shape, dtype=dtype)

    def shape(self, x: Any) -> Value:
        return self._op("shape", x)

    # Binary

    def add(self, x: Any, y: Any, *, activation: str | None = None) -> Value:
        return self._op("add", x, y, activation=activation)

    def sub(self, x: Any, y: Any, *, activation: str | None = None) -> Value:
        return self._op("sub", x, y, activation=activation)

    def mul(self, x: Any, y: Any, *, activation: str | None = None) -> Value:
        return self._op("mul", x, y, activation=activation)

    def div(self, x: Any, y: Any, *, activation: str | None = None) -> Value:
        return self._op("div", x, y, activation=activation)

    def div_no_nan(self, x: Any, y: Any) -> Value:
        return self._op("div_no_nan", x, y)

    def pow(self, x: Any, y: Any) -> Value:
        return self._op("pow", x, y)

    def maximum(self, x: Any, y: Any) -> Value:
        return self._op("maximum", x, y)

    def minimum(self, x: Any, y: Any) -> Value:
        return self._op("minimum", x, y)

    def squared_difference(self, x: Any, y: Any) -> Value:
        return self._op("squared_difference", x, y)

    def floor_div(self, x: Any, y: Any) -> Value:
        return self._op("floor_div", x, y)

    def floor_mod(self, x: Any, y: Any) -> Value:
        return self._op("floor_mod", x, y)

    # Masks

    def less(self, x: Any, y: Any) -> Value:
        return self._op("less", x, y)

    def less_equal(self, x: Any, y: Any) -> Value:
        return self._op("less_equal", x, y)

    def greater(self, x: Any, y: Any) -> Value:
        return self._op("greater", x, y)

    def greater_equal(self, x: Any, y: Any) -> Value:
        return self._op("greater_equal", x, y)

    def equal(self, x: Any, y: Any) -> Value:
        return self._op("equal", x, y)

    def not_equal(self, x: Any, y: Any) -> Value:
        return self._op("not_equal", x, y)

    def logical_and(self, x: Any, y: Any) -> Value:
        return self._op("logical_and", x, y)

    def logical_or(self, x: Any, y: Any) -> Value:
        return self._op("logical_or", x, y)

    def logical_not(self, x: Any) -> Value:
        return self._op("logical_not", x)

    def where(self, condition: Any, x: Any, y: Any) -> Value:
        return self._op("where", condition, x, y)

    def clip(self, x: Any, lo: Any, hi: Any) -> Value:
        return self._op("clip", x, lo, hi)

    # Unary

    def neg(self, x: Any) -> Value:
        return self._op("neg", x)

    def abs(self, x: Any) -> Value:
        return self._op("abs", x)

    def square(self, x: Any) -> Value:
        return self._op("square", x)

    def sqrt(self, x: Any) -> Value:
        return self._op("sqrt", x)

    def rsqrt(self, x: Any) -> Value:
        return self._op("rsqrt", x)

    def exp(self, x: Any) -> Value:
        return self._op("exp", x)

    def log(self, x: Any) -> Value:
        return self._op("log", x)

    def tanh(self, x: Any) -> Value:
        return self._op("tanh", x)

    def sigmoid(self, x: Any) -> Value:
        return self._op("sigmoid", x)

    def relu(self, x: Any) -> Value:
        return self._op("relu", x)

    def relu6(self, x: Any) -> Value:
        return self._op("relu6", x)

    def relu_n1_to_1(self, x: Any) -> Value:
        return self._op("relu_n1_to_1", x)

    def cast(self, x: Any, dtype: Any) -> Value:
        return self._op("cast", x, dtype=dtype)

    def stop_gradient(self, x: Any) -> Value:
        return self._op("stop_gradient", x)

    # Reductions

    def sum(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("sum", x, axes=axes, keepdims=keepdims)

    def mean(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("mean", x, axes=axes, keepdims=keepdims)

    def max(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("max", x, axes=axes, keepdims=keepdims)

    def min(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("min", x, axes=axes, keepdims=keepdims)

    def all(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("all", x, axes=axes, keepdims=keepdims)

    def any(self, x: Any, axes: Axes | None = None, *, keepdims: bool | None = None) -> Value:
        return self._op("any", x, axes=axes, keepdims=keepdims)

    def add_n(self, *terms: Any) -> Value:
        """Takes the terms one by one, or as one list of values."""
        first = terms[0] if len(terms) == 1 else None
        if isinstance(first, list | tuple) and any(isinstance(term, Value) for term in first):
            terms = tuple(first)
        return self._op("add_n", *terms)

    # Training

    def matmul(
        self, a: Any, b: Any, *, transpose_a: bool | None = None, transpose_b: bool | None = None
    ) -> Value:
        return self._op("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def argmax(self, x: Any, axis: int | None = None) -> Value:
        return self._op("argmax", x, axis=axis)

    def log_softmax(self, x: Any, axis: int | None = None) -> Value:
        return self._op("log_softmax", x, axis=axis)

    def one_hot(self, indices: Any, depth: int, dtype: Any = None) -> Value:
        return self._op("one_hot", indices, depth=depth, dtype=dtype)

    # Sparse

    def gather_nd(self, x: Any, indices: Any) -> Value:
        return self._op("gather_nd", x, indices)

    def scatter_nd_add(self, x: Any, indices: Any, updates: Any) -> Value:
        return self._op("scatter_nd_add", x, indices, updates)

    def segment_sum(self, x: Any, ids: Any, num_segments: int) -> Value:
        return self._op("segment_sum", x, ids, num_segments=num_segments)

    # Updates. Each gives the new value of w, and runs whether or not that is used.

    def assign(self, w: Any, x: Any) -> Value:
        return self._op("assign", w, x)

    def assign_add(self, w: Any, x: Any) -> Value:
        return self._op("assign_add", w, x)

    def assign_sub(self, w: Any, x: Any) -> Value:
        return self._op("assign_sub", w, x)

    def apply_sgd(
        self,
        w: Any,
        g: Any,
        v: Any = None,
        *,
        lr: Setting | None = None,
        momentum: Setting | None = None,
        nesterov: bool | None = None,
    ) -> Value:
        return self._op(
            "apply_sgd",
            w,
            g,
            *([] if v is None else [v]),
            lr=lr,
            momentum=momentum,
            nesterov=nesterov,
        )

    def apply_adam(
        self,
        w: Any,
        g: Any,
        m: Any,
        v: Any,
        step: Any,
        *,
        lr: Setting | None = None,
        beta1: Setting | None = None,
        beta2: Setting | None = None,
        epsilon: Setting | None = None,
        weight_decay: Setting | None = None,
        convention: str | None = None,
    ) -> Value:
        return self._op(
            "apply_adam",
            w,
            g,
            m,
            v,
            step,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            convention=convention,
        )
