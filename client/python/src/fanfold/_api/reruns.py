"""Runs of a program on the same shared buffers as before, which need no binding or encoding."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fanfold._api.binding import Outputs
from fanfold._calls.call import Resend
from fanfold._calls.graph import Graph
from fanfold._calls.operands import Handle

_MOST_REMEMBERED = 256


class Reruns:
    """Remembers a run for as long as its graph and its values live. It keeps none of them alive."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Resend, Sequence[weakref.ref[Any]]]] = {}

    def run(self, graph: Graph, inputs: Any, out: Any) -> Outputs | None:
        """The outputs, or None if the run is new or has failed. Then it must be made in full."""
        known = self._known.get(_key(graph, inputs, out))
        response = known[0]() if known else None
        if response is None:
            return None
        return Outputs({name: out[name] for name in graph.aliases})._with_report(response, {})

    def add(self, graph: Graph, inputs: Any, out: Any, resend: Resend) -> None:
        key = _key(graph, inputs, out)
        if key is None or len(out) < len(graph.aliases):
            return
        known = self._known
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        values = (graph, *inputs.values(), *out.values())
        known[key] = resend, [weakref.ref(v, lambda _: known.pop(key, None)) for v in values]


def _key(graph: Graph, inputs: Any, out: Any) -> Hashable:
    """All that the run's message depends on. An array keeps its address, but not its layout."""
    if type(inputs) is not dict or type(out) is not dict:
        return None
    key: list[Hashable] = [id(graph), len(inputs)]
    for name, v in (*inputs.items(), *out.items()):
        if type(v) is np.ndarray:
            key += (name, id(v), v.shape, v.strides, v.dtype, v.flags.writeable)
        elif type(v) is Handle:
            key += (name, id(v))
        else:
            return None
    return tuple(key)
