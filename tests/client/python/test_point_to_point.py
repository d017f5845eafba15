"""Sends and receives: their order, what they wait for, and what ends them."""

import json
import random
import subprocess

import numpy as np
import pytest

from harness import raw_rounds
from harness.checks import Code, assert_same, invalid, refused
from harness.rounds import MIB, begin, noise, together
from harness.server import PATIENCE, Server, environment, wait_until

HUGE = 6 * MIB  # Elements of float32: past every window, and enough for the pipes.


@pytest.fixture(scope="module")
def without_lanes():
    server = Server("--lanes=off")
    yield server
    server.kill()


@pytest.fixture(params=["lanes", "chunks", "unix", "two servers"])
def jobs(request, server, without_lanes, join):
    targets = {"lanes": server.tcp, "chunks": without_lanes.tcp, "unix": server.unix}
    return join([targets.get(request.param, f"{server.tcp},{without_lanes.tcp}")] * 3)


def test_a_send_passes_collectives_that_wait_for_a_third_rank(jobs):
    ones, x = np.ones(HUGE, "f4"), noise(HUGE, "f4", 0)

    def collectives(job):
        return [
            job.all_reduce(ones, out=np.empty_like(ones), wait=False),
            job.all_gather(np.ones(job.rank), stack=False, wait=False),
            job.all_reduce(1, wait=False),
        ]

    futures = [collectives(job) for job in jobs[:2]]
    sent = jobs[0].send(x, to=1, wait=False)
    assert_same(jobs[1].recv(0), x)
    assert sent.result(PATIENCE) is None
    assert not any(future.done() for own in futures for future in own)
    for own in [*futures, collectives(jobs[2])]:
        total, gathered, count = (future.result(PATIENCE) for future in own)
        assert (total == 3).all() and [len(row) for row in gathered] == [0, 1, 2] and count == 3


