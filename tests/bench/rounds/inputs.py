"""What a Python worker gives. `whole` and `spread` return a rank's values, and a sum's test."""

import functools

import numpy as np

from harness.compression import BLOCKS


@functools.lru_cache(1)
def whole(shape, rank, world_size, dtype):
    """Whole numbers, so small that their sums are exact even in float16."""
    pattern = np.resize(np.arange(199, dtype=dtype), shape)
    expected = pattern * sum(range(1, world_size + 1))
    return pattern * (rank + 1), lambda total: np.array_equal(total, expected)


def reduce_scatter(shape, rank, world_size):
    """A rank's values, and its result."""
    ranks = [whole(shape, other, world_size, "float32")[0] for other in range(world_size)]
    return ranks[rank], np.split(sum(ranks), world_size, axis=1)[rank]


def all_gather(shape, rank, world_size):
    """A rank's values, and its result."""
    ranks = [whole(shape, other, world_size, "float32")[0] for other in range(world_size)]
    return ranks[rank], np.concatenate(ranks, axis=1)


@functools.lru_cache(len(BLOCKS))
def spread(shape, rank, world_size, compress):
    """Values like gradients: heavy tails, and magnitudes that differ from one stretch to the next.

    The test allows the error that compression.proto allows: 1.5 steps of each rank's block, and
    half a step of the sum's.
    """
    block, largest_code, _ = BLOCKS[compress]
    random, size = np.random.default_rng(0), np.prod(shape)
    noise = random.laplace(size=size).astype("f4")
    magnitudes = np.repeat(random.lognormal(-5, 2, size // 4096 + 1).astype("f4"), 4096)[:size]
    parts = [(np.roll(noise, 1021 * r) * magnitudes).reshape(-1, block) for r in range(world_size)]
    expected = sum(parts)

    def step(values):
        return np.abs(values).max(axis=1, keepdims=True) / largest_code

    upward = 1.5 * sum(map(step, parts))
    bound = 1.001 * (upward + 0.5 * (step(expected) + upward / largest_code))
    return (
        parts[rank].reshape(shape),
        lambda total: bool(np.all(np.abs(total.reshape(-1, block) - expected) <= bound)),
    )
