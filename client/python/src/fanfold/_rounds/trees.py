"""Nested containers as leaves with paths, and the way back.

A leaf's path is its keys, indices and field names, joined by "/". It is the tensor's name in the
protocol, so a flat dict's names are its keys.
"""

import collections
import functools
import json
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fanfold._errors import check_text, invalid
from fanfold._memory.cuda import is_cuda

LONE = ""  # The path of a leaf that is in no container.

_Form = Literal["dict", "list", "tuple", "named tuple"]

_MAX_DEPTH = 100
_NUMBERS = (int, float, np.generic)


@dataclass(frozen=True, slots=True)
class _Node:
    form: _Form  # The plain container that is most like it.
    keys: Sequence[Any]
    children: Sequence["_Node | str"]  # A leaf is its path.
    make: Callable[[list[Any]], Any]


@dataclass(frozen=True, slots=True)
class Structure:
    """A tree without its leaves."""

    root: _Node | str
    paths: frozenset[str]  # Those of the leaves that are not None.
    none_paths: frozenset[str] = frozenset()

    @property
    def is_flat_dict(self) -> bool:
        root = self.root
        if isinstance(root, str) or root.form != "dict":
            return False
        return all(isinstance(child, str) for child in root.children)

    def fits(self, values: Mapping[str, Any]) -> bool:
        """Whether `build` would use each of the values, and lack none."""
        return values.keys() - self.none_paths == self.paths

    def build(self, values: Mapping[str, Any]) -> Any:
        return _build(self.root, values)

    def to_wire(self, labels: Mapping[str, str]) -> bytes:
        """JSON of plain containers, with each leaf's label in its place, for Contribution.tree."""
        return json.dumps(_encode(self.root, labels), separators=(",", ":"), default=int).encode()


ONE_LEAF = Structure(LONE, frozenset([LONE]))


def is_array(value: Any) -> bool:
    """A quick test for the commonest leaves."""
    return type(value) is np.ndarray or isinstance(
        value, getattr(sys.modules.get("torch"), "Tensor", ())
    )


def from_wire(tree: bytes) -> tuple[dict[str, str], Structure]:
    """The labels and the structure that `Structure.to_wire` was given."""
    return flatten(_decode(json.loads(tree)), keep_lists=True)


def flatten(tree: Any, *, keep_lists: bool = False) -> tuple[dict[str, Any], Structure]:
    """The leaves that are not None, by path and in the tree's order.

    A list of numbers is one leaf, unless `keep_lists`.
    """
    if is_array(tree):
        return {LONE: tree}, ONE_LEAF
    leaves: dict[str, Any] = {}
    root = _visit(tree, LONE, 0, leaves, "none" if keep_lists else "loose")
    given = {path: leaf for path, leaf in leaves.items() if leaf is not None}
    return given, Structure(root, frozenset(given), frozenset(leaves.keys() - given.keys()))


# The functions that recurse are not closures, which would form cycles and keep the leaves alive.


def _build(node: _Node | str, values: Mapping[str, Any]) -> Any:
    if isinstance(node, str):
        return values.get(node)
    return node.make([_build(child, values) for child in node.children])


def _encode(node: _Node | str, labels: Mapping[str, str]) -> Any:
    if isinstance(node, str):
        return labels.get(node)
    return [node.form, [*node.keys], [_encode(child, labels) for child in node.children]]


def _decode(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    form, keys, children = node
    decoded = map(_decode, children)
    if form == "dict":
        return dict(zip(map(_decode_key, keys), decoded, strict=True))
    if form == "named tuple":
        return collections.namedtuple("Received", keys, rename=True)(*decoded)
    return list(decoded) if form == "list" else tuple(decoded)


def _decode_key(key: Any) -> Any:
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key


# Which lists and tuples are one tensor. A "strict" one is rectangular, and holds numbers. A "loose"
# one may also be empty, or hold arrays that have no axis. Released programs rely on that for a
# whole argument, and for the entries of a dict that is the whole argument.
_Lists = Literal["none", "strict", "loose"]


def _visit(value: Any, path: str, depth: int, leaves: dict[str, Any], lists: _Lists) -> _Node | str:
    if depth > _MAX_DEPTH:
        raise invalid(f"the tree is more than {_MAX_DEPTH} levels deep, or contains itself")
    is_tensor = (
        lists != "none"
        and isinstance(value, list | tuple)
        and _list_shape(value, lists == "loose", 0)
    )
    opened = None if is_tensor else _open(value)
    if opened is None:
        if path in leaves:
            raise invalid(f"two leaves of the tree have the path {path!r}")
        leaves[path] = value
        return path
    form, keys, items, make = opened
    if lists == "loose" and (depth or not isinstance(value, Mapping)):
        lists = "strict"
    prefix = f"{path}/" if depth else ""
    children = [
        _visit(item, prefix + _path_step(key, path), depth + 1, leaves, lists)
        for key, item in zip(keys, items, strict=True)
    ]
    return _Node(form, keys, children, make)


def _list_shape(item: Any, loose: bool, depth: int) -> tuple[int, ...] | None:
    """The shape of a number or of a list that is one tensor, and otherwise None."""
    if isinstance(item, _NUMBERS):
        return ()
    if loose and getattr(item, "ndim", 1) == 0 and not is_cuda(item):
        return ()
    if not isinstance(item, list | tuple | range) or hasattr(item, "_fields") or depth > _MAX_DEPTH:
        return None
    if not item:
        return (0,) if loose else None
    first = _list_shape(item[0], loose, depth + 1)
    if first is None or any(_list_shape(other, loose, depth + 1) != first for other in item[1:]):
        return None
    return len(item), *first


_Opened = tuple[_Form, Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]


def _open(value: Any) -> _Opened | None:
    """A container's form, keys and items, and what makes another like it. None for a leaf."""
    kind = type(value)
    if value is None or is_array(value):
        return None
    if kind in (dict, collections.OrderedDict):
        return _open_mapping(value, kind)
    if kind is collections.defaultdict:
        return _open_mapping(value, functools.partial(kind, value.default_factory))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "named tuple", value._fields, value, kind._make
    jax = None if kind in (list, tuple) else sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([value]):
        return _open_pytree(jax, value)
    if isinstance(value, Mapping):
        return _open_mapping(value, dict)
    if isinstance(value, list):
        return "list", range(len(value)), value, list
    if isinstance(value, tuple):
        return "tuple", range(len(value)), value, tuple
    return None


def _open_mapping(mapping: Mapping[Any, Any], make: Callable[[Any], Any]) -> _Opened:
    keys = list(mapping)
    return "dict", keys, list(mapping.values()), lambda items: make(zip(keys, items, strict=True))


def _open_pytree(jax: Any, value: Any) -> _Opened:
    entries, node = jax.tree_util.tree_flatten_with_path(value, lambda item: item is not value)
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in entries]
    return "dict", keys, [item for _, item in entries], node.unflatten


def _path_step(key: Any, parent: str) -> str:
    if isinstance(key, numbers.Integral):
        return str(int(key))
    if isinstance(key, tuple) and key:  # As Flax's flatten_dict makes them.
        return "/".join(_path_step(step, parent) for step in key)
    where = f" in {parent!r}" if parent else ""
    if key == LONE:
        raise invalid(f"a tensor in a dict needs a name, and one{where} is empty")
    return check_text(key, f"a tensor's name{where}")
