"""The soak itself still works."""

import pytest

from soak import run


@pytest.mark.serial
def test_every_scenario_runs_and_leaves_nothing_behind():
    samples = list(run.waves(seconds=1, cores=2, seed=1))
    assert samples and samples[-1]["peak_mib"] > run.MEMORY_LIMIT_MIB


def test_a_slow_leak_is_growth_and_warming_up_or_a_spike_is_not():
    def samples(rss, descriptors):
        return [
            {"uncounted_mib": rss(i), "descriptors": descriptors(i), "threads": 9}
            for i in range(900)
        ]

    assert run.grown(samples(lambda i: min(i, 250), lambda i: 500 if i == 880 else 20)) == []
    assert run.grown(samples(lambda i: 100 + i / 32, lambda i: 20)) == ["uncounted_mib"]
    assert run.grown(samples(lambda i: 100, lambda i: 20 + i // 100)) == ["descriptors"]
