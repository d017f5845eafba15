"""Elastic all-reduces: who is counted, when a round closes, and what is kept."""

import time

import numpy as np
import pytest

from harness.checks import DTYPES, Code, assert_same, invalid, refused
from harness.raw_rounds import wait_for_arrivals, wait_for_workers
from harness.relay import Relay
from harness.rounds import MIB, assert_equal, failures, noise, ranks_named, reduced, together
from harness.server import PATIENCE

NEVER = 3600


def digit(job):
    """A contribution from which a sum shows the ranks that it holds."""
    return np.int64([10**job.rank])


def outcome(job, key, value=None):
    total = job.all_reduce(digit(job) if value is None else value, key=key)
    return total.item(), job.contributors


def outcomes(jobs, key):
    return together(jobs, lambda job: outcome(job, key))


@pytest.mark.parametrize("size", [5, 60_001])
@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
def test_a_state_dict_of_every_dtype(server, join, op, size):
    dtypes = [d for d in DTYPES if op in ("min", "max") or d.kind != "b"]
    weights = [1, 1, 1] if op in ("min", "max") else [1, 4, 2]
    parts = [{d.name: noise(size, d, rank) for d in dtypes} for rank in range(3)]
    jobs = join([server.tcp, server.unix, server.tcp], min_workers=2, straggler_wait=NEVER)
    results = together(
        jobs, lambda j: j.all_reduce(parts[j.rank], op=op, weight=weights[j.rank], key=7)
    )
    expected = reduced(parts, op, weights)
    for job, result in zip(jobs, results, strict=True):
        assert job.contributors == [0, 1, 2]
        assert_equal(result, expected)


def test_ranks_are_given_out_from_the_lowest_free_one(server, connect, job_name):
    def join(**rank):
        return connect(server.tcp).join(job_name, world_size=3, min_workers=1, **rank)

    jobs = [join(rank=1), join(), join()]
    assert [job.rank for job in jobs] == [1, 0, 2]
    with refused(Code.RESOURCE_EXHAUSTED, "3"):
        join()
    jobs[1].leave()
    assert join().rank == 0


