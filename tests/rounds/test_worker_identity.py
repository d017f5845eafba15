"""How the server tells workers apart by `worker_id`, with no client in between."""

import numpy as np
import pytest

from fanfold._protocol import pb
from harness.checks import Code
from harness.raw_rounds import Worker, chunked, wait_for_arrivals


@pytest.fixture
def admit(server, job_name):
    workers = []

    def admit(worker_id, **join):
        terms = {"job": job_name, "world_size": 4, "min_workers": 3}
        workers.append(Worker(server.tcp, worker_id=worker_id, **terms, **join))
        return workers[-1].admitted()

    yield admit
    for worker in workers:
        worker.cut()


def number(value):
    return pb.Tensor(dtype="int64", shape=[1], raw=np.int64(value).tobytes())


def give(worker, tensor):
    """Returns once the server has seen it, which the refusal of a later contribution shows."""
    worker.contribute(1, tensor)
    worker.contribute(2, op="no such op")
    worker.result(2, Code.INVALID_ARGUMENT)


def total(worker):
    result = worker.result(1)
    return np.frombuffer(result.tensors[0].raw, "i8").item(), list(result.contributors)


def test_the_next_holder_of_a_rank_is_asked_to_upload_once_the_last_one_has_moved(admit):
    give(admit(7, rank=0), number(100))
    thief, other = admit(8, rank=0), admit(9, rank=1)
    give(thief, chunked([1], "int64"))
    give(other, number(10))
    assert not thief.accepted
    assert admit(7).joined.rank == 2
    thief.upload(1, np.int64(1).tobytes(), [8])
    assert total(thief) == total(other) == (111, [0, 1, 2])


def test_contributions_follow_their_workers_along_a_chain_of_ranks(admit, server, job_name):
    give(admit(7, rank=0), number(100))
    give(admit(8, rank=1), number(10))
    second, third = admit(8, rank=0), admit(9, rank=1)
    give(second, number(10))
    give(third, number(1))
    wait_for_arrivals(server.tcp, job_name, [0, 1])
    admit(7, rank=3)
    assert total(second) == total(third) == (111, [0, 1, 3])


def test_a_worker_that_never_heard_of_its_rank_is_given_the_same_one(admit):
    first = admit(7)
    assert admit(7).joined.rank == first.joined.rank
    assert admit(8).joined.rank == first.joined.rank + 1


def test_a_worker_holds_one_rank_at_a_time(admit):
    first = admit(7, rank=0)
    admit(7, rank=2)
    code, message = first.ending()
    assert code == Code.FAILED_PRECONDITION and "rank 2" in message


def test_workers_without_an_id_are_told_apart_by_rank(admit):
    workers = [admit(0) for _ in range(3)]
    for worker, value in zip(workers, (100, 10, 1), strict=True):
        give(worker, number(value))
    assert total(workers[0]) == (111, [0, 1, 2])
