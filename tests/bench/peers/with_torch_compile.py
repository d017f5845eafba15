"""torch.compile, with one whole graph for each workload's exact shapes."""

import torch

from bench import fitness, formulas, processes
from bench.peers.with_torch import VERSION, array, tensor

__all__ = ["VERSION", "array", "spellings", "tensor"]

fitness.check_inductor(processes.threads())


def spellings(workload):
    compiled = None

    def run(*inputs):
        nonlocal compiled
        compiled = compiled or fitness.compile_whole(formulas.plain(torch, workload), *inputs)
        return compiled(*inputs)

    return [run]
