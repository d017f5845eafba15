"""One Python worker, of Fanfold or of Gloo, which follows fanfold-load's method.

Each line of its input is a Plan as JSON, and is answered with the seconds of each timed round.

Sums are in place, and run back to back in batches. Filling a batch and checking its every element
are off the clock, and kept by barriers from competing with another rank's timed rounds.
"""

import contextlib
import dataclasses
import json
import os
import sys
import time
import unittest.mock
from pathlib import Path

import torch
from torch import distributed

import fanfold
import fanfold.torch
from bench import fitness
from bench.rounds import inputs

BATCH_ROUNDS, BATCH_BYTES = 256, 32 << 20


@dataclasses.dataclass
class Plan:
    # "gloo" and "fanfold" are back ends of torch.distributed, and "job" is Job.all_reduce.
    through: str
    folder: str
    rank: int
    world_size: int
    elements: int

    # A number of rounds is timed from the first. Seconds follow a warm-up of a fifth as long.
    rounds: int | None = None
    seconds: float | None = None

    environment: dict = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    shared_buffers: bool = False
    compress: str | None = None


def _torch_empty(shape, dtype):
    """PyTorch's own memory, as a training script's tensors have, seen as an array."""
    return torch.empty(shape, dtype=getattr(torch, dtype)).numpy()


@contextlib.contextmanager
def _process_group(plan):
    store = f"file://{plan.folder}/rendezvous"
    distributed.init_process_group(plan.through, store, rank=plan.rank, world_size=plan.world_size)
    yield _torch_empty, distributed.all_reduce
    distributed.destroy_process_group()


@contextlib.contextmanager
def _job(plan):
    options = {"compress": plan.compress} if plan.compress else {}
    with (
        fanfold.connect() as client,
        client.join(Path(plan.folder).name, rank=plan.rank, world_size=plan.world_size) as job,
    ):
        empty = client.shared_empty if plan.shared_buffers else _torch_empty
        yield empty, lambda x: job.all_reduce(x, out=x, **options)


def measure(plan, empty, all_reduce):
    """The seconds of each timed round. Exits if a sum is wrong."""
    count = min(plan.rounds or BATCH_ROUNDS, max(1, BATCH_BYTES // (4 * plan.elements)))
    batch = empty((count, plan.elements), plan.dtype)
    tensors = [torch.from_numpy(row) for row in batch]
    if plan.compress:
        own, is_right = inputs.spread(batch.shape, plan.rank, plan.world_size, plan.compress)
    else:
        own, is_right = inputs.whole(batch.shape, plan.rank, plan.world_size, plan.dtype)

    def any_rank(condition):
        votes = torch.tensor([float(condition)])
        all_reduce(votes)
        return votes.item() > 0

    def run(seconds, at_least):
        times, end = [], time.perf_counter() + seconds
        while True:
            batch[:] = own
            if not any_rank(len(times) < at_least or time.perf_counter() < end):
                return times
            for tensor in tensors:
                start = time.perf_counter()
                all_reduce(tensor)
                times.append(time.perf_counter() - start)
            any_rank(False)
            if not is_right(batch):
                sys.exit("a sum is wrong")

    if plan.rounds:
        return run(0, at_least=plan.rounds)
    run(plan.seconds / 5, at_least=1)
    return run(plan.seconds, at_least=3)


def main():
    fitness.check_gloo()
    for line in sys.stdin:
        plan = Plan(**json.loads(line))
        joined = _job if plan.through == "job" else _process_group
        with unittest.mock.patch.dict(os.environ, plan.environment), joined(plan) as verbs:
            times = measure(plan, *verbs)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
