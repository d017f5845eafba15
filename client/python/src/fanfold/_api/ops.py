"""A typed method for each op. An attribute left at None takes the server's default."""

import abc
from collections.abc import Sequence
from typing import Any

from fanfold._api.value import NodeBuilder, Value, either
from fanfold._calls.graph import result_count
from fanfold._calls.operands import Handle
from fanfold._errors import invalid

# An operand is a Value, a Handle, an array, or a plain number or list.
Axes = int | Sequence[int | Value] | Value
Shape = int | Sequence[int | Value] | Value
Setting = float | Value


def _listed(operands: tuple[Any, ...]) -> Sequence[Any]:
    """The operands, which may have come as one list. A list of plain numbers is one operand."""
    first = operands[0] if len(operands) == 1 else None
    if isinstance(first, list | tuple) and any(
        isinstance(item, Value | Handle) or getattr(item, "ndim", 0) for item in first
    ):
        return first
    return operands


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

    def expand_dims(self, x: Any, axis: int | None = None, *, axes: Axes | None = None) -> Value:
        return self._op("expand_dims", x, axis=either(axis, axes))

    def transpose(self, x: Any, perm: Sequence[int] | None = None) -> Value:
        return self._op("transpose", x, perm=perm)

    def tile(self, x: Any, multiples: Sequence[int]) -> Value:
        return self._op("tile", x, multiples=multiples)

    def fill(self, value: Any, shape: Shape, dtype: Any = None) -> Value:
        return self._op("fill", value, shape=shape, dtype=dtype)

    def shape(self, x: Any) -> Value:
        return self._op("shape", x)

    # Layout

    def slice(
        self,
        x: Any,
        starts: Sequence[int] | int,
        stops: Sequence[int] | int,
        steps: Sequence[int] | int | None = None,
        axes: Sequence[int] | int | None = None,
        *,
        axis: int | None = None,
        clamp: bool | None = None,
    ) -> Value:
        """A bound past an axis's end is an error, unless `clamp` moves it there as x[a:b] does."""
        return self._op(
            "slice",
            x,
            starts=starts,
            stops=stops,
            steps=steps,
            axes=either(axes, axis),
            clamp=clamp,
        )

    def concat(self, *pieces: Any, axis: int | None = None, axes: Axes | None = None) -> Value:
        """Takes the pieces one by one, or as one list."""
        return self._op("concat", *_listed(pieces), axis=either(axis, axes))

    def stack(self, *pieces: Any, axis: int | None = None, axes: Axes | None = None) -> Value:
        """Takes the pieces one by one, or as one list."""
        return self._op("stack", *_listed(pieces), axis=either(axis, axes))

    def split(
        self, x: Any, sizes: Sequence[int], axis: int | None = None, *, axes: Axes | None = None
    ) -> tuple[Value, ...]:
        count = result_count("split", {"sizes": sizes})
        return tuple(self._node("split", [x], count, sizes=sizes, axis=either(axis, axes)))

    def unstack(
        self, x: Any, axis: int | None = None, *, num: int, axes: Axes | None = None
    ) -> tuple[Value, ...]:
        """`num` is the size of the axis, which a program cannot know before it runs."""
        count = result_count("unstack", {"num": num})
        return tuple(self._node("unstack", [x], count, num=num, axis=either(axis, axes)))

    def squeeze(self, x: Any, axes: Axes | None = None, *, axis: Axes | None = None) -> Value:
        return self._op("squeeze", x, axes=either(axes, axis))

    def range(self, *bounds: Any, dtype: Any = None) -> Value:
        """Takes what Python's range does. A bound may be a value that folds to a constant."""
        return self._op("range", *bounds, dtype=dtype)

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

    def log1p(self, x: Any) -> Value:
        return self._op("log1p", x)

    def expm1(self, x: Any) -> Value:
        return self._op("expm1", x)

    def erf(self, x: Any) -> Value:
        return self._op("erf", x)

    def sin(self, x: Any) -> Value:
        return self._op("sin", x)

    def cos(self, x: Any) -> Value:
        return self._op("cos", x)

    def floor(self, x: Any) -> Value:
        return self._op("floor", x)

    def sign(self, x: Any) -> Value:
        return self._op("sign", x)

    def softplus(self, x: Any) -> Value:
        return self._op("softplus", x)

    def silu(self, x: Any) -> Value:
        return self._op("silu", x)

    def gelu(self, x: Any, *, approximate: str | bool | None = None) -> Value:
        return self._op("gelu", x, approximate=approximate)

    def cast(self, x: Any, dtype: Any) -> Value:
        return self._op("cast", x, dtype=dtype)

    def stop_gradient(self, x: Any) -> Value:
        return self._op("stop_gradient", x)

    # Reductions

    def sum(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("sum", x, axes=either(axes, axis), keepdims=keepdims)

    def mean(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("mean", x, axes=either(axes, axis), keepdims=keepdims)

    def prod(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("prod", x, axes=either(axes, axis), keepdims=keepdims)

    def max(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("max", x, axes=either(axes, axis), keepdims=keepdims)

    def min(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("min", x, axes=either(axes, axis), keepdims=keepdims)

    def all(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("all", x, axes=either(axes, axis), keepdims=keepdims)

    def any(
        self,
        x: Any,
        axes: Axes | None = None,
        *,
        axis: Axes | None = None,
        keepdims: bool | None = None,
    ) -> Value:
        return self._op("any", x, axes=either(axes, axis), keepdims=keepdims)

    def add_n(self, *terms: Any) -> Value:
        """Takes the terms one by one, or as one list of values."""
        return self._op("add_n", *_listed(terms))

    def cumsum(
        self,
        x: Any,
        axis: int | None = None,
        *,
        axes: Axes | None = None,
        exclusive: bool | None = None,
        reverse: bool | None = None,
    ) -> Value:
        return self._op("cumsum", x, axis=either(axis, axes), exclusive=exclusive, reverse=reverse)

    # Training

    def matmul(
        self, a: Any, b: Any, *, transpose_a: bool | None = None, transpose_b: bool | None = None
    ) -> Value:
        return self._op("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)

    def argmax(self, x: Any, axis: int | None = None, *, axes: Axes | None = None) -> Value:
        return self._op("argmax", x, axis=either(axis, axes))

    def log_softmax(self, x: Any, axis: int | None = None, *, axes: Axes | None = None) -> Value:
        return self._op("log_softmax", x, axis=either(axis, axes))

    def one_hot(self, indices: Any, depth: int, dtype: Any = None) -> Value:
        return self._op("one_hot", indices, depth=depth, dtype=dtype)

    # Rows

    def softmax(self, x: Any, axis: int | None = None, *, axes: Axes | None = None) -> Value:
        return self._op("softmax", x, axis=either(axis, axes))

    def layer_norm(
        self, x: Any, weight: Any, bias: Any, *, epsilon: Setting | None = None
    ) -> Value:
        return self._op("layer_norm", x, weight, bias, epsilon=epsilon)

    def rms_norm(self, x: Any, weight: Any, *, epsilon: Setting | None = None) -> Value:
        return self._op("rms_norm", x, weight, epsilon=epsilon)

    def cross_entropy(self, logits: Any, labels: Any) -> Value:
        """One loss for each row."""
        return self._op("cross_entropy", logits, labels)

    # Random

    def random_uniform(self, seed: Any, shape: Shape, dtype: Any = None) -> Value:
        return self._op("random_uniform", seed, shape=shape, dtype=dtype)

    def dropout(self, x: Any, seed: Any, rate: Setting | None = None) -> Value:
        if isinstance(seed, float):
            raise invalid(f"dropout takes an integer seed after x; did you mean rate={seed}?")
        return self._op("dropout", x, seed, rate=rate)

    # Sparse

    def gather(
        self, x: Any, indices: Any, axis: int | None = None, *, axes: Axes | None = None
    ) -> Value:
        return self._op("gather", x, indices, axis=either(axis, axes))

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
