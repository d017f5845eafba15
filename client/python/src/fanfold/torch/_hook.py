"""A communication hook for DistributedDataParallel, in jobs that keep their own process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket

from fanfold._api.client import Client
from fanfold._api.round_arguments import to_codec
from fanfold._errors import invalid
from fanfold.torch._futures import to_torch_future
from fanfold.torch._rendezvous import connect_from_environment, fresh_name


class HookState:
    """The strict job through which `all_reduce_hook` averages one model's gradients.

    Every rank of `process_group` (by default, of the world) must make one at the same point, since
    they agree on a fresh job name through that group. The default `client` connects as the back
    end does. Gradients travel as `dtype`, such as torch.bfloat16; by default, as their own.

    `compress` is as for `Job.all_reduce`, with error feedback for each bucket.
    """

    __module__ = "fanfold.torch"

    def __init__(
        self,
        client: Client | None = None,
        *,
        process_group: Any = None,
        dtype: torch.dtype | None = None,
        compress: str | None = None,
        timeout: float | None = 300,
    ) -> None:
        if dtype not in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise invalid(f"dtype= takes a float dtype such as torch.bfloat16, not {dtype!r}")
        to_codec(compress)
        client = client or connect_from_environment()
        group: Any = process_group or dist.group.WORLD
        names = [fresh_name()]
        dist.broadcast_object_list(names, src=dist.get_global_rank(group, 0), group=group)
        self.job = client.join(
            names[0],
            rank=dist.get_rank(group),
            world_size=dist.get_world_size(group),
            timeout=timeout,
        )
        self._dtype = dtype
        self._casts: dict[int, torch.Tensor] = {}  # By bucket.
        self._compress = compress
        # Dynamo would otherwise trace the client, if the backward pass is in a compiled function.
        self._average = torch.compiler.disable(_average)  # type: ignore[no-untyped-call]
        self._parameter_ids: dict[int, list[int]] = {}  # By bucket, as of its remainder.
        self._overflowed = False  # A mean of the last step was not finite.

    def _drop_stale_remainders(self, bucket: GradBucket) -> None:
        """Starts the error feedback afresh where it would add errors that belong elsewhere.

        That is so once DDP has arranged its buckets anew. It is also so after a step that was not
        finite: that step was skipped, and its finite blocks may have left huge remainders.
        """
        index, ids = bucket.index(), list(map(id, bucket.parameters()))
        # When a step's first bucket is ready, all the means of the step before have been checked.
        if (index == 0 and self._overflowed) or self._parameter_ids.get(index, ids) != ids:
            self.job._forget_remainders()
            self._parameter_ids.clear()
        if index == 0:
            self._overflowed = False
        self._parameter_ids[index] = ids

    def _check_finite(self, mean: torch.Tensor) -> None:
        if mean.numel() and not torch.stack(mean.aminmax()).isfinite().all():
            self._overflowed = True

    def _to_wire(self, index: int, gradients: torch.Tensor) -> torch.Tensor:
        """The tensor that is sent for a bucket, and is then overwritten with the mean."""
        if self._dtype in (None, gradients.dtype):
            return gradients
        cast = self._casts.get(index)
        # DDP arranges its buckets anew after the first step.
        if cast is None or (cast.shape, cast.device) != (gradients.shape, gradients.device):
            cast = self._casts[index] = torch.empty_like(gradients, dtype=self._dtype)
        return cast.copy_(gradients)


# DDP checks these annotations.
def all_reduce_hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(HookState(), all_reduce_hook)`.

    It averages each bucket on the server, in float64, while the backward pass goes on.
    """
    future: torch.futures.Future[torch.Tensor] = state._average(state, bucket)
    return future


def _average(state: HookState, bucket: GradBucket) -> Any:
    gradients, index, compress = bucket.buffer(), bucket.index(), state._compress
    sent = state._to_wire(index, gradients)
    # A job takes tensors from the CPU and from CUDA.
    sent = sent if sent.is_cuda else sent.cpu()
    if compress:
        state._drop_stale_remainders(bucket)
    ended = state.job.all_reduce(
        sent, "mean", out=sent, compress=compress, feedback=f"bucket {index}", wait=False
    )

    def mean() -> torch.Tensor:
        ended.result()
        if compress:
            state._check_finite(sent)
        return gradients if sent is gradients else gradients.copy_(sent)

    return to_torch_future(ended, mean, None if gradients.is_cpu else gradients.device)
