"""All-reduces through a ring of shared memory: the protocol, its misuse, and the Python client."""

import mmap
import os

import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, assert_same
from harness.raw_rounds import Kind, Worker, chunked, wait_for_arrivals
from harness.rounds import KIB, MIB, assert_equal, begin, noise, ranks_named, reduced, together
from harness.server import PATIENCE, wait_until


class Ring(raw.RegionSocket):
    def __init__(self, target, slots):
        super().__init__(target)
        with raw.memfd(slots * MIB) as file:
            self.token = self.ask([file.fileno()], attach_ring=True).region
            self.slots = np.frombuffer(mmap.mmap(file.fileno(), 0), "f4").reshape(slots, -1)

    def signal(self):
        self.socket.send(b"x")

    def signalled(self):
        """False once the server has closed the ring."""
        return len(self.socket.recv(16)) == 1


@pytest.fixture
def ring(server):
    ring = Ring(server.unix, slots=2)
    with ring.socket:
        yield ring


def outline(count):
    return pb.Tensor(dtype="float32", shape=[count])


def test_slots_go_round_across_tensors_and_rounds(server, ring, job_name):
    counts = [MIB // 4 + 3, 0, 5]
    with Worker(server.unix, job=job_name, world_size=1, rank=0) as worker:
        slot = 0
        for tag in (1, 2):
            for stripe, count in enumerate([MIB // 4, 3, 5]):
                ring.slots[slot] = values = noise(MIB // 4, "f4", stripe)
                ring.signal()
                if stripe == 0:
                    worker.contribute(tag, *map(outline, counts), ring=ring.token, weight=2)
                assert ring.signalled()
                values[:count] *= 2
                assert_same(ring.slots[slot], values)
                slot = 1 - slot
            assert list(worker.result(tag).tensors) == list(map(outline, counts))


def test_a_slot_comes_back_only_once_its_whole_stripe_is_reduced(server, ring, job_name):
    x = noise(MIB // 4, "f4", 0)
    with (
        Worker(server.unix, job=job_name, world_size=2, rank=0) as local,
        Worker(server.tcp, job=job_name, world_size=2, rank=1) as remote,
    ):
        ring.slots[0] = x
        ring.signal()
        local.contribute(1, outline(x.size), ring=ring.token)
        remote.contribute(1, chunked([x.size]))
        for step in x.reshape(4, -1):
            with pytest.raises(TimeoutError):
                ring.socket.settimeout(1e-3)
                ring.signalled()
            remote.upload(1, step.tobytes(), [256 * KIB])
            assert remote.download(1, 256 * KIB) == (step + step).tobytes()
        ring.socket.settimeout(PATIENCE)
        assert ring.signalled()
        assert_same(ring.slots[0], x + x)


@pytest.mark.parametrize("size", [4096, MIB + 4096, 65 * MIB])
def test_a_ring_of_another_size_is_refused_and_not_kept(start_server, size):
    server = start_server()
    regions = raw.RegionSocket(server.unix)
    with raw.memfd(size) as file, regions.socket:
        response = regions.ask([file.fileno()], attach_ring=True)
        assert response.code == Code.INVALID_ARGUMENT.value[0] and "whole MiB" in response.message
        assert server.mapped_regions() == 0
        regions.attach(4096)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"ring": bytes(16)}, Code.NOT_FOUND, "unknown ring"),
        ({"tensors": [chunked([4])]}, Code.INVALID_ARGUMENT, "no elements"),
        ({"destinations": [outline(4)]}, Code.INVALID_ARGUMENT, "no destinations"),
        ({"kind": Kind.KIND_ALL_GATHER}, Code.INVALID_ARGUMENT, "only an all_reduce"),
        ({"compression": "COMPRESSION_INT8"}, Code.INVALID_ARGUMENT, "cannot be compressed"),
    ],
)
def test_a_contribution_that_a_ring_cannot_carry(server, ring, job_name, fields, code, words):
    fields = {"ring": ring.token, "tensors": [outline(4)]} | fields
    with Worker(server.unix, job=job_name, world_size=1, rank=0) as worker:
        worker.contribute(1, *fields.pop("tensors"), **fields)
        ending, message = worker.ending()
    assert ending == code and words in message


def test_in_an_elastic_job_slots_take_the_place_of_chunks(server, ring, job_name):
    x = noise(MIB // 4 + 3, "f4", 0)
    with Worker(server.unix, job=job_name, world_size=1, min_workers=1) as worker:
        worker.contribute(1, chunked([x.size]), ring=ring.token)
        worker.read_until(lambda: 1 in worker.accepted)
        ring.slots.ravel()[: x.size] = x
        ring.signal()
        ring.signal()
        assert worker.result(1).tensors[0].raw == x.tobytes()


def test_half_an_elastic_upload_never_counts_when_its_ring_closes(server, ring, job_name):
    options = {"job": job_name, "world_size": 2, "min_workers": 1}
    with Worker(server.unix, **options) as other, Worker(server.unix, **options) as worker:
        other.admitted()
        worker.contribute(1, chunked([MIB // 2]), ring=ring.token)
        worker.read_until(lambda: 1 in worker.accepted)
        ring.slots[0] = 5
        ring.signal()
        assert ring.signalled()
        ring.socket.close()
        assert worker.ending()[0] == Code.UNAVAILABLE
        ones = np.ones(MIB // 2, "f4")
        other.give(1, {"": ones}, sizes=[MIB])
        assert other.result(1).tensors[0].raw == ones.tobytes()


@pytest.mark.parametrize("packets", [[b"x"] * 3, [b"xx"]], ids=["too many", "too long"])
def test_wrong_signals_close_the_ring(ring, packets):
    for packet in packets:
        ring.socket.send(packet)
    assert not ring.signalled()


def in_place(job, tensors):
    return job.all_reduce(tensors, out=tensors)


def test_a_ring_that_closes_loses_its_rank_and_wakes_the_others(server, ring, connect, job_name):
    x = np.ones(2 * MIB, "f4")
    job = connect(server.unix).join(job_name, rank=0, world_size=2)
    with Worker(server.unix, job=job_name, world_size=2, rank=1) as worker:
        waiting = begin(in_place, job, x)
        worker.contribute(1, outline(x.size), ring=ring.token)
        ring.signal()
        assert ring.signalled()
        ring.socket.close()
        error = waiting.exception(PATIENCE)
    assert error.code == Code.ABORTED and "rank 1 was lost" in error.message


def test_a_timeout_names_the_rank_whose_ring_is_empty(server, ring, connect, job_name):
    x = np.ones(2 * MIB, "f4")
    job = connect(server.unix).join(job_name, rank=0, world_size=2)
    with Worker(server.unix, job=job_name, world_size=2, rank=1) as worker:
        waiting = begin(in_place, job, x)
        wait_for_arrivals(server.unix, job_name, [0])
        worker.contribute(1, outline(x.size), ring=ring.token, timeout_micros=500_000)
        error = waiting.exception(PATIENCE)
    assert "timed out" in error.message and ranks_named(error.message) == {1}


def test_a_server_that_dies_wakes_the_caller(start_server, connect, job_name):
    server = start_server()
    job = connect(server.unix).join(job_name, rank=0, world_size=2)
    waiting = begin(in_place, job, np.ones(2 * MIB, "f4"))
    wait_for_arrivals(server.unix, job_name, [0])
    server.kill()
    error = waiting.exception(PATIENCE)
    assert error.code == Code.UNAVAILABLE and server.unix in error.message


def state(seed):
    sizes = {"a": (MIB + 7, "f4"), "b": (0, "f8"), "c": (3, "i8"), "d": (3 * MIB // 2, "f2")}
    return {name: noise(count, dtype, seed) for name, (count, dtype) in sizes.items()}


def test_rings_staging_and_chunks_share_a_round(server, join):
    jobs = join([server.unix, server.tcp, server.unix, server.unix])

    def call(job, given):
        out = {name: np.empty_like(array) for name, array in given.items()}
        if job.rank == 2:
            return job.all_reduce(given, wait=False).result(PATIENCE)
        return job.all_reduce(given, out=out) if job.rank else in_place(job, given)

    for first in (0, 4):
        parts = [state(first + rank) for rank in range(4)]
        expected = reduced(parts)
        for total in together(jobs, lambda job, parts=parts: call(job, parts[job.rank])):
            assert_equal(total, expected)


def test_an_array_larger_than_the_memory_limit_passes_through_shared_memory(start_server, join):
    server = start_server("--memory-limit=16MiB")
    jobs = join([server.unix] * 2)
    x = noise(5 * MIB, "f4", 0)
    for total in together(jobs, lambda job: in_place(job, x.copy())):
        assert_same(total, x + x)
    for path in ("shared_in", "shared_out"):
        assert server.metric("fanfold_moved_bytes_total", path=path) == 2 * x.nbytes
    together(jobs, lambda job: job.leave())
    wait_until(lambda: server.mapped_regions() == 0)


def test_an_out_that_overlaps_its_input_is_right(server, join):
    (job,) = join([server.unix])
    memory = noise(3 * MIB, "f4", 0)
    expected = 2 * memory[: 2 * MIB]
    assert_same(job.all_reduce(memory[: 2 * MIB], weight=2, out=memory[MIB:]), expected)


def test_a_worker_that_gets_no_ring_stages_its_arrays(start_server, join):
    server = start_server()
    (job,) = join([server.unix])
    os.unlink(server.unix.removeprefix("unix:") + ".shm")
    x = noise(2 * MIB, "f4", 0)
    assert_same(in_place(job, x.copy()), x)
    assert server.metric("fanfold_moved_bytes_total", path="shared_in") == x.nbytes
