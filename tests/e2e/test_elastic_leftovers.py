"""What timed-out calls, departed workers and earlier rounds leave behind in an elastic job."""

import math
import re

import numpy as np
import pytest

import fanfold
from harness.checks import Code, refused
from harness.rounds import MIB, begin, together
from harness.server import PATIENCE, wait_until

QUORUM = {"world_size": 3, "min_workers": 2}


def wait_for_an_arrival(client, name):
    def arrivals():
        return [r.arrived for job in client.jobs() if job.name == name for r in job.open_rounds]

    wait_until(lambda: any(arrivals()))


def test_only_the_jobs_own_tensors_are_replaced_and_removed(client, job_name):
    client.put(f"{job_name}/embedding", np.ones(3))
    with refused(Code.NOT_FOUND):
        client.abort(job_name, remove_weights=True)
    client.join(job_name, world_size=1, min_workers=1).init(np.ones(2))
    client.abort(job_name, remove_weights=True)
    assert client.get(f"{job_name}/embedding").tolist() == [1, 1, 1]
    with refused(Code.NOT_FOUND):
        client.get(f"{job_name}/step")


@pytest.mark.serial
def test_a_mistaken_step_that_nobody_waits_for_does_not_block_its_key(client, job_name):
    jobs = [client.join(job_name, rank=rank, **QUORUM) for rank in (1, 2)]
    with client.join(job_name, rank=0, timeout=0.5, **QUORUM) as mistaken:
        jobs[0].init(np.ones(2))
        with refused(Code.ABORTED):
            mistaken.step(np.ones(2), key=0, update=fanfold.SGD(lr=100))
    results = together(jobs, lambda job: job.step(np.ones(2), key=0, update=fanfold.SGD(lr=0.5)))
    assert [(step, weights.tolist()) for step, weights in results] == [(1, [0.5, 0.5])] * 2


@pytest.mark.serial
def test_an_abandoned_round_gives_way_to_a_new_one(start_server, connect, job_name):
    client = connect(start_server("--memory-limit=64MiB").tcp)
    ones = np.ones(14 * MIB // 4, "f4")
    jobs = [client.join(job_name, rank=rank, **QUORUM) for rank in (1, 2)]
    with client.join(job_name, rank=0, timeout=1, **QUORUM) as lonely, refused(Code.ABORTED):
        lonely.all_reduce(ones, key=0)
    totals = together(jobs, lambda job: job.all_reduce(ones, key=1))
    assert [total[-1] for total in totals] == [2, 2]


def test_older_results_give_way_and_never_reopen(start_server, connect, job_name):
    client = connect(start_server("--memory-limit=64MiB").tcp)
    job = client.join(job_name, world_size=1, min_workers=1)
    ones = np.ones(3 * MIB, "f4")
    for key in range(6):
        assert job.all_reduce(ones * key, key=key)[-1] == key
    assert job.all_reduce(ones, key=5)[-1] == 5
    with refused(Code.OUT_OF_RANGE):
        job.all_reduce(ones, key=1)


@pytest.mark.parametrize("compress", [None, "bfloat16"])
def test_a_job_runs_on_in_the_memory_that_its_refusal_named(start_server, connect, compress):
    ones = np.ones(11 * MIB // 4, "f4")

    def train(limit):
        client = connect(start_server(f"--memory-limit={limit}", "--threads=2").tcp)
        job = client.join("job", world_size=1, min_workers=1)
        job.init(ones)
        for key in range(6):
            _, weights = job.step(ones, key=key, update=fanfold.Adam(lr=0.125), compress=compress)
        return weights

    with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit is 64 MiB") as refusal:
        train("64MiB")
    needed = float(re.search(r"the job needs (\S+) MiB", refusal.value.message)[1])
    np.testing.assert_allclose(train(f"{math.ceil(needed)}MiB"), 0.25, rtol=1e-2)


@pytest.mark.serial
def test_a_newcomer_is_not_given_a_rank_that_is_already_counted(client, job_name):
    terms = {"world_size": 4, "min_workers": 3}
    last = client.join(job_name, rank=3, **terms)
    with client.join(job_name, timeout=0.5, **terms) as gone, refused(Code.ABORTED):
        gone.all_reduce(np.ones(1), key=0)
    wait_until(
        lambda: not next(j for j in client.jobs() if j.name == job_name).workers[0].connected
    )
    newcomer = client.join(job_name, **terms)
    call = begin(newcomer.all_reduce, np.full(1, 10.0), key=0)
    assert last.all_reduce(np.full(1, 100.0), key=0).tolist() == [111]
    assert call.result(PATIENCE).tolist() == [111] and newcomer.contributors == [0, 1, 3]


def test_a_timeout_tells_of_the_contribution_that_disagreed(client, job_name):
    first = client.join(job_name, rank=0, timeout=2, **QUORUM)
    second = client.join(job_name, rank=1, **QUORUM)
    call = first.all_reduce(np.ones(3), key=5, wait=False)
    wait_for_an_arrival(client, job_name)
    with refused(Code.INVALID_ARGUMENT, "key 5"):
        second.all_reduce(np.ones(2), key=5)
    with refused(Code.ABORTED, "rank 1 gave float64[2]"):
        call.result()


def test_removed_weights_stay_removed_after_a_crash(start_server, connect, tmp_path):
    server = start_server(f"--state-dir={tmp_path}")
    client = connect(server.tcp)
    client.join("job", world_size=1, min_workers=1).init(np.ones(2))
    client.abort("job", remove_weights=True)
    server.kill()
    assert connect(start_server(f"--state-dir={tmp_path}").tcp).list() == []


def test_the_first_worker_back_after_a_restart_waits_for_the_rest(
    start_server, new_unix_target, connect
):
    listen = [new_unix_target()]
    server = start_server(listen=listen)
    terms = {"world_size": 2, "min_workers": 1, "straggler_wait": 30}
    first = connect(server.unix).join("job", rank=0, **terms)
    server.kill()
    call = begin(first.all_reduce, np.ones(1), key=0)
    server = start_server(listen=listen)
    wait_for_an_arrival(connect(server.unix), "job")
    assert call.result(PATIENCE).tolist() == [1]  # The other never comes, and is given up.
