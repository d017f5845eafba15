"""NumPy's basic indexing as ops, for a value whose shape is not known yet."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fanfold._errors import invalid

_END = (1 << 63) - 1  # As a bound of a slice, it stands for the end of any axis.

_Step = tuple[str, dict[str, Any]]  # An op, and its attributes.


def steps_of_index(index: Any) -> Iterator[_Step]:
    """The ops that take x to x[index]. Axes after an ellipsis are counted from the end."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise invalid("an index can have only one ellipsis")
    middle = ellipses[0] if ellipses else len(items)
    front, back = items[:middle], items[middle + 1 :][::-1]

    def number(keep: Any) -> list[tuple[int, Any]]:
        return [
            *enumerate(filter(keep, front)),
            *((~i, item) for i, item in enumerate(filter(keep, back))),
        ]

    # Every axis is named in one slice, so that too many indices are an error.
    taken = number(lambda item: item is not None)
    if taken:
        bounds = [_bounds(item if isinstance(item, slice) else slice(None)) for _, item in taken]
        yield _slice([axis for axis, _ in taken], bounds, clamp=True)
    if picks := [(axis, _integer(item)) for axis, item in taken if not isinstance(item, slice)]:
        axes = [axis for axis, _ in picks]
        yield _slice(axes, [(i, i + 1 or _END, 1) for _, i in picks], clamp=False)
        yield "squeeze", {"axes": axes}
    for axis, item in number(lambda item: item is None or isinstance(item, slice)):
        if item is None:
            yield "expand_dims", {"axis": axis}


def _slice(axes: list[int], bounds: list[tuple[int, int, int]], clamp: bool) -> _Step:
    starts, stops, steps = zip(*bounds, strict=True)
    return "slice", {"starts": starts, "stops": stops, "steps": steps, "axes": axes, "clamp": clamp}


def _bounds(item: slice) -> tuple[int, int, int]:
    step = 1 if item.step is None else _integer(item.step)
    start, stop = (0, _END) if step > 0 else (_END, -_END)
    return (
        start if item.start is None else _integer(item.start),
        stop if item.stop is None else _integer(item.stop),
        step,
    )


def _integer(item: Any) -> int:
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise invalid(
            f"an index takes integers, slices of integers, None and ..., not {item!r:.80};"
            " to index by a tensor, use Program.gather"
        )
    return max(-_END, min(operator.index(item), _END - 1))
