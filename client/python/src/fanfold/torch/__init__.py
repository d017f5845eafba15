"""Fanfold in PyTorch: programs inside autograd, rounds under torch.distributed, and DiLoCo.

Importing this registers the back end:

    import fanfold.torch
    torch.distributed.init_process_group("fanfold")
"""

import datetime as _datetime
from typing import Any as _Any

import torch.distributed as _dist

from fanfold.torch import _backend
from fanfold.torch._diloco import DiLoCo
from fanfold.torch._function import function
from fanfold.torch._hook import HookState, all_reduce_hook

__all__ = ["DiLoCo", "HookState", "all_reduce_hook", "function"]


def _new_process_group(store: _Any, rank: int, size: int, timeout: _datetime.timedelta) -> _Any:
    _backend.require_recent_torch()
    # That module imports Dynamo, which takes seconds.
    from fanfold.torch._process_group import ProcessGroup

    return ProcessGroup(store, rank, size, timeout)


_dist.Backend.register_backend(_backend.NAME, _new_process_group, devices=["cpu", "cuda"])
