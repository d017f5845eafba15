"""The benchmarks report a time only for a right result."""

import math
from pathlib import Path

import numpy as np
import pytest

from bench import peers, sweep, workloads
from bench.checks import carried_by
from bench.rounds import inputs
from harness import compression

CASES = (sweep.make_case(0, index) for index in range(100))
SMALL = [case for case in CASES if math.prod(case["inputs"][0]["shape"]) < 100_000]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case["title"])
def test_kernels_match_the_formulas_on_the_sweeps_small_cases(case):
    with workloads.data(case) as folder:
        error = workloads.time_fanfold(folder, 0.001)["error"]
    assert error <= workloads.TOLERANCE[workloads.dtype_of(case)]


def spoil(folder, change):
    """Changes one element of one expected output, by this share of the largest."""
    path = min(Path(folder).glob("*.npy"))
    expected = np.load(path)
    expected.flat[-1] += change * np.abs(expected).max()
    np.save(path, expected)


@pytest.mark.parametrize("change", [0.2, np.nan])
def test_a_wrong_kernel_stops_the_benchmark(change):
    with workloads.data(SMALL[0]) as folder:
        spoil(folder, change)
        with pytest.raises(SystemExit, match="is wrong"):
            workloads.time_fanfold(folder, 0.001)


def test_a_wrong_peer_gets_no_time():
    with workloads.data(SMALL[0]) as folder:
        assert peers.measure("numpy", folder, 0.001)["seconds"] > 0
        spoil(folder, 0.2)
        assert peers.measure("numpy", folder, 0.001) is None


@pytest.mark.parametrize("how", ["int8", "int4"])
def test_a_compressed_sum_that_lacks_a_rank_or_is_misplaced_is_wrong(how):
    ranks = [inputs.spread((1, 1 << 16), rank, 4, how) for rank in range(4)]
    parts, is_right = [own for own, _ in ranks], ranks[0][1]
    total = compression.all_reduce(how, parts)
    assert is_right(total)
    assert not is_right(compression.all_reduce(how, parts[1:]))
    assert not is_right(np.roll(total, 64))


def test_bytes_on_another_path_or_of_another_size_stop_the_benchmark(start_server, connect):
    server, x = start_server(), np.ones(1 << 20, "f4")
    client = connect(server.tcp)
    with carried_by("lane", server, expected_bytes=x.nbytes):
        client.put("x", x)
    with pytest.raises(SystemExit, match="gone by shared"), carried_by("shared", server):
        client.put("x", x)
    with pytest.raises(SystemExit, match="did"), carried_by("lane", server, expected_bytes=1 << 20):
        client.put("x", x)
