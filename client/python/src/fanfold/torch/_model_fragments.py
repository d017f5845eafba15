"""Which of a model's tensors its workers share, and how those are cut into fragments."""

import bisect
import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from fanfold._errors import invalid

# The mean of a narrower integer's deltas could wrap, and that of bools means nothing.
_COUNTERS = (torch.int32, torch.int64)


def live_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers, under the names that they have without compilation."""
    live = {id(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    return {
        name.replace("_orig_mod.", ""): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in live
    }


def shared_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that training changes. A tied one has only its first name."""
    shared: dict[object, tuple[str, torch.Tensor]] = {}
    for name, tensor in live_tensors(model).items():
        if isinstance(tensor, nn.Parameter):
            if not tensor.requires_grad:
                continue
        elif not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype in _COUNTERS):
            continue
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise invalid(
                f"DiLoCo needs whole tensors with values, and {name!r} is lazy, meta or sharded"
            )
        view = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        shared.setdefault(view if tensor.numel() else name, (name, tensor))
    if not any(isinstance(tensor, nn.Parameter) for _, tensor in shared.values()):
        raise invalid("DiLoCo needs a model with a parameter that is not frozen")
    return dict(shared.values())


def check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """What the optimizer trains outside the model would never reach the other workers."""
    trained = {id(x) for group in optimizer.param_groups for x in group["params"]}
    outside = trained - {id(parameter) for parameter in model.parameters()}
    if outside == trained:
        raise invalid("DiLoCo's optimizer has none of the model's parameters")
    if outside:
        warnings.warn(
            f"{len(outside)} of the optimizer's parameters are not the model's, and DiLoCo does not"
            " share them; to share them, give it a module that holds them all",
            stacklevel=3,
        )


def cut_evenly(sizes: Sequence[int], count: int) -> list[range]:
    """`count` runs of indices, none empty, whose largest sum of sizes is as small as can be."""

    def runs_within(limit: int) -> list[range]:
        starts, total = [0], 0
        for index, size in enumerate(sizes):
            is_needed = len(sizes) - index <= count - len(starts)
            if index > starts[-1] and (total + size > limit or is_needed):
                starts.append(index)
                total = 0
            total += size
        return [range(start, end) for start, end in itertools.pairwise([*starts, len(sizes)])]

    limits = range(max(sizes), sum(sizes) + 1)
    least = bisect.bisect_left(limits, True, key=lambda limit: len(runs_within(limit)) <= count)
    return runs_within(limits[least])
