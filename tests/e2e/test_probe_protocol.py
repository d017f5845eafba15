"""Probes, sends and ties from workers that use the protocol oddly or wrongly."""

import contextlib

import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw, raw_lanes
from harness.checks import Code, assert_same
from harness.raw_rounds import Kind, Worker, chunked, listed
from harness.rounds import KIB, MIB, noise
from harness.server import PATIENCE, wait_until

X = raw.tensor("", np.float32([1, 2]))


@contextlib.contextmanager
def workers(server, job, count):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Worker(server.tcp, job=job, rank=rank, world_size=count)).admitted()
            for rank in range(count)
        ]


@pytest.mark.parametrize(
    ("probed", "given"), [("all_reduce", "broadcast"), ("broadcast", "all_reduce")]
)
def test_a_round_keeps_the_kind_of_its_probes(server, job_name, probed, given):
    with workers(server, job_name, 2) as ranks:
        for worker in ranks:
            worker.contribute(1, kind=f"KIND_{probed.upper()}", probe=True)
        for worker in ranks:
            worker.result(1)
        ranks[0].contribute(2, X, kind=f"KIND_{given.upper()}")
        for code, message in (worker.ending() for worker in ranks):
            assert code is Code.ABORTED and f"gave {given} after a probe for {probed}" in message


def test_the_answers_to_probes_count_against_the_memory_limit(start_server, job_name):
    server = start_server("--memory-limit=32MiB")
    tensors = [pb.Tensor(name=f"{i:0200}", dtype="float32", shape=[0]) for i in range(512)]
    with workers(server, job_name, 16) as ranks:
        for worker in ranks:
            worker.contribute(1, *tensors, kind=Kind.KIND_UNEVEN_ALL_GATHER, probe=True)
        code, message = ranks[0].ending()
        assert code is Code.RESOURCE_EXHAUSTED and "a round" in message
    raw.assert_serving(server.tcp)


def test_ties_do_not_make_room_for_weights_past_the_memory_limit(start_server, job_name):
    server = start_server("--memory-limit=32MiB")
    with Worker(server.tcp, job=job_name, world_size=1, min_workers=1) as worker:
        tied = [pb.Tensor(name=f"tied {i}", dtype="int8", shape=[MIB]) for i in range(99)]
        first = chunked([MIB], "int8", "first")
        worker.contribute(1, first, *tied, kind=Kind.KIND_INIT, ties=[0] * 100)
        assert "100" in worker.result(1, Code.RESOURCE_EXHAUSTED).message


def begin_send(sender, key, tensor, **fields):
    sender.contribute(
        key,
        pb.Tensor(dtype=tensor.dtype, shape=tensor.shape),
        kind=Kind.KIND_SEND,
        probe=True,
        peer=1,
        key=key,
    )
    match = sender.result(key).match
    sender.contribute(key, tensor, kind=Kind.KIND_SEND, match=match, peer=1, key=key, **fields)


def test_a_send_may_overtake_an_earlier_one_on_the_lanes(server, connect, job_name):
    data = noise(256 * KIB, "u1", 0)
    with raw_lanes.Worker(server.tcp, job=job_name, rank=0, world_size=2) as sender:
        job = connect(server.tcp).join(job_name, rank=1, world_size=2)
        first, second = (job.recv(0, key, wait=False) for key in (1, 2))
        for key in (1, 2):
            begin_send(sender, key, chunked(data.shape, "uint8"), lane_tag=key)
        sender.lane.send(2, 0, data.tobytes())
        assert_same(second.result(PATIENCE), data)
        sender.lane.send(1, 0, data.tobytes())
        assert_same(first.result(PATIENCE), data)


def test_a_collective_that_a_drain_refused_does_not_end_a_send(start_server, connect, job_name):
    server = start_server()
    with Worker(server.tcp, job=job_name, rank=0, world_size=2) as sender:
        job = connect(server.tcp).join(job_name, rank=1, world_size=2)
        received = job.recv(0, 1, wait=False)
        begin_send(sender, 1, chunked([4], "uint8"))
        wait_until(lambda: listed(server.tcp, job_name).open_rounds[0].missing == [0])
        server.process.terminate()
        wait_until(lambda: "waiting, up to --drain-timeout" in server.log)
        sender.contribute(2, chunked([4], "uint8"))
        for tag in (2, 1):
            sender.send(chunk_tag=tag, chunk=b"abcd")
        assert received.result(PATIENCE).tobytes() == b"abcd"
