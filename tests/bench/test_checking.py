"""The benchmarks report a time only for a right result."""

import math
from pathlib import Path

import numpy as np
import pytest

from bench import peers, sweep, workloads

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
