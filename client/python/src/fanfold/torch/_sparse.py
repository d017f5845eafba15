"""The sum of sparse COO tensors: every rank gathers all the entries, and adds them up itself."""

from collections.abc import Callable
from typing import Any

import torch

from fanfold._memory.cuda import CudaPlace
from fanfold.torch._backend import refused
from fanfold.torch._buffers import Buffers, assign


def entries_of(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a rank contributes. The names hold its layout, so that the server compares those."""
    if tensor.layout is not torch.sparse_coo:
        raise refused(f"a sparse all_reduce takes the COO layout, not {tensor.layout}")
    own = tensor.detach().coalesce()
    layout = f"of {own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse axes"
    return {f"indices {layout}": own.indices(), f"values {layout}": Buffers().read(own.values())}


def summing_into(tensor: torch.Tensor) -> Callable[[Any], None]:
    """What replaces the tensor with the sum of the ranks' entries. They add in rank order."""

    def total(by_rank: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        indices, values = zip(*(entries.values() for entries in by_rank), strict=True)
        joined = torch.cat(indices, dim=1)
        shape = joined.shape[1], *tensor.shape[tensor.sparse_dim() :]
        flat = torch.cat(values).view(tensor.dtype)
        return torch.sparse_coo_tensor(
            joined, flat.view(shape), tensor.shape, check_invariants=True
        ).coalesce()

    place = CudaPlace.of(tensor) if tensor.is_cuda else None

    def replace(by_rank: list[dict[str, torch.Tensor]]) -> None:
        assign(tensor, lambda: total(by_rank))
        if place:
            place.keep(tensor._indices())
            place.keep(tensor._values())

    return replace
