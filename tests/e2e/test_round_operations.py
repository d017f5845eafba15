"""Rounds as an operator meets them: listing, aborting, metrics, memory and draining."""

import os
import signal
import socket

import numpy as np
import pytest

import fanfold
from harness import tools
from harness.checks import Code, assert_same, refused
from harness.raw_rounds import Worker, chunked, wait_for_arrivals
from harness.rounds import MIB, begin, failures, together
from harness.server import PATIENCE, wait_until

X = np.ones(3, "f4")
MODES = {"strict": ({}, {}), "elastic": ({"min_workers": 3}, {"key": 0})}


def in_use(server):
    return server.metric("fanfold_memory_bytes", device="cpu")


def start_draining(server):
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: tools.run("fanfold", "health", f"--target={server.tcp}").returncode != 0)


def test_the_list_shows_who_holds_up_a_round(server, join, connect, job_name):
    jobs = join([server.tcp] * 3, world_size=4)
    jobs[1].all_reduce(X, wait=False)
    wait_for_arrivals(server.tcp, job_name, [1])
    (job,) = (job for job in connect(server.tcp).jobs() if job.name == job_name)
    assert (job.world_size, job.epoch, job.completed_rounds) == (4, jobs[0].epoch, 0)
    assert [(w.rank, w.host, w.pid) for w in job.workers if w.connected] == [
        (rank, socket.gethostname(), os.getpid()) for rank in range(3)
    ]
    (open_round,) = job.open_rounds
    assert (list(open_round.arrived), list(open_round.missing)) == ([1], [0, 2, 3])
    assert not connect(server.tcp, namespace="another").jobs()


@pytest.mark.parametrize("mode", MODES)
def test_abort_ends_a_job_for_good(server, join, connect, job_name, mode):
    options, key = MODES[mode]
    jobs, operator = join([server.tcp] * 3, **options), connect(server.tcp)
    futures = [job.all_reduce(X, wait=False, **key) for job in jobs[:2]]
    wait_for_arrivals(server.tcp, job_name, [0, 1])
    operator.abort(job_name)
    errors = [future.exception(PATIENCE) for future in futures]
    for error in errors + failures(jobs, lambda job: job.all_reduce(X, **key)):
        assert error.code == Code.ABORTED and "abort" in error.message
    with refused(Code.NOT_FOUND, job_name):
        operator.abort(job_name)


def test_metrics_count_rounds_and_stragglers_and_hold_no_names(start_server, join, job_name):
    server = start_server()

    def gauges():
        return [server.metric(f"fanfold_{name}") for name in ("jobs", "workers", "open_rounds")]

    jobs = join([server.tcp] * 2)
    together(jobs, lambda job: (job.barrier(), job.all_reduce(X)))
    future = jobs[0].all_reduce(X, wait=False)
    wait_until(lambda: gauges() == [1, 2, 1] and server.metric("fanfold_oldest_round_seconds") > 0)
    assert job_name not in server.scrape()
    jobs[1].leave()
    assert future.exception(PATIENCE).code == Code.ABORTED
    wait_until(lambda: gauges() == [0, 0, 0])
    assert server.metric("fanfold_oldest_round_seconds") == 0

    jobs = join([server.tcp] * 3, min_workers=1, straggler_wait=0.1)
    jobs[0].all_reduce(X, key=0)
    assert server.metric("fanfold_rounds_total", outcome="completed") == 3
    assert server.metric("fanfold_rounds_total", outcome="aborted") == 1
    assert server.metric("fanfold_round_seconds_count") >= 3
    assert server.metric("fanfold_stragglers_total") == 2
    assert server.metric("fanfold_straggler_wait_seconds_sum") >= 0.1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_job_that_all_have_left_frees_its_memory(start_server, connect, mode, transport):
    server, (options, key) = start_server(), MODES[mode]
    clients = [connect(getattr(server, transport)) for _ in range(3)]
    jobs = [c.join("job", rank=rank, world_size=3, **options) for rank, c in enumerate(clients)]
    large = np.ones(MIB, "f4")
    together(jobs, lambda job: job.all_reduce(large, **key))
    jobs[0].all_reduce(large, wait=False, **dict.fromkeys(key, 1))
    wait_until(lambda: in_use(server) >= MIB)
    for client in clients:
        client.close()
    wait_until(lambda: in_use(server) + server.metric("fanfold_jobs") == 0)
    assert server.mapped_regions() == 0


def test_an_elastic_round_that_cannot_fit_is_refused_before_the_upload(start_server, join):
    server = start_server("--memory-limit=32MiB")
    (job,) = join([server.tcp], world_size=4, min_workers=1)
    for call in (job.init, lambda x: job.all_reduce(x, key=0)):
        with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
            call(np.zeros(40 * MIB, "i1"))
    assert server.metric("fanfold_moved_bytes_total", path="wire_in") < 1000
    assert server.metric("fanfold_refusals_total", reason="memory") == 2
    assert_same(job.all_reduce(X, key=0), X)


def test_a_round_whose_result_could_never_fit_is_refused_before_any_upload(start_server):
    server = start_server("--memory-limit=32MiB")
    with Worker(server.tcp, job="job", world_size=4, min_workers=4) as worker:
        worker.contribute(1, chunked([40 * MIB], "int8"), timeout_micros=2_000_000)
        assert "--memory-limit" in worker.result(1, Code.RESOURCE_EXHAUSTED).message
        assert not worker.accepted


@pytest.mark.parametrize("mode", MODES)
def test_a_draining_server_finishes_the_open_round_and_no_more(
    start_server, join, connect, job_name, mode
):
    server, (options, key) = start_server("--drain-timeout=1h"), MODES[mode]
    jobs, newcomer = join([server.tcp, server.unix, server.tcp], **options), connect(server.tcp)
    large = np.ones(2 * MIB, "f4")
    futures = [job.all_reduce(large, wait=False, **key) for job in jobs[:2]]
    wait_for_arrivals(server.tcp, job_name, [0, 1])
    start_draining(server)
    with refused(Code.UNAVAILABLE):
        newcomer.join("another", rank=0, world_size=1, timeout=1)
    for total in [jobs[2].all_reduce(large, **key), *(f.result(PATIENCE) for f in futures)]:
        assert_same(total, 3 * large)
    assert server.wait() == 0


def test_a_step_that_ends_during_the_drain_is_in_the_checkpoint(
    start_server, join, connect, job_name, tmp_path
):
    server = start_server("--drain-timeout=1h", f"--state-dir={tmp_path}")
    jobs = join([server.tcp] * 2, min_workers=2)
    jobs[0].init({"w": X})
    first = begin(jobs[0].step, {"w": X}, key=0, update=fanfold.SGD(lr=3.0))
    wait_for_arrivals(server.tcp, job_name, [0])
    start_draining(server)
    assert jobs[1].step({"w": X}, key=0, update=fanfold.SGD(lr=3.0))[0] == 1
    assert first.result(PATIENCE)[0] == 1 and server.wait() == 0
    client = connect(start_server(f"--state-dir={tmp_path}").tcp)
    assert client.get(f"{job_name}/step") == 1
    assert_same(client.get(f"{job_name}/weights/w"), -2 * X)


def test_a_round_that_never_ends_delays_the_exit_only_by_the_drain_timeout(
    start_server, join, job_name
):
    server = start_server("--drain-timeout=100ms")
    jobs = join([server.tcp] * 2)
    future = jobs[0].all_reduce(X, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    assert server.stop() == 0
    assert future.exception(PATIENCE).code == Code.UNAVAILABLE
    assert "--drain-timeout has passed" in future.exception().message
