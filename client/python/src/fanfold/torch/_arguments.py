"""The lists of tensors that a process group's methods take, and the checks that they fit."""

from collections.abc import Sequence
from typing import Any

import torch

from fanfold.torch._backend import refused, unsupported

Tensors = list[torch.Tensor]

# The keywords of PyTorch's ProcessGroup, in an order that suits each of its methods.
_KEYWORDS = (
    *("output", "outputs", "output_tensor", "output_tensors", "outputTensor", "output_lists"),
    *("input", "inputs", "input_tensor", "input_tensors", "inputTensor", "input_list"),
    *("tensor", "tensors", "output_split_sizes", "input_split_sizes", "dstRank", "srcRank", "tag"),
    *("opts", "root", "op", "timeout"),
)


def by_position(given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    if unknown := named.keys() - _KEYWORDS:
        raise TypeError(f"a process group's collectives take no argument {min(unknown)!r}")
    return *given, *(named[name] for name in _KEYWORDS if name in named)


def to_list(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def to_lists(lists: Any) -> list[Tensors]:
    """A list of lists of tensors, from that or from one list."""
    return [list(lists)] if lists and isinstance(lists[0], torch.Tensor) else list(lists)


def only(entries: Any) -> Any:
    if isinstance(entries, torch.Tensor):
        return entries
    if len(entries) != 1:
        raise unsupported(
            f"{len(entries)} tensors in this collective", "one at a time, and the coalesced forms"
        )
    return entries[0]


def require_same_dtypes(collective: str, ours: Tensors, theirs: Tensors) -> None:
    if [t.dtype for t in ours] != [t.dtype for t in theirs]:
        dtypes = (", ".join(str(t.dtype) for t in tensors) for tensors in (ours, theirs))
        raise refused(
            f"{collective} needs inputs and outputs of like dtypes, not {' and '.join(dtypes)}"
        )


def require_like(collective: str, large: Tensors, small: Tensors, times: int = 1) -> None:
    """Requires each of the `large` tensors to have so many `times` the elements of its partner."""
    require_same_dtypes(collective, large, small)
    for ours, theirs in zip(large, small, strict=True):
        if ours.numel() != times * theirs.numel():
            raise refused(
                f"{collective} needs {times * theirs.numel()} elements to go with a tensor of"
                f" {theirs.numel()}, and got {ours.numel()}"
            )


def one_per_rank(entries: Sequence[Any], size: int, what: str) -> list[Any]:
    if len(entries) != size:
        raise refused(f"{what} needs an entry for each of {size} ranks, and got {len(entries)}")
    return list(entries)


def split_runs(
    tensor: torch.Tensor, flat: torch.Tensor, rows: Sequence[int], size: int, what: str
) -> Tensors:
    """Cuts the buffer of an all_to_all_single as `rows` cuts the tensor's first axis."""
    total = len(tensor) if tensor.dim() else 1
    if not rows and total % size:
        raise refused(f"the {what}'s {total} rows cannot be split evenly among {size} ranks")
    rows = one_per_rank(rows or [total // size] * size, size, f"{what}_split_sizes")
    if sum(rows) != total or min(rows) < 0:
        raise refused(
            f"the {what} has {total} rows, which {what}_split_sizes {rows} does not split"
        )
    return list(torch.split(flat, [count * (len(flat) // max(total, 1)) for count in rows]))
