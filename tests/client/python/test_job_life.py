"""A job's futures, and how it ends: with blocks, closed and dropped clients, stalls."""

import gc
import pickle
import threading

import numpy as np
import pytest

import fanfold
from harness.checks import Code, assert_same, invalid, refused
from harness.raw_rounds import wait_for_arrivals
from harness.relay import Relay
from harness.rounds import MIB, begin, together
from harness.server import PATIENCE, wait_until


def test_what_a_job_says_of_itself(client):
    with client.join("job", rank=np.int64(0), world_size=1, timeout=None) as job:
        assert job.contributors == []
        job.barrier()
        assert (job.name, job.rank, job.world_size, job.contributors) == ("job", 0, 1, [0])
        assert job.epoch == client.jobs()[0].epoch
        assert repr(job) == "<fanfold.Job 'job': rank 0 of 1>"
        with pytest.raises(TypeError, match="join in each process"):
            pickle.dumps(job)
    job.leave()
    assert client.jobs() == []
    with refused(Code.FAILED_PRECONDITION, "left"):
        job.barrier()


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"rank": "0"}, "rank must be an integer"),
        ({"rank": None}, "needs rank="),
        ({"world_size": 1 << 40}, "world_size"),
        ({"straggler_wait": 1}, "min_workers="),
        ({"min_workers": 1, "straggler_wait": float("nan")}, "straggler_wait"),
        ({"timeout": "30s"}, "timeout"),
    ],
)
def test_a_bad_setting_is_named(client, options, word):
    with invalid(word):
        client.join("job", **{"rank": 0, "world_size": 1} | options)


def test_leave_waits_for_the_open_rounds(server, join, job_name):
    first, second = join([server.tcp] * 2)
    future = first.all_reduce(1, wait=False)
    assert not future.cancel()
    left = begin(first.leave)
    wait_for_arrivals(server.tcp, job_name, [0])
    assert not left.done()
    assert second.all_reduce(2) == 3
    left.result(PATIENCE)
    assert future.result(0) == 3


def test_an_exception_in_a_with_block_reaches_the_other_ranks(server, join):
    first, second = join([server.tcp] * 2)
    future = first.barrier(wait=False)
    with pytest.raises(ZeroDivisionError), second:
        raise ZeroDivisionError("the loss \udc80")
    with refused(Code.ABORTED, "rank 1", "ZeroDivisionError: the loss"):
        future.result(PATIENCE)


@pytest.mark.parametrize("options", [{}, {"min_workers": 2}], ids=["strict", "elastic"])
def test_closing_the_client_ends_its_jobs(server, connect, job_name, options):
    client = connect(server.tcp, namespace=job_name)
    job = client.join("job", rank=0, world_size=2, **options)
    future = job.all_reduce(1, key=0 if options else None, wait=False)
    client.close()
    with refused(Code.CANCELLED, "closed"):
        future.result(0)
    with refused(Code.FAILED_PRECONDITION, "closed"):
        client.join("job", rank=0, world_size=2)
    wait_until(lambda: connect(server.tcp, namespace=job_name).jobs() == [])


def test_a_dropped_job_finishes_its_rounds_and_ends_its_threads(server, job_name):
    before = set(threading.enumerate())
    x = np.ones(MIB, "f4")
    futures = []
    for rank in range(2):
        job = fanfold.connect(server.unix).join(job_name, rank=rank, world_size=2)
        futures += [job.all_reduce(x, wait=False) for _ in range(3)]
        del job
        gc.collect()
    for future in futures:
        assert_same(future.result(PATIENCE), x + x)
    del futures, future
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


def test_a_callback_may_start_a_round_but_not_wait_for_one(server, join):
    first, second = join([server.tcp] * 2, min_workers=2)
    seen = []

    def callback(_):
        with refused(Code.FAILED_PRECONDITION, "wait=False"):
            first.all_reduce(1, key=1)
        seen.append(first.all_reduce(10, key=1, wait=False))

    first.all_reduce(1, key=0, wait=False).add_done_callback(callback)
    assert [second.all_reduce(2, key=key) for key in range(2)] == [3, 12]
    assert seen[0].result(PATIENCE) == 12


def test_threads_may_share_a_striped_job(server, start_server, join):
    """Whatever order the calls take, it is the same one on both servers."""
    (job,) = join([[server.tcp, start_server().tcp]])

    def work(size):
        x = np.arange(size, dtype="i4")
        return all(np.array_equal(job.all_reduce(x), x) for _ in range(20))

    assert together([10, 1000, 300_000, 600_000], work) == [True] * 4


@pytest.mark.serial
def test_an_elastic_call_gives_up_on_a_server_that_stays_away(start_server, connect):
    server = start_server()
    job = connect(server.tcp).join("job", world_size=1, min_workers=1, timeout=0.3)
    epoch = job.epoch
    server.kill()
    with refused(Code.UNAVAILABLE, "could not join again", server.tcp):
        job.all_reduce(1, key=0)
    start_server(listen=[server.tcp])
    wait_until(lambda: job.all_reduce(1, key=0, wait=False).exception() is None)
    assert job.epoch != epoch


@pytest.mark.serial
def test_an_array_that_is_changed_after_a_timeout_is_never_summed(server, connect, job_name):
    settings = {"world_size": 1, "min_workers": 1}
    x = np.ones(8 * MIB, "f4")
    with Relay(server.tcp) as relay:
        job = connect(relay.target).join(job_name, **settings, timeout=1)
        resumed = threading.Event()
        relay.after(MIB, lambda: resumed.wait(PATIENCE))
        with pytest.raises(fanfold.Error):
            job.all_reduce(x, key=0)
        x[:] = 2
        resumed.set()
        wait_until(lambda: job.all_reduce(1, key=1, wait=False).exception() is None)
    assert_same(connect(server.tcp).join(job_name, rank=0, **settings).all_reduce(x, key=0), x)


def test_names_and_shapes_past_the_message_limit_are_refused(server, client, join):
    tensors = {"x" * (16 * MIB): np.ones(1)}
    strict, other = join([server.tcp] * 2)
    with refused(Code.RESOURCE_EXHAUSTED, "names and shapes", "16 MiB"):
        strict.all_reduce(tensors)
    with refused(Code.ABORTED, "rank 0", "names and shapes"):
        other.barrier()
    with client.join("elastic", world_size=1, min_workers=1) as elastic:
        with refused(Code.RESOURCE_EXHAUSTED, "names and shapes", "16 MiB"):
            elastic.all_reduce(tensors, key=0)
        assert elastic.all_reduce(3, key=0) == 3
