"""The benchmarks report a time only for a right result."""

import math

import numpy as np
import pytest

from bench import peers, sweep, workloads

CASES = (sweep.make_case(0, index) for index in range(100))
SMALL = [case for case in CASES if math.prod(case["inputs"][0]["shape"]) < 100_000]


def test_kernels_match_the_formulas_on_the_sweeps_small_cases(tmp_path):
    workloads.write_data(tmp_path, SMALL)
    results = workloads.time_fanfold(tmp_path, 0.001)
    assert list(results) == [case["name"] for case in SMALL]


@pytest.fixture
def spoil(tmp_path):
    """Writes one case's data, with a change to one element of what is expected."""

    def spoil(change):
        case = SMALL[0]
        workloads.write_data(tmp_path, [case])
        path = tmp_path / f"{case['name']}.{case['outputs'][-1]}.npy"
        expected = np.load(path)
        expected.flat[-1] += change * np.abs(expected).max()
        np.save(path, expected)
        return case["name"]

    return spoil


@pytest.mark.parametrize("change", [0.2, np.nan])
def test_a_wrong_kernel_stops_the_benchmark(tmp_path, spoil, change):
    name = spoil(change)
    with pytest.raises(SystemExit, match=f"{name} is wrong"):
        workloads.time_fanfold(tmp_path, 0.001)


@pytest.mark.parametrize("change", [0, 0.2])
def test_a_wrong_peer_gets_no_time(tmp_path, spoil, change):
    name = spoil(change)
    _, results = peers.time_peer("numpy", tmp_path, 0.001)
    assert (results[name] is None) == (change != 0)
