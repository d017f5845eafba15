"""Workers that use the Rounds protocol oddly or wrongly."""

import contextlib
import itertools

import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, assert_same
from harness.raw_rounds import Kind, Worker, chunked, wait_for_arrivals, wait_for_workers
from harness.rounds import KIB, MIB, noise, reduced
from harness.server import PATIENCE

X = raw.tensor("", np.float32([1, 2]))
STEPS = itertools.repeat(256 * KIB)


@pytest.fixture
def worker(server, job_name):
    """Joins job_name by the raw protocol."""
    with contextlib.ExitStack() as stack:

        def worker(rank, world_size=2, target=server.tcp, **fields):
            made = Worker(target, job=job_name, rank=rank, world_size=world_size, **fields)
            return stack.enter_context(made).admitted()

        yield worker


@pytest.fixture
def honest(server, connect, job_name):
    """Joins job_name as rank 0 of 2, through the client."""

    def honest(target=server.tcp, **options):
        return connect(target).join(job_name, rank=0, world_size=2, **options)

    return honest


@pytest.mark.parametrize("mode", [{}, {"min_workers": 2}], ids=["strict", "elastic"])
@pytest.mark.parametrize("sizes", [[1, 3, 4099, 262_145, 7], [MIB], [MIB - 1]], ids=str)
def test_chunks_may_split_elements_and_span_tensors(worker, honest, mode, sizes):
    layout = {"a": (3, "i1"), "b": (300_001, "f8"), "c": (0, "f4"), "d": (70_001, "f2")}
    parts = [{name: noise(*layout[name], rank) for name in layout} for rank in range(2)]
    future = honest(**mode).all_reduce(parts[0], wait=False, **({"key": 0} if mode else {}))
    odd = worker(1, **mode)
    odd.contribute(9, *(raw.tensor(name, x, chunked=True) for name, x in parts[1].items()))
    odd.upload(9, b"".join(x.tobytes() for x in parts[1].values()), itertools.cycle(sizes))
    for tensor, (name, total) in zip(odd.result(9).tensors, reduced(parts).items(), strict=True):
        assert_same(raw.to_array(tensor), total)
        assert_same(future.result(PATIENCE)[name], total)


def test_half_an_upload_fails_a_strict_round(worker, honest):
    future = honest().all_reduce(np.ones(MIB, "f4"), wait=False)
    quitter = worker(1)
    quitter.contribute(1, chunked([MIB]))
    quitter.upload(1, bytes(2 * MIB), STEPS)
    quitter.half_close()
    error = future.exception(PATIENCE)
    assert error.code == Code.ABORTED and "rank 1" in error.message


@pytest.mark.parametrize("then", ["cut", "half_close", "stall"])
def test_half_an_upload_is_never_summed_in_an_elastic_round(worker, honest, then):
    wait = 0.1 if then == "stall" else 3600
    job = honest(min_workers=1, straggler_wait=wait)
    quitter = worker(1, min_workers=1, straggler_wait_micros=int(wait * 1e6))
    quitter.contribute(1, chunked([MIB]))
    quitter.upload(1, np.ones(MIB, "f4").tobytes()[:-1], STEPS)
    if then != "stall":
        getattr(quitter, then)()
    assert_same(job.all_reduce(np.ones(MIB, "f4"), key=0), np.ones(MIB, "f4"))
    assert job.contributors == [0]


def test_a_late_contribution_gets_the_result_without_an_upload(worker, honest):
    job = honest(min_workers=1, straggler_wait=1)
    job.all_reduce(np.ones(MIB, "f4"), key=0)
    late = worker(1, min_workers=1, straggler_wait_micros=1_000_000)
    late.contribute(1, chunked([MIB]))
    result = late.result(1)
    assert result.contributors == [0] and not late.accepted
    assert_same(raw.to_array(result.tensors[0]), np.ones(MIB, "f4"))


