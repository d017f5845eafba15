"""torch.compile, with one whole graph for each workload's exact shapes."""

import torch

from bench import fitness, formulas, processes
from bench.peers.with_torch import VERSION, array, tensor
from bench.torch_models import FUSED

__all__ = ["VERSION", "array", "spellings", "tensor"]

fitness.check_inductor(processes.threads())


def _compiled_when_called(function):
    """Compiling forgets all earlier graphs, so a spelling compiles only when its turn comes."""
    compiled = None

    def run(*inputs):
        nonlocal compiled
        compiled = compiled or fitness.compile_whole(function, *inputs)
        return compiled(*inputs)

    return run


def spellings(workload):
    return map(_compiled_when_called, formulas.with_tuned(torch, workload, FUSED))
