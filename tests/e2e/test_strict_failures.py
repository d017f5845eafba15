"""A strict job fails at once and on every rank, and says who is to blame."""

import time

import numpy as np
import pytest

from harness.checks import Code, assert_same, invalid, refused
from harness.raw_rounds import wait_for_arrivals, wait_for_workers
from harness.rounds import MIB, failures, ranks_named, together
from harness.server import PATIENCE

X = np.ones((2, 3), "f4")
LARGE = np.ones(3 * MIB, "f4")

# What ranks 0 and 1 call, what rank 2 calls, and words that tell the two apart.
MISMATCHES = {
    "shape": (lambda j: j.all_reduce(X), lambda j: j.all_reduce(X.T), ["2,3", "3,2"]),
    "large shape": (lambda j: j.all_reduce(LARGE), lambda j: j.all_reduce(LARGE[1:]), ["3145727"]),
    "dtype": (
        lambda j: j.all_reduce(X),
        lambda j: j.all_reduce(X.view("i4")),
        ["float32", "int32"],
    ),
    "op": (lambda j: j.all_reduce(X), lambda j: j.all_reduce(X, op="max"), ["sum", "max"]),
    "kind": (lambda j: j.all_gather(X), lambda j: j.barrier(), ["all_gather", "barrier"]),
    "root": (lambda j: j.broadcast(X, root=0), lambda j: j.broadcast(X, root=2), ["root"]),
    "name": (lambda j: j.all_reduce({"bias": X}), lambda j: j.all_reduce({"gain": X}), ["gain"]),
    "count": (lambda j: j.all_reduce({"a": X}), lambda j: j.all_reduce({"a": X, "b": X}), []),
}