def test_a_round_waits_for_its_quorum_but_not_for_ranks_that_never_joined(
    server, join, connect, job_name
):
    options = {"world_size": 8, "min_workers": 2, "straggler_wait": NEVER}
    (first,) = join([server.tcp], **options)
    future = first.all_reduce(digit(first), key=0, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    second = connect(server.tcp).join(job_name, rank=5, **options)
    assert outcome(second, 0) == (100_001, [0, 5])
    assert future.result(PATIENCE) == [100_001]


def test_a_straggler_is_waited_for_then_left_out_and_still_gets_the_result(server, join):
    jobs = join([server.tcp] * 3, min_workers=2, straggler_wait=0.2)
    start = time.monotonic()
    assert outcomes([jobs[0], jobs[2]], 0) == [(101, [0, 2])] * 2
    assert time.monotonic() - start >= 0.2
    assert outcome(jobs[1], 0) == (101, [0, 2])


def test_a_straggler_that_goes_is_not_waited_for(server, join, job_name):
    jobs = join([server.tcp] * 3, min_workers=2, straggler_wait=NEVER)
    futures = [job.all_reduce(digit(job), key=0, wait=False) for job in jobs[:2]]
    wait_for_arrivals(server.tcp, job_name, [0, 1])
    jobs[2].leave()
    assert [future.result(PATIENCE).item() for future in futures] == [11, 11]


def test_a_ranks_first_contribution_wins_even_when_its_worker_is_replaced(
    server, join, connect, job_name
):
    options = {"world_size": 2, "min_workers": 2}
    old, other = join([server.tcp] * 2, **options)
    fenced = old.all_reduce(digit(old), key=0, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    new = connect(server.tcp).join(job_name, rank=0, **options)
    assert fenced.exception(PATIENCE).code == Code.FAILED_PRECONDITION
    repeated = new.all_reduce(np.int64([5]), key=0, wait=False)
    assert outcome(other, 0) == (11, [0, 1])
    assert repeated.result(PATIENCE) == [11]

    with refused(Code.FAILED_PRECONDITION, "rank 0"):
        outcome(old, 1, np.int64([7]))
    assert outcomes([new, other], 1) == [(11, [0, 1])] * 2


def test_the_last_four_results_are_kept_and_an_older_key_never_reopens(server, join):
    (job,) = join([server.tcp], min_workers=1)
    for key in range(0, 60, 10):
        outcome(job, key, np.int64([key]))
    for key in (20, 30, 40, 50):
        assert outcome(job, key, np.int64([-1])) == (key, [0])
    for key in (0, 5, 10):
        with refused(Code.OUT_OF_RANGE, str(key)):
            outcome(job, key)
    assert outcome(job, 60) == (1, [0])


def test_a_worker_that_waits_while_the_job_goes_on_without_it_is_told(server, join, job_name):
    behind, *others = join([server.tcp] * 3, min_workers=2, straggler_wait=0.01)
    waiting = behind.all_reduce(digit(behind), key=0, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    for key in range(1, 5):
        assert not waiting.done()
        assert outcomes(others, key) == [(110, [1, 2])] * 2
    assert waiting.exception(PATIENCE).code == Code.OUT_OF_RANGE


def test_an_old_key_stays_open_for_a_worker_that_is_in_the_later_ones(server, join):
    eager, other = join([server.tcp] * 2, min_workers=2)
    futures = [eager.all_reduce(digit(eager), key=key, wait=False) for key in range(6)]
    for key in [1, 2, 3, 4, 5, 0]:
        assert outcome(other, key) == (11, [0, 1])
    assert [future.result(PATIENCE).item() for future in futures] == [11] * 6


def test_several_keys_may_be_open_and_be_sent_in_any_order(server, join):
    parts = [[noise(400_000, "f4", [key, rank]) for rank in range(2)] for key in range(3)]

    def work(job):
        keys = [0, 1, 2] if job.rank else [2, 0, 1]
        futures = {key: job.all_reduce(parts[key][job.rank], key=key, wait=False) for key in keys}
        return [futures[key].result(PATIENCE) for key in range(3)]

    for results in together(join([server.tcp] * 2, min_workers=2), work):
        for result, part in zip(results, parts, strict=True):
            assert_same(result, reduced(part))


def test_a_new_run_under_an_old_name_gets_none_of_the_old_results(server, join):
    (old,) = join([server.tcp], min_workers=1)
    outcome(old, 0, np.int64([5]))
    old.leave()
    (new,) = join([server.tcp], min_workers=1)
    assert new.epoch != old.epoch
    assert outcome(new, 0) == (1, [0])


def test_a_timeout_fails_one_call_and_its_tensor_still_counts(server, connect, job_name):
    hasty, patient = (
        connect(server.tcp).join(job_name, world_size=2, min_workers=2, timeout=timeout)
        for timeout in (0.3, PATIENCE)
    )
    (error,) = failures([hasty], lambda job: outcome(job, 0))
    assert 1 in ranks_named(error.message)
    assert outcome(patient, 0) == (11, [0, 1])


@pytest.mark.parametrize(
    ("value", "options", "word", "ranks"),
    [
        (np.int64([1, 2]), {}, "[2]", {0, 1}),
        (np.int32([1]), {}, "int32", {0, 1}),
        (np.int64([1]), {"op": "max"}, "max", {0, 1}),
        (np.int64([1]), {"weight": -1}, "weight", set()),
    ],
    ids=["shape", "dtype", "op", "weight"],
)
def test_a_bad_contribution_fails_alone(server, join, job_name, value, options, word, ranks):
    jobs = join([server.tcp] * 2, min_workers=2)
    future = jobs[0].all_reduce(digit(jobs[0]), key=0, wait=False)
    wait_for_arrivals(server.tcp, job_name, [0])
    with invalid(word) as caught:
        jobs[1].all_reduce(value, key=0, **options)
    assert ranks_named(caught.value.message) >= ranks
    assert outcome(jobs[1], 0) == (11, [0, 1])
    assert future.result(PATIENCE) == [11]


def test_strict_and_elastic_verbs_do_not_mix(client):
    elastic = client.join("elastic", world_size=1, min_workers=1)
    strict = client.join("strict", world_size=1, rank=0)
    for call in (elastic.barrier, lambda: elastic.all_gather(np.ones(1)), strict.latest):
        with invalid():
            call()
    with invalid("key"):
        elastic.all_reduce(np.ones(1))


def test_a_link_that_breaks_during_an_upload_is_mended_unseen(server, join):
    parts = [noise(MIB, "f4", rank) for rank in range(2)]
    with Relay(server.tcp) as relay:
        jobs = join([server.tcp, relay.target], min_workers=2)
        relay.after(2 * MIB, relay.reset)
        for result in together(jobs, lambda job: job.all_reduce(parts[job.rank], key=0)):
            assert_same(result, reduced(parts))
        assert relay.resets == 1


def test_a_worker_that_was_replaced_while_away_does_not_take_its_rank_back(
    server, join, connect, job_name
):
    options = {"world_size": 2, "min_workers": 2}
    with Relay(server.tcp) as relay:
        other, old = join([server.tcp, relay.target], **options)
        relay.upstream = None
        relay.reset()
        wait_for_workers(server.tcp, job_name, [0])
        new = connect(server.tcp).join(job_name, rank=1, **options)
        relay.upstream = server.tcp
        with refused(Code.FAILED_PRECONDITION, "rank 1"):
            outcome(old, 0, np.int64([5]))
    assert outcomes([other, new], 0) == [(11, [0, 1])] * 2
