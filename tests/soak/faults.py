"""Clients that die or misbehave. The scenarios are called as those of `load` are."""

import subprocess
import time
import uuid

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw, raw_rounds
from harness.checks import Code, invalid, refused
from harness.rounds import MIB, failures, ranks_named, together
from harness.server import BIN_DIR, environment
from soak.load import WORLD, whole


def any_target(stage, random):
    return stage.server.targets[random.integers(2)]


def bad_requests(stage, random):
    client = stage.client(random)
    with invalid("[2,3]", "[4]"):
        client.run("add", whole(random, 2, 3), whole(random, 4))
    with invalid("division by zero"):
        client.run("div", np.ones(100_000, "i4"), np.zeros(1, "i4"))
    with refused(Code.NOT_FOUND):
        client.get(uuid.uuid4().hex)
    with refused(Code.RESOURCE_EXHAUSTED):
        client.run("fill", 1.0, shape=[1 << 40])
    with pytest.raises(grpc.RpcError) as caught:
        raw.unary(any_target(stage, random), "/fanfold.v1.Runtime/Run", b"\xff" + random.bytes(3))
    assert caught.value.code() == Code.INVALID_ARGUMENT


def abandoned_stream(stage, random):
    """It is cut with an upload half sent, a result unread, and a region in use."""
    regions = raw.RegionSocket(stage.server.unix)
    token, mapping = regions.attach(MIB)
    shared = pb.SharedRange(region=token, length=MIB)
    with regions.socket, mapping, raw.Stream(any_target(stage, random)) as stream:
        stream.call(1, raw.chunked_request(4 * MIB))
        stream.send(chunk_tag=1, chunk=bytes(int(random.integers(1, MIB))))
        stream.assert_open()
        stream.call(2, raw.one_op("neg", raw.tensor("x", np.empty(MIB, "i1"), shared=shared)))
        time.sleep(random.uniform(0, 0.005))


def killed_process(stage, random):
    """SIGKILL reaches fanfold-load at some moment of its work."""
    workload = random.choice(["small", "medium", "allreduce --size 2MiB --world-size 2"])
    command = [BIN_DIR / "fanfold-load", "--target", any_target(stage, random), "--workload"]
    with subprocess.Popen([*command, *workload.split()], env=environment()) as process:
        time.sleep(random.uniform(0.02, 0.1))
        assert process.poll() is None
        process.kill()


def lose_last_rank(stage, random, **options):
    """The ranks that are left of a new job, whose last was cut off in the middle of an upload."""
    name, target = uuid.uuid4().hex, any_target(stage, random)
    survivors = stage.join(name, range(WORLD - 1), **options)
    options["straggler_wait_micros"] = options.pop("straggler_wait", 0) * 1_000_000
    with raw_rounds.Worker(target, job=name, rank=WORLD - 1, world_size=WORLD, **options) as lost:
        lost.admitted().contribute(1, raw_rounds.chunked([MIB // 8]))
        lost.upload(1, bytes(MIB // 4), [int(random.integers(1, MIB // 4))])
    return survivors, whole(random, MIB // 8)


def lost_strict_worker(stage, random):
    survivors, x = lose_last_rank(stage, random)
    for job, error in zip(
        survivors, failures(survivors, lambda job: job.all_reduce(x)), strict=True
    ):
        assert error.code == Code.ABORTED and WORLD - 1 in ranks_named(error.message), error
        job.leave()


def lost_elastic_worker(stage, random):
    survivors, x = lose_last_rank(stage, random, min_workers=WORLD - 1, straggler_wait=30)
    for job, total in zip(
        survivors, together(survivors, lambda job: job.all_reduce(x, key=0)), strict=True
    ):
        assert np.array_equal(total, (WORLD - 1) * x) and job.contributors == [0, 1]
        job.leave()


SCENARIOS = [
    bad_requests,
    abandoned_stream,
    killed_process,
    lost_strict_worker,
    lost_elastic_worker,
]
