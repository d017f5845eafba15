"""Large rounds and many workers."""

import numpy as np
import pytest

from harness.checks import assert_same
from harness.rounds import MIB, noise, reduced, together


def test_a_gibibyte_from_each_of_four_workers_takes_under_200_mib(start_server, join):
    server = start_server()

    # To spare the test's own memory, the ranks write their equal results to one array, and read
    # windows on another, whose period no chunk or stripe shares.
    size, period = 256 * MIB, np.arange(1021, dtype="f4")
    source = np.tile(period, size // period.size + 2)
    expected = np.tile(sum(np.roll(period, -rank) for rank in range(4)), 1024)
    total = np.zeros(size, "f4")
    together(join([server.tcp] * 4), lambda j: j.all_reduce(source[j.rank :][:size], out=total))
    for block in np.split(total, range(expected.size, size, expected.size)):
        assert np.array_equal(block, expected[: block.size])
    assert server.metric("fanfold_moved_bytes_total", path="wire_in") >= 4 << 30
    server.assert_peak_under(200 * MIB)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_gibibyte_that_is_split_among_the_ranks_takes_under_200_mib(
    start_server, join, transport
):
    server = start_server()
    jobs, size = join([getattr(server, transport)] * 2), 256 * MIB
    half, period = size // 2, np.arange(1021, dtype="f4")
    source = np.tile(period, size // period.size + 2)
    xs, outs = [source[rank:][:size] for rank in range(2)], np.empty((2, size), "f4")

    def blocks():
        """Each rank, with ranges of its half of the input and of a half of its output."""
        for rank in range(2):
            for at in range(0, half, 8 * MIB):
                yield (
                    rank,
                    slice(rank * half + at, rank * half + at + 8 * MIB),
                    slice(at, at + 8 * MIB),
                )

    together(jobs, lambda job: job.reduce_scatter(xs[job.rank], out=outs[job.rank, :half]))
    for rank, given, got in blocks():
        assert np.array_equal(outs[rank, got], xs[0][given] + xs[1][given])
    together(jobs, lambda job: job.all_to_all(xs[job.rank], out=outs[job.rank]))
    for rank, given, got in blocks():
        assert np.array_equal(outs[rank].reshape(2, half)[:, got], [x[given] for x in xs])
    server.assert_peak_under(200 * MIB)


def test_64_workers(server, connect, job_name):
    clients = [connect(target) for target in [server.tcp, server.unix] * 4]
    parts = [noise(100_000, "f4", rank) for rank in range(64)]
    total, mean = reduced(parts), reduced(parts, "mean")

    def work(rank):
        strict = clients[rank % 8].join(job_name, rank=rank, world_size=64)
        assert_same(strict.all_reduce(parts[rank]), total)
        assert_same(strict.broadcast(parts[rank], root=63), parts[63])
        assert_same(strict.all_gather(np.int32([rank])), np.arange(64, dtype="i4")[:, None])
        received = strict.all_to_all(np.arange(64) * 64 + rank)
        assert_same(received, np.arange(64) + 64 * rank)
        elastic = clients[rank % 8].join(f"{job_name}+", rank=rank, world_size=64, min_workers=64)
        assert_same(elastic.all_reduce(parts[rank], op="mean", key=0), mean)
        return elastic.contributors

    assert together(range(64), work) == [list(range(64))] * 64
