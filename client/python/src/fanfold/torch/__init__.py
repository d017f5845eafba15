"""Fanfold in PyTorch: programs inside autograd, and rounds under torch.distributed.

Importing this registers the back end:

    import fanfold.torch
    torch.distributed.init_process_group("fanfold")
"""

from fanfold.torch import _backend
from fanfold.torch._function import function
from fanfold.torch._hook import HookState, all_reduce_hook

__all__ = ["HookState", "all_reduce_hook", "function"]

_backend.register()