def test_tags_match_in_any_order_and_each_keeps_its_own(jobs):
    sends = [jobs[0].send(np.full(HUGE // 4, i, "f4"), 1, i % 2, wait=False) for i in range(4)]
    assert [set(jobs[1].recv(0, tag)[::999]) for tag in (1, 0, 1, 0)] == [{1}, {0}, {3}, {2}]
    assert [sent.result(PATIENCE) for sent in sends] == [None] * 4


@pytest.mark.parametrize("seed", range(2))
def test_calls_in_any_order_all_end_with_their_values(jobs, seed):
    """Each rank shuffles its sends and receives among the collectives, and then waits."""
    chance = random.Random(seed)
    sizes = [0, 5, 40_000, 300_000, 1_200_000]
    messages = [(*chance.sample(range(3), 2), tag, chance.choice(sizes)) for tag in range(30)]
    collectives = [
        (chance.choice(["all_reduce", "all_to_all", "probe"]), chance.choice(sizes))
        for _ in range(8)
    ]

    def collective(job, verb, size):
        x = np.full(3 * size, job.rank, "f4")
        if verb == "all_reduce":
            return job.all_reduce(x, out=x, wait=False), np.full(3 * size, 3, "f4")
        future = job.all_to_all(x, [size] * 3 if verb == "probe" else None, wait=False)
        return future, np.arange(3, dtype="f4").repeat(size)

    def work(job):
        calls = [m for m in messages if job.rank in m[:2]] + [None] * len(collectives)
        random.Random(3 * seed + job.rank).shuffle(calls)
        remaining, checks = iter(collectives), []
        for call in calls:
            if call is None:
                checks.append(collective(job, *next(remaining)))
                continue
            source, to, tag, size = call
            x = np.full(size, tag, "f4")
            if source == job.rank:
                checks.append((job.send(x, to, tag, wait=False), None))
            else:
                checks.append((job.recv(source, tag, wait=False), x))
        return all(np.array_equal(future.result(PATIENCE), value) for future, value in checks)

    assert together(jobs, work) == [True] * 3


def test_a_receive_from_any_rank_says_which(jobs):
    sends = [job.send(np.full(300_000, job.rank), 1, wait=False) for job in (jobs[0], jobs[2])]
    received = dict(jobs[1].recv_any() for _ in sends)
    assert {rank: set(x) for rank, x in received.items()} == {0: {0}, 2: {2}}
    with invalid("recv_any"):
        jobs[1].recv(None)


def test_more_receives_than_collectives_may_be_open(server, join):
    a, b = join([server.tcp] * 2)
    receives = [job.recv(1 - job.rank, wait=False) for job in (a, b) for _ in range(1200)]
    for job in (a, b):
        for i in range(1200):
            job.send(i, 1 - job.rank, wait=False)
    assert [future.result(PATIENCE) for future in receives] == [*range(1200)] * 2


def test_the_ranks_that_remain_go_on_and_the_name_is_free(jobs, join, server):
    jobs[0].leave()
    (newcomer,) = join([server.tcp])
    assert newcomer.all_reduce(5) == 5
    received = jobs[2].recv(1, wait=False)
    jobs[1].send(7, to=2)
    assert received.result(PATIENCE) == 7
    with refused(Code.ABORTED, "rank 0", "has left"):
        jobs[1].barrier()


def test_the_first_stage_may_leave_before_the_last_has_joined(server, client, job_name):
    first, second = (client.join(job_name, rank=rank, world_size=3) for rank in range(2))
    sent = first.send(7, to=1, wait=False)
    passed = second.send(second.recv(0), to=2, wait=False)
    first.leave()
    assert client.join(job_name, rank=2, world_size=3).recv(1) == 7
    assert sent.result(PATIENCE) is None and passed.result(PATIENCE) is None


def test_a_job_with_no_sends_awaits_nobody_once_a_rank_has_left(client, job_name):
    old = [client.join(job_name, rank=rank, world_size=4) for rank in range(3)]
    old[0].leave()
    new = [client.join(job_name, rank=rank, world_size=4) for rank in (3, 2, 1, 0)]
    assert together(new, lambda job: job.all_reduce(1)) == [4] * 4
    with refused(Code.ABORTED, "rank 3 had not joined when rank 0"):
        old[1].send(1, to=3)


@pytest.mark.parametrize("call", [lambda job: job.send(1, to=0), lambda job: job.recv(0)])
@pytest.mark.parametrize("leaves_first", [True, False])
def test_a_peer_that_leaves_is_named_at_once(server, connect, join, job_name, call, leaves_first):
    jobs, client = join([server.tcp] * 3), connect(server.tcp)
    if leaves_first:
        jobs[0].leave()
    waiting = begin(call, jobs[1])
    if not leaves_first:
        wait_until(lambda: any(job.open_rounds for job in client.jobs() if job.name == job_name))
        jobs[0].leave()
    with refused(Code.ABORTED, "rank 0", "has left"):
        waiting.result(PATIENCE)


def test_jobs_shows_what_has_no_partner(start_server, connect, join, bin_dir, job_name):
    server = start_server()
    jobs, client = join([server.tcp] * 3), connect(server.tcp)
    waiting = [jobs[0].send(1, to=1, tag=7, wait=False), jobs[2].recv_any(tag=8, wait=False)]
    wait_until(lambda: len(client.jobs()[0].open_rounds) == 2)

    def tool(*flags):
        command = [bin_dir / "fanfold", "jobs", f"--target={server.tcp}", *flags]
        return subprocess.check_output(command, text=True, env=environment(), timeout=PATIENCE)

    send, recv = json.loads(tool("--json"))[0]["open_rounds"]
    assert (send["kind"], send["key"], send["arrived"], send["missing"]) == ("send", 7, [0], [1])
    assert (recv["kind"], recv["key"], recv["arrived"], recv["missing"]) == ("recv", 8, [2], [])
    text = tool()
    assert "send with tag 7 open for" in text and "rank 0 waits for rank 1" in text
    assert "rank 2 waits for any rank" in text
    # Released clients fail on a kind that they do not know.
    assert {entry.kind for entry in raw_rounds.listed(server.tcp, job_name).open_rounds} == {0}
    client.abort(job_name)
    assert {future.exception(PATIENCE).code for future in waiting} == {Code.ABORTED}


def test_a_send_that_times_out_names_the_call_that_its_peer_waits_in(server, join):
    a, b = join([server.tcp] * 2)
    b.recv(0, tag=2, wait=False)
    together([a, b], lambda job: job.barrier())
    with refused(Code.ABORTED, "tag 1 timed out", "the recv at rank 1 from rank 0 with tag 2"):
        a.send(1, to=1, tag=1, timeout=0.05)


def test_a_draining_server_lets_an_open_send_end(start_server, connect, join):
    server = start_server()
    (a, b), client = join([server.tcp] * 2), connect(server.tcp)
    x = noise(HUGE, "f4", 0)
    sent = a.send(x, to=1, wait=False)
    wait_until(lambda: client.jobs()[0].open_rounds)
    server.process.terminate()
    wait_until(lambda: "waiting, up to --drain-timeout" in server.log)
    assert_same(b.recv(0), x)
    assert sent.result(PATIENCE) is None and server.wait() == 0


def test_an_elastic_job_refuses_them(client):
    with client.join("job", world_size=2, min_workers=1) as job:
        for call in (lambda: job.send(1, 1), lambda: job.recv(1), lambda: job.scatter([1, 2])):
            with invalid("not for an elastic job"):
                call()
        assert job.all_reduce(6, "product", key=0) == 6
