"""One Python worker, of Fanfold or of Gloo, which follows fanfold-load's method.

Each line of its input is a Plan as JSON, and is answered with the seconds of each timed round.

All-reduces are in place. Rounds run back to back, in batches. Filling a batch and checking its
every element are off the clock, and kept by barriers from competing with other ranks' timed rounds.
"""

import contextlib
import dataclasses
import functools
import json
import os
import resource
import sys
import time
import unittest.mock
from pathlib import Path

import numpy as np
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

    # For a back end. `elements` is then the size of the larger of its input and its output.
    collective: str = "all_reduce"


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


def _rounds(plan, empty, all_reduce):
    """What fills a batch's tensors, its rounds, and what says whether their results are right."""
    count = min(plan.rounds or BATCH_ROUNDS, max(1, BATCH_BYTES // (4 * plan.elements)))
    batch = empty((count, plan.elements), plan.dtype)
    tensors = [torch.from_numpy(row) for row in batch]
    if plan.collective == "all_reduce":
        if plan.compress:
            own, is_right = inputs.spread(batch.shape, plan.rank, plan.world_size, plan.compress)
        else:
            own, is_right = inputs.whole(batch.shape, plan.rank, plan.world_size, plan.dtype)
        rounds = [functools.partial(all_reduce, tensor) for tensor in tensors]
        return lambda: np.copyto(batch, own), rounds, lambda: is_right(batch)

    parts = empty((count, plan.elements // plan.world_size), plan.dtype)
    scatters = plan.collective == "reduce_scatter"
    given, result = (batch, parts) if scatters else (parts, batch)
    own, expected = getattr(inputs, plan.collective)(given.shape, plan.rank, plan.world_size)
    call = distributed.reduce_scatter_single if scatters else distributed.all_gather_single
    rounds = [
        functools.partial(call, *map(torch.from_numpy, pair))
        for pair in zip(result, given, strict=True)
    ]

    def fill():
        given[:], result[:] = own, -1

    return fill, rounds, lambda: np.array_equal(result, expected)


def measure(plan, empty, all_reduce):
    """The seconds of each timed round. Exits if a result is wrong."""
    fill, rounds, is_right = _rounds(plan, empty, all_reduce)

    def any_rank(condition):
        votes = torch.tensor([float(condition)])
        all_reduce(votes)
        return votes.item() > 0

    def run(seconds, at_least):
        times, end = [], time.perf_counter() + seconds
        while True:
            fill()
            if not any_rank(len(times) < at_least or time.perf_counter() < end):
                return times
            for call in rounds:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            any_rank(False)
            if not is_right():
                sys.exit("a result is wrong")

    def settle_allocator():
        """Gloo copies the whole tensor, and malloc needs many calls to reuse that aligned block."""
        for _ in range(10):
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            run(0, at_least=8)
            if not any_rank(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults > 1000):
                return

    if plan.collective != "all_reduce":
        settle_allocator()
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
