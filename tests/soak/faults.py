"""Clients that die or misbehave. The scenarios are called as those of `load` are."""

import contextlib
import subprocess
import time
import uuid

import grpc
import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import hogs, raw, raw_rounds
from harness.checks import Code, assert_same, invalid, refused
from harness.relay import DOWN, LANE_PREFACE, UP, Relay
from harness.rounds import MIB, failures, ranks_named, together
from harness.server import BIN_DIR, PATIENCE, environment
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


@contextlib.contextmanager
def relayed_client(stage):
    """While the server is out of descriptors its lanes may not open, and then no fault strikes."""
    with (
        Relay(stage.server.tcp) as relay,
        fanfold.connect(relay.target, timeout=PATIENCE) as client,
    ):
        yield relay.lanes, client


def cut_lanes(stage, random):
    """A program and an elastic round each lose a lane on the way up or down, and are sent again."""
    x = whole(random, MIB // 2)
    with relayed_client(stage) as (lanes, client):

        def cut_soon():
            lanes.after(random.integers(x.nbytes // 2), lanes.reset, random.choice([UP, DOWN]))

        cut_soon()
        assert_same(client.run("add", x, x), x + x)
        with client.join(uuid.uuid4().hex, world_size=1, min_workers=1, timeout=PATIENCE) as job:
            cut_soon()
            assert_same(job.all_reduce(x, key=0), x)


def abandoned_lanes(stage, random):
    """Lanes stall in the middle of a program and of a strict round, and the client gives up."""
    x = whole(random, MIB // 2)
    with relayed_client(stage) as (lanes, client):
        job = client.join(uuid.uuid4().hex, rank=0, world_size=1)
        lanes.after(random.integers(x.nbytes), lanes.silence, random.choice([UP, DOWN]))
        client.submit("add", x, x)
        job.all_reduce(x, wait=False)
        time.sleep(random.uniform(0.01, 0.1))


def false_lanes(stage, random):
    """Connections that stop inside a lane's preface or ticket, or give a ticket never issued."""
    greeting = LANE_PREFACE + random.bytes(16)
    with hogs.idle_connections(stage.server.tcp, 2) as (short, whole_ticket):
        short.sendall(greeting[: random.integers(1, len(greeting))])
        whole_ticket.sendall(greeting)
        whole_ticket.settimeout(PATIENCE)
        with contextlib.suppress(ConnectionResetError):
            assert whole_ticket.recv(1) == b""


SCENARIOS = [
    bad_requests,
    abandoned_stream,
    killed_process,
    lost_strict_worker,
    lost_elastic_worker,
    cut_lanes,
    abandoned_lanes,
    false_lanes,
]