def test_overspent_credit_ends_the_job(worker):
    idle, greedy = worker(0), worker(1)
    assert greedy.credit >= 2 * MIB
    greedy.contribute(1, chunked([1 << 30]))
    for _ in range(greedy.credit // MIB + 1):
        greedy.send(chunk_tag=1, chunk=bytes(MIB))
    assert "credit" in greedy.ending()[1]
    code, message = idle.ending()
    assert code == Code.ABORTED and "rank 1" in message


def test_a_worker_that_never_reads_costs_little_memory_and_is_named(start_server, worker, honest):
    server = start_server()
    job, deaf = honest(server.tcp, timeout=2), worker(1, target=server.tcp)
    before, size = server.memory_bytes("VmHWM"), 400 * MIB

    # As the root of a broadcast, the honest rank needs nothing from the other but that it reads.
    shape = pb.Tensor(dtype="int8", shape=[size])
    deaf.contribute(1, shape, kind=Kind.KIND_BROADCAST, root=0)
    with pytest.raises(fanfold.Error, match="rank 1"):
        job.broadcast(np.zeros(size, "i1"), root=0)
    server.assert_peak_under(before + 64 * MIB)
    raw.assert_serving(server.tcp)


def test_an_elastic_worker_that_never_reads_holds_up_nobody(start_server, worker, honest):
    server = start_server("--memory-limit=128MiB")
    job = honest(server.tcp, min_workers=1, straggler_wait=0.001)
    deaf = worker(1, target=server.tcp, min_workers=1, straggler_wait_micros=1000)
    for key in range(50):
        assert job.all_reduce(np.full(MIB, key, "f4"), key=key)[-1] == key
        deaf.contribute(key + 1, chunked([MIB]), key=key)


@pytest.mark.parametrize("kind", [Kind.KIND_ALL_REDUCE, Kind.KIND_ALL_GATHER])
def test_a_strict_round_of_petabytes_takes_no_memory(start_server, worker, job_name, kind):
    server = start_server()
    workers = [worker(rank, target=server.tcp) for rank in range(2)]
    for each in workers:
        each.contribute(1, chunked([1 << 50]), kind=kind)
        each.upload(1, bytes(MIB), STEPS)
    assert workers[0].download(1, MIB) == bytes(MIB)
    assert server.memory_bytes("VmHWM") < 100 * MIB


BAD_CONTRIBUTIONS = {
    "overflowing shape": {"tensors": [chunked([1 << 62, 4])]},
    "overflowing total": {"tensors": [chunked([1 << 56], "int64", str(i)) for i in range(32)]},
    "negative size": {"tensors": [chunked([-1])]},
    "rank 65": {"tensors": [chunked([1] * 65)]},
    "unknown dtype": {"tensors": [chunked([1], "float31")]},
    "too few bytes": {"tensors": [pb.Tensor(dtype="float32", shape=[2], raw=b"1234")]},
    "too many bytes": {"tensors": [pb.Tensor(dtype="float32", shape=[2], raw=bytes(12))]},
    "no elements": {"tensors": [pb.Tensor(dtype="float32", shape=[2])]},
    "resident": {"tensors": [pb.Tensor(resident="w")]},
    "unknown region": {"tensors": [pb.Tensor(dtype="int8", shape=[1], shared={"length": 1})]},
    "too many destinations": {"tensors": [X], "destinations": [X, X]},
    "too many tensors": {"tensors": [pb.Tensor(dtype="int8", shape=[0])] * 65_537},
    "no kind": {"kind": 0, "tensors": [X]},
    "unknown kind": {"kind": 99, "tensors": [X]},
    "barrier with a tensor": {"kind": Kind.KIND_BARRIER, "tensors": [X]},
}


@pytest.mark.parametrize("case", BAD_CONTRIBUTIONS)
def test_a_malformed_contribution_fails_a_strict_job_and_only_itself_in_an_elastic_one(
    server, worker, job_name, case
):
    fields = {"tag": 1, "kind": Kind.KIND_ALL_REDUCE} | BAD_CONTRIBUTIONS[case]
    other, culprit = worker(0), worker(1)
    culprit.send(contributions=[pb.Contribution(**fields)])
    own_code, cause = culprit.ending()
    assert own_code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.RESOURCE_EXHAUSTED)
    assert "rank 1" in cause and other.ending() == (Code.ABORTED, cause)

    alone = worker(0, min_workers=1)
    alone.send(contributions=[pb.Contribution(**fields)])
    alone.result(1, Code.INVALID_ARGUMENT if case == "unknown region" else own_code)
    alone.contribute(2, X)
    assert alone.result(2).tensors[0].raw == X.raw


def header(tag, tensor=X):
    return pb.Contribution(tag=tag, key=tag, kind=Kind.KIND_ALL_REDUCE, tensors=[tensor])


BREACHES = {
    "a second join": pb.WorkerMessage(join={"job": "another", "world_size": 1, "rank": 0}),
    "a repeated tag": pb.WorkerMessage(contributions=[header(1), header(1)]),
    "too many open": pb.WorkerMessage(contributions=[header(tag) for tag in range(1, 1026)]),
    "a stray chunk": pb.WorkerMessage(chunk_tag=5, chunk=b"x"),
    "a chunk too many": pb.WorkerMessage(
        contributions=[header(1, chunked([1]))], chunk_tag=1, chunk=b"12345"
    ),
    "not a message": None,
}


@pytest.mark.parametrize("case", BREACHES)
def test_a_breach_of_the_protocol_ends_a_strict_job(worker, case):
    other, culprit = worker(0), worker(1)
    culprit.send_bytes(BREACHES[case].SerializeToString() if BREACHES[case] else b"\xff\xff\xff")
    assert culprit.ending()[0] in (Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED, Code.ABORTED)
    code, message = other.ending()
    assert code == Code.ABORTED and "rank 1" in message


def test_a_stream_must_begin_with_a_join(server):
    with Worker(server.tcp) as stranger:
        stranger.contribute(1, X)
        code, message = stranger.ending()
    assert code == Code.INVALID_ARGUMENT and "join" in message


@pytest.mark.parametrize("field", ["job", "host", "servers"])
def test_a_joins_texts_are_limited(server, job_name, field):
    def join(size):
        value = [job_name] * size if field == "servers" else job_name.ljust(size)
        return Worker(server.tcp, **{"job": job_name, "rank": 0, "world_size": 1, field: value})

    with join(256) as largest, join(257) as larger:
        code, message = larger.ending()
        assert code == Code.INVALID_ARGUMENT and "256" in message
        largest.admitted()


def test_a_half_close_waits_for_the_open_round(server, worker, job_name):
    early, late = worker(0), worker(1)
    early.contribute(1, X)
    early.half_close()
    wait_for_arrivals(server.tcp, job_name, [0])
    late.contribute(1, X)
    for each in (early, late):
        assert raw.to_array(each.result(1).tensors[0]).tolist() == [2, 4]
    assert early.ending()[0] == Code.OK


def test_a_join_for_another_epoch_is_refused(server, worker, job_name):
    first = worker(0, min_workers=1)
    epoch = first.joined.epoch
    assert worker(1, min_workers=1, epoch=epoch).joined.epoch == epoch
    with Worker(
        server.tcp, job=job_name, world_size=2, rank=0, min_workers=1, epoch=epoch ^ 1
    ) as w:
        assert w.ending()[0] == Code.FAILED_PRECONDITION
    wait_for_workers(server.tcp, job_name, [0, 1])
