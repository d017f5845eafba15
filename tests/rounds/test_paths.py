"""Results have the same bits on every path, and a client that can have no lane uses chunks."""

import time

import pytest

from harness import tour
from harness.certificates import Authority
from harness.relay import DOWN, UP, Relay
from harness.workers import COMMANDS


@pytest.fixture
def workers(new_worker):
    return [new_worker(language) for language in COMMANDS]


def assert_carried_by(path, server):
    moved = server.moved_bytes()
    assert moved[path] > 0.95 * moved.total(), moved


def test_on_lanes(start_server, workers):
    server = start_server()
    tour.everything(workers, [server.tcp] * 2)
    assert_carried_by("lane", server)


def test_on_lanes_under_tls(start_server, workers, tmp_path):
    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue("server")
    server = start_server(f"--tls-cert={cert}", f"--tls-key={key}")
    tour.everything(workers, [server.tcp] * 2, authority.cert)
    assert_carried_by("lane", server)


def test_with_lanes_off(start_server, workers):
    server = start_server("--lanes=off")
    with Relay(server.tcp) as relay:
        tour.everything(workers, [relay.target] * 2)
    assert_carried_by("grpc", server)
    assert relay.lanes.opened == 0


def test_over_a_unix_socket(start_server, workers):
    server = start_server()
    tour.everything(workers, [server.unix] * 2)
    moved = server.moved_bytes()
    assert moved["shared"] > 0 == moved["lane"]


def test_in_a_job_that_mixes_all_paths(start_server, new_worker):
    server = start_server()
    with Relay(server.tcp) as with_lanes, Relay(server.tcp) as without:
        without.divert_lanes(None)
        targets = [with_lanes.target, without.target, server.unix]
        workers = [new_worker(language) for language in COMMANDS for _ in targets]
        tour.everything(workers, targets * len(COMMANDS))
    for direction in (UP, DOWN):
        assert with_lanes.lanes.carried[direction] > 0.95 * with_lanes.carried[direction]
    assert server.moved_bytes()["shared"] > 0


@pytest.mark.parametrize("lanes_go", ["nowhere", "to another server"])
def test_lanes_that_are_refused_leave_chunks(start_server, workers, lanes_go):
    server, another = start_server(), start_server()
    with Relay(server.tcp) as balancer:
        balancer.divert_lanes(None if lanes_go == "nowhere" else another.tcp)
        tour.everything(workers, [balancer.target] * 2)
        assert "was lost" not in server.log
    assert_carried_by("grpc", server)
    assert (balancer.lanes.opened > 0) == (lanes_go != "nowhere")
    assert another.moved_bytes()["lane"] == 0


@pytest.mark.serial
def test_lanes_that_a_firewall_swallows_cost_two_seconds(start_server, new_worker, language):
    server, worker = start_server(), new_worker(language)
    worker.call("leave")  # Its process has started once this returns.
    with Relay(server.tcp) as firewall:
        firewall.lanes.silence()
        start = time.monotonic()
        tour.join([worker], [firewall.target])
        assert time.monotonic() - start < 3
        tour.all_reduce([worker])
        tour.calls(worker)
    assert_carried_by("grpc", server)
    assert firewall.lanes.opened > 0


@pytest.mark.serial
def test_a_job_waits_for_lanes_for_half_of_its_timeout_at_most(
    server, new_worker, language, job_name
):
    worker = new_worker(language)
    worker.call("leave")  # Its process has started once this returns.
    with Relay(server.tcp) as firewall:
        firewall.lanes.silence()
        start = time.monotonic()
        worker.join(firewall.target, job_name, rank=0, world_size=1, timeout=1)
        assert time.monotonic() - start < 1.8
        worker.call("leave")
