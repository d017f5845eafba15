"""A worker at the end of a long, fast link, in network namespaces."""

import contextlib

import pytest

from harness.network import NotPermitted
from harness.rounds import MIB
from harness.server import wait_until
from harness.workers import Worker, filled

MEGABITS, ROUND_TRIP_MS = 500, 100


@pytest.fixture
def far(network):
    try:
        return network.add_host(MEGABITS, ROUND_TRIP_MS)
    except NotPermitted as error:
        pytest.skip(f"TAP devices are not permitted here: {error}")


def test_the_link_is_as_long_as_it_should_be(network, far):
    assert network.probe(far, seconds=0.01)["round_trip_ms"] >= ROUND_TRIP_MS


@pytest.mark.serial
def test_a_far_worker_gets_more_lanes(network, far, language):
    server = network.add_server()
    with contextlib.closing(Worker(language, far.prefix)) as worker:
        worker.join(server.tcp, "job", rank=0, world_size=1)

        def has_more_after_a_round():
            assert worker.call("all_reduce", tensors={"x": filled(7, 4 * MIB)}) == {"x": 7}
            return server.metric("fanfold_lanes") > 4  # A stream starts with one.

        wait_until(has_more_after_a_round)
        assert has_more_after_a_round()
    wait_until(lambda: server.metric("fanfold_lanes") == 0)
