"""Asynchronous all-reduces through the shared-memory pipe.

The server's memory limit is too small to stage the tensors, so bytes that it counts as shared can
only have come through the pipe.
"""

import gc
import signal
import threading

import numpy as np
import pytest
import torch

import fanfold
import fanfold.torch
from fanfold._memory.region import Regions
from fanfold._transport.shm_pipe import ShmPipe
from harness.checks import Code, assert_same, refused
from harness.raw_rounds import Worker, chunked, wait_for_arrivals
from harness.rounds import KIB, MIB, noise, reduced, together
from harness.server import PATIENCE, wait_until

COUNT = 5 * MIB + 3  # Of float32, so a little over 20 MiB.


@pytest.fixture
def tight(start_server):
    return start_server("--memory-limit=16MiB")


def piped_bytes(server):
    moved = [
        server.metric("fanfold_moved_bytes_total", path=p) for p in ("shared_in", "shared_out")
    ]
    assert moved[0] == moved[1]
    return moved[0]


def test_rounds_in_flight_mix_with_small_and_blocking_ones_and_end_in_order(tight, join):
    jobs = join([tight.unix] * 2)
    large = [noise(COUNT, "f4", rank) for rank in range(2)]

    def run(job):
        x, ended = large[job.rank], []
        in_place, out, last = x.copy(), np.empty_like(x), x.copy()
        futures = [
            job.all_reduce(in_place, out=in_place, wait=False),
            job.all_reduce(1, wait=False),
            job.all_reduce(x, "max", out=out, wait=False),
            job.all_reduce(x[::-1], "mean", wait=False),
            job.barrier(wait=False),
        ]
        for future in futures:
            future.add_done_callback(ended.append)
        job.all_reduce(last, "min", out=last)
        assert ended == futures and futures[2].result() is out
        return [future.result(0) for future in futures[:4]], last

    for (total, small, largest, mean), smallest in together(jobs, run):
        assert_same(total, reduced(large))
        assert small == 2
        assert_same(largest, reduced(large, "max"))
        assert_same(mean, reduced(large, "mean")[::-1])
        assert_same(smallest, reduced(large, "min"))
    assert piped_bytes(tight) == 2 * 4 * large[0].nbytes
    assert tight.mapped_regions() == 2


def test_the_pipe_is_preferred_to_staging_for_a_round_with_out(start_server, join):
    server = start_server()
    local, remote = join([server.unix, server.tcp])
    arrays = [np.ones(MIB, "f4") for _ in range(4)]
    futures = [local.all_reduce(x, out=x, wait=False) for x in arrays]
    assert server.mapped_regions() == 1, "staging would take a region for each open round"
    for future in futures:
        remote.all_reduce(np.ones(MIB, "f4"))
        assert_same(future.result(PATIENCE), np.full(MIB, 2, "f4"))
    assert piped_bytes(server) == 16 * MIB


def test_threads_may_share_the_pipe(tight, join):
    (job,) = join([tight.unix])

    def work(seed):
        x = noise(MIB + seed, "i4", seed)
        for turn in range(6):
            out = np.zeros_like(x)
            if (turn + seed) % 2:
                job.all_reduce(x, out=out)
            else:
                job.all_reduce(x, out=out, wait=False).result(PATIENCE)
            assert_same(out, x)
        return 6 * x.nbytes

    sent = sum(together(range(4), work))
    assert piped_bytes(tight) == sent


def test_a_callback_may_start_a_piped_round(tight, join):
    first, second = join([tight.unix] * 2)
    x, y, chained = np.ones(COUNT, "f4"), np.ones(COUNT, "f4"), []
    future = first.all_reduce(x, out=x, wait=False)
    future.add_done_callback(lambda _: chained.append(first.all_reduce(x, out=x, wait=False)))
    for _ in range(2):
        second.all_reduce(y, out=y)
    wait_until(lambda: chained)
    assert_same(chained[0].result(PATIENCE), np.full(COUNT, 4, "f4"))


