"""torch.compile, with one whole graph for each workload's exact shapes."""

import torch

from bench import formulas
from bench.peers.with_torch import VERSION, array, tensor

__all__ = ["VERSION", "array", "spellings", "tensor"]


def spellings(workload):
    # Workloads share code objects, and Dynamo specializes each only a few times.
    torch.compiler.reset()
    return [torch.compile(formulas.plain(torch, workload), fullgraph=True, dynamic=False)]
