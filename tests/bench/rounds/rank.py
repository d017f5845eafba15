"""One Python worker, of Fanfold or of Gloo. It takes fanfold-load's flags and follows its method.

Sums are in place, and run back to back in batches. Filling a batch and checking its every element
are off the clock, and kept by barriers from competing with another rank's timed rounds.
"""

import argparse
import json
import statistics
import sys
import time

import numpy as np

from bench import fitness

BATCH_ROUNDS, BATCH_BYTES = 256, 32 << 20


def _fanfold(options):
    import fanfold

    client = fanfold.connect(options.target)
    job = client.join(options.job, rank=options.rank, world_size=options.world_size)
    empty = client.shared_empty if options.shared_buffers else np.empty
    return empty, lambda x: x, lambda x: job.all_reduce(x, out=x), job.leave


def _gloo(options):
    import torch
    from torch import distributed

    fitness.check_gloo()
    distributed.init_process_group(
        "gloo", f"file://{options.job}", rank=options.rank, world_size=options.world_size
    )
    return np.empty, torch.from_numpy, distributed.all_reduce, distributed.destroy_process_group


def measure(options, empty, wrap, all_reduce):
    """The median seconds of a round. Exits if a sum is wrong."""
    count = min(BATCH_ROUNDS, max(1, BATCH_BYTES // options.size))
    batch = empty((count, options.size // 4), np.float32)
    tensors = [wrap(row) for row in batch]
    pattern = (np.arange(batch.size) % 1021).astype(np.float32).reshape(batch.shape)
    expected = pattern * sum(range(1, options.world_size + 1))

    def any_rank(condition):
        votes = np.float32([condition])
        all_reduce(wrap(votes))
        return votes[0] > 0

    def run(seconds, at_least):
        times, end = [], time.perf_counter() + seconds
        while True:
            np.multiply(pattern, options.rank + 1, out=batch)
            if not any_rank(len(times) < at_least or time.perf_counter() < end):
                return times
            for tensor in tensors:
                start = time.perf_counter()
                all_reduce(tensor)
                times.append(time.perf_counter() - start)
            any_rank(False)
            if not np.array_equal(batch, expected):
                sys.exit("a sum is wrong")

    run(options.warmup, at_least=1)
    return statistics.median(run(options.duration, at_least=3))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--target", help="without one, Gloo, with the job as a rendezvous file")
    parser.add_argument("--job")
    parser.add_argument("--shared-buffers", action="store_true")
    parser.add_argument("--size", type=lambda text: int(text.removesuffix("B")))
    for flag in ("--rank", "--world-size"):
        parser.add_argument(flag, type=int)
    for flag in ("--duration", "--warmup"):
        parser.add_argument(flag, type=lambda text: float(text.removesuffix("s")))
    options = parser.parse_args()
    *verbs, leave = (_fanfold if options.target else _gloo)(options)
    print(json.dumps({"p50_us": 1e6 * measure(options, *verbs)}))
    leave()


if __name__ == "__main__":
    main()
