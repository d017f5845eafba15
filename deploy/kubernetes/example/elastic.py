"""Fits a linear map in a durable elastic job, with FANFOLD_TARGET set.

Delete any reducer's pod while it runs. The workers wait for the new pod, and repeat no step. Their
deltas travel compressed, and are clipped in case a worker goes wrong.
"""

import os
import time

import torch

import fanfold
import fanfold.torch

STEPS, SYNC_EVERY = 600, 30


def main() -> None:
    rank = int(os.environ["JOB_COMPLETION_INDEX"])
    pause = float(os.environ["SECONDS_PER_STEP"])  # It stands for the work of a real model.
    truth = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1 + rank)
    parts = torch.nn.ParameterList(torch.zeros(8, 512) for _ in range(3))  # One for each reducer.
    optimizer = torch.optim.SGD(parts.parameters(), lr=0.01)
    client = fanfold.connect()
    with (
        client.join("elastic", rank=rank, world_size=2, min_workers=2, durable=True) as job,
        fanfold.torch.DiLoCo(
            job, parts, optimizer, SYNC_EVERY, fragments=3, compress="int8", clip_norm=100
        ) as diloco,
    ):
        first = diloco.job_step
        while diloco.job_step < STEPS:
            x = torch.randn(64, 512)
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(x @ torch.stack(list(parts)).sum(0).T, x @ truth.T)
            torch.autograd.backward(loss)
            optimizer.step()
            time.sleep(pause)
            if diloco.job_step % SYNC_EVERY == 0:
                print(f"rank {rank}: step {diloco.job_step}, loss {loss.item():.6e}", flush=True)
    print(f"rank {rank}: {max(0, diloco.step - (STEPS - first))} steps were lost and repeated")


if __name__ == "__main__":
    main()