def test_a_rank_lost_midway_fails_every_open_round_and_frees_its_tensors(tight, connect, job_name):
    job = connect(tight.unix).join(job_name, rank=0, world_size=2)
    first, second = np.ones(COUNT, "f4"), np.ones(COUNT, "f4")
    futures = [
        job.all_reduce(first, out=first, wait=False),
        job.all_reduce(1, wait=False),
        job.all_reduce(second, out=second, wait=False),
    ]
    futures[0].add_done_callback(lambda _: first.fill(-1))
    with Worker(tight.tcp, job=job_name, world_size=2, rank=1) as other:
        other.contribute(1, chunked([COUNT]))
        other.upload(1, np.ones(MIB // 4, "f4").tobytes(), [256 * KIB] * 4)
        other.download(1, MIB)
        wait_until(lambda: first[MIB // 4 - 1] == 2)
        assert not futures[0].done()
    for future in futures:
        with refused(Code.ABORTED, "rank 1"):
            future.result(PATIENCE)
    job.leave()
    assert (first == -1).all() and (second == 1).all()
    wait_until(lambda: tight.mapped_regions() == 0)


def test_a_signal_handlers_exception_reaches_the_caller_and_fails_the_job(tight, join):
    job, other = join([tight.unix] * 2)
    first, second, queued = np.ones(COUNT, "f4"), np.ones(COUNT, "f4"), []

    def time_out(*_):
        raise TimeoutError("too slow")

    def queue_a_round_and_interrupt():
        wait_for_arrivals(tight.unix, job.name, [0])
        queued.append(job.all_reduce(second, out=second, wait=False))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, time_out)
    interrupter = threading.Thread(target=queue_a_round_and_interrupt)
    interrupter.start()
    try:
        with pytest.raises(TimeoutError, match="too slow"):
            job.all_reduce(first, out=first)
    finally:
        interrupter.join()
        signal.signal(signal.SIGUSR1, previous)
    with refused(Code.ABORTED, "rank 0", "too slow"):
        queued[0].result(PATIENCE)
    with refused(Code.ABORTED, "rank 0", "too slow"):
        other.all_reduce(np.ones(COUNT, "f4"))
    assert (second == 1).all()


def test_a_pipe_that_was_interrupted_carries_nothing_more(tight):
    def interrupted():
        yield np.ones(8, "u1"), np.empty(8, "u1")
        raise KeyboardInterrupt

    region = Regions().create(2 * MIB)
    pipe = ShmPipe(tight.unix.removeprefix("unix:") + ".shm", region.fd, region)
    assert pipe.carry([])
    with pytest.raises(KeyboardInterrupt):
        pipe.carry(interrupted())
    assert not pipe.carry([])
    pipe.close()


def test_an_exception_on_the_copiers_thread_fails_the_job(tight, join, monkeypatch):
    def fail(*_):
        raise OSError("no buffer space")

    monkeypatch.setattr(ShmPipe, "_collect", fail)
    job, other = join([tight.unix] * 2)
    x = np.ones(COUNT, "f4")
    with refused(Code.INTERNAL, "no buffer space"):
        job.all_reduce(x, out=x, wait=False).result(PATIENCE)
    with refused(Code.ABORTED, "rank 0", "no buffer space"):
        other.barrier()


def test_a_server_that_dies_fails_the_rounds(tight, connect, job_name):
    job = connect(tight.unix).join(job_name, rank=0, world_size=2)
    futures = [job.all_reduce(np.ones(COUNT, "f4"), wait=False) for _ in range(2)]
    wait_for_arrivals(tight.unix, job_name, [0])
    tight.kill()
    for future in futures:
        with refused(Code.UNAVAILABLE, tight.unix):
            future.result(PATIENCE)


def test_closing_the_client_tells_the_others_why_and_ends_the_threads(tight, connect, job_name):
    other = connect(tight.tcp).join(job_name, rank=1, world_size=2)
    before = set(threading.enumerate())
    client = fanfold.connect(tight.unix)
    x = np.ones(COUNT, "f4")
    future = client.join(job_name, rank=0, world_size=2).all_reduce(x, out=x, wait=False)
    wait_for_arrivals(tight.unix, job_name, [0])
    client.close()
    with refused(Code.CANCELLED, "closed"):
        future.result(0)
    with refused(Code.ABORTED, "rank 0", "the client was closed"):
        other.barrier()
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


@pytest.mark.parametrize("way", ["back end", "hook"])
def test_ddp_uses_the_pipe(tight, monkeypatch, way):
    monkeypatch.setenv("FANFOLD_TARGET", tight.unix)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "gloo" if way == "hook" else "fanfold"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        layer = torch.nn.Linear(2048, 2560, bias=False)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        if way == "hook":
            model.register_comm_hook(fanfold.torch.HookState(), fanfold.torch.all_reduce_hook)
        model(torch.ones(3, 2048)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert (layer.weight.grad == 3).all()
    # The back end also carries the broadcast with which DDP starts.
    assert piped_bytes(tight) == layer.weight.nbytes * (1 if way == "hook" else 2)