# What rank 2 calls while the others all-reduce X, and a word for its mistake.
MISTAKES = {
    "negative weight": (lambda j: j.all_reduce(X, weight=-1), "weight"),
    "NaN weight": (lambda j: j.all_reduce(X, weight=np.nan), "weight"),
    "infinite weight": (lambda j: j.all_reduce(X, weight=np.inf), "weight"),
    "weight with max": (lambda j: j.all_reduce(X, op="max", weight=2), "weight"),
    "fraction of an integer": (lambda j: j.all_reduce(X.view("i4"), weight=0.5), "weight"),
    "unknown op": (lambda j: j.all_reduce(X, op="median"), "median"),
    "root outside the world": (lambda j: j.broadcast(X, root=3), "root"),
    "no such dtype": (lambda j: j.all_reduce(X.astype("c8")), "complex64"),
    "out of another shape": (lambda j: j.all_reduce(X, out=np.empty(5, "f4")), "out"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_names_both_ranks_without_waiting_for_the_rest(server, join, job_name, case):
    usual, odd, words = MISMATCHES[case]
    jobs = join([server.tcp, server.tcp, server.unix])
    errors = failures([jobs[0], jobs[2]], lambda job: (odd if job.rank == 2 else usual)(job))
    for error in errors + failures([jobs[1]], usual):
        assert error.code == Code.ABORTED
        assert ranks_named(error.message) >= {0, 2}
        assert all(word in error.message.replace(", ", ",") for word in words), error.message


@pytest.mark.parametrize("case", MISTAKES)
def test_one_ranks_mistake_is_told_to_the_others(server, join, job_name, case):
    mistake, word = MISTAKES[case]
    jobs = join([server.tcp] * 3)
    waiting = jobs[0].all_reduce(X, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    with invalid(word):
        mistake(jobs[2])
    error = waiting.exception(PATIENCE)
    assert error.code == Code.ABORTED and 2 in ranks_named(error.message) and word in error.message


def test_a_mean_needs_some_weight(server, join):
    jobs = join([server.tcp] * 2)
    for error in failures(jobs, lambda job: job.all_reduce(X, op="mean", weight=0)):
        assert "weight" in error.message


@pytest.mark.parametrize(
    ("options", "words", "ranks"),
    [
        ({"rank": 1, "world_size": 3}, ["world", "3", "2"], {0, 1}),
        ({"rank": 0, "world_size": 2}, [], {0}),
        ({"rank": 1, "world_size": 2, "min_workers": 1}, ["min_workers"], {0, 1}),
    ],
    ids=["world size", "duplicate rank", "elastic"],
)
def test_a_join_that_disagrees_is_refused_and_the_job_goes_on(
    server, connect, job_name, options, words, ranks
):
    first = connect(server.tcp).join(job_name, rank=0, world_size=2)
    with refused(Code.INVALID_ARGUMENT, *words) as caught:
        connect(server.tcp).join(job_name, **options)
    assert ranks_named(caught.value.message) >= ranks
    second = connect(server.tcp).join(job_name, rank=1, world_size=2)
    assert_same(together([first, second], lambda job: job.all_reduce(X))[0], 2 * X)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": -1, "world_size": 2}, "rank"),
        ({"world_size": 2}, "rank"),
        ({"rank": 0, "world_size": 0}, "world"),
        ({"rank": 0, "world_size": 1025}, "world"),
        ({"world_size": 2, "min_workers": 3}, "min_workers"),
        ({"world_size": 2, "min_workers": 1, "straggler_wait": -1}, "straggler_wait"),
    ],
    ids=str,
)
def test_a_join_that_makes_no_sense(client, options, word):
    with invalid(word):
        client.join("job", **options)


@pytest.mark.parametrize("theirs", ["ba", "a", "b"])
def test_ranks_must_list_the_same_servers(server, start_server, connect, job_name, theirs):
    targets = {"a": server.tcp, "b": start_server().tcp}
    first = connect(list(targets.values())).join(job_name, rank=0, world_size=2)
    with invalid("server") as caught:
        connect([targets[key] for key in theirs]).join(job_name, rank=1, world_size=2)
    assert ranks_named(caught.value.message) == {0, 1}
    first.leave()


@pytest.mark.serial
def test_a_timeout_names_the_missing_ranks(server, connect, job_name):
    jobs = [connect(server.tcp).join(job_name, rank=r, world_size=5, timeout=0.3) for r in range(4)]
    start = time.monotonic()
    for error in failures([jobs[0], jobs[2], jobs[3]], lambda job: job.all_reduce(X)):
        assert error.code == Code.ABORTED and ranks_named(error.message) >= {1, 4}
    assert time.monotonic() - start >= 0.3


@pytest.mark.serial
def test_a_stopped_server_does_not_hang_a_worker(start_server, join):
    server = start_server()
    jobs = join([server.tcp, server.unix], timeout=0.2)
    with server.paused():
        errors = failures(jobs, lambda job: job.all_reduce(LARGE))
    assert [error.code for error in errors] == [Code.DEADLINE_EXCEEDED] * 2


def test_a_lost_server_of_a_list_is_named(server, start_server, join, job_name):
    second = start_server()
    jobs = join([[server.tcp, second.tcp]] * 3)
    futures = [job.all_reduce(LARGE, wait=False) for job in jobs[:2]]
    wait_for_arrivals(second.tcp, job_name, [0, 1])
    second.kill()
    for future in futures:
        assert second.tcp in future.exception(PATIENCE).message
    wait_for_workers(server.tcp, job_name, [])


def test_a_rank_that_left_fails_the_next_round_and_the_name_is_free(server, join, job_name):
    jobs = join([server.tcp] * 3)
    together(jobs, lambda job: job.barrier())
    jobs[2].leave()
    for _ in range(2):
        for error in failures(jobs[:2], lambda job: job.all_reduce(X)):
            assert error.code == Code.ABORTED and "rank 2" in error.message

    again = join([server.tcp] * 2)
    assert again[0].epoch == again[1].epoch != jobs[0].epoch
    for job in jobs[:2]:
        job.leave()
    assert_same(together(again, lambda job: job.all_reduce(X))[0], 2 * X)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_leaving_right_after_the_last_round_spoils_it_for_nobody(server, join, transport):
    def work(job):
        results = job.all_reduce(LARGE), job.broadcast(LARGE * job.rank, root=1)
        job.leave()
        return results

    for total, copy in together(join([getattr(server, transport)] * 3), work):
        assert_same(total, 3 * LARGE)
        assert_same(copy, LARGE)
