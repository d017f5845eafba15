"""Large rounds and many workers."""

import numpy as np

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


def test_64_workers(server, connect, job_name):
    clients = [connect(target) for target in [server.tcp, server.unix] * 4]
    parts = [noise(100_000, "f4", rank) for rank in range(64)]
    total, mean = reduced(parts), reduced(parts, "mean")

    def work(rank):
        strict = clients[rank % 8].join(job_name, rank=rank, world_size=64)
        assert_same(strict.all_reduce(parts[rank]), total)
        assert_same(strict.broadcast(parts[rank], root=63), parts[63])
        assert_same(strict.all_gather(np.int32([rank])), np.arange(64, dtype="i4")[:, None])
        elastic = clients[rank % 8].join(f"{job_name}+", rank=rank, world_size=64, min_workers=64)
        assert_same(elastic.all_reduce(parts[rank], op="mean", key=0), mean)
        return elastic.contributors

    assert together(range(64), work) == [list(range(64))] * 64
