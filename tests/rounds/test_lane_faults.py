"""A lane that is cut or stalls, beside a gRPC connection that stays well, is a lost link."""

import re
import time

import numpy as np
import pytest

from harness.checks import Code, refused
from harness.relay import DOWN, UP, Relay
from harness.rounds import MIB, begin
from harness.server import PATIENCE, Server, wait_until
from harness.workers import COMMANDS, filled

pytestmark = pytest.mark.serial

KEEPALIVE = 2
REPORTING_SECONDS = 0.5  # For word of a loss to get from a server or a worker to the test.
SIZE = MIB  # In float64 elements.

# For each fault: the direction of the transfer that it interrupts, and the directions that stall.
FAULTS = {
    "cut in the upload": (UP, ()),
    "cut in the download": (DOWN, ()),
    "stall both ways": (UP, (UP, DOWN)),
    "stall upward": (UP, (UP,)),
    "stall downward": (DOWN, (DOWN,)),
}


@pytest.fixture(scope="module")
def server():
    server = Server(f"--keepalive={KEEPALIVE}s")
    yield server
    assert server.stop() == 0, server.log


class FaultyLink(Relay):
    """A cut closes one lane, and later lanes work. After a stall, later lanes are refused."""

    def __init__(self, upstream, fault):
        super().__init__(upstream)
        self._interrupted, self._stalling = FAULTS[fault]
        self._struck = None

    def arm(self):
        self.lanes.after(MIB, self._strike, self._interrupted)

    def _strike(self):
        self._struck = time.monotonic()
        if self._stalling:
            self.divert_lanes(None)
            self.lanes.silence(*self._stalling)
        else:
            self.lanes.reset_one()

    def assert_noticed_in_time(self, recovery_seconds=0):
        assert self._struck, "the tensor took no lane"
        assert time.monotonic() - self._struck < KEEPALIVE + REPORTING_SECONDS + recovery_seconds


@pytest.fixture(params=FAULTS)
def link(request, server):
    with FaultyLink(server.tcp, request.param) as link:
        yield link


def test_a_strict_job_ends_and_names_the_rank(server, link, join, new_worker, language, job_name):
    (other,) = join([server.tcp], world_size=2)
    victim = new_worker(language).join(link.target, job_name, rank=1, world_size=2)
    link.arm()

    # The other rank may get all of its result, and hear of the loss only in the next round.
    others_rounds = begin(lambda: (other.all_reduce({"x": np.ones(SIZE)}), other.barrier()))
    with refused(Code.UNAVAILABLE, "lane"):
        victim.call("all_reduce", tensors={"x": filled(1, SIZE)})
    with refused(Code.ABORTED, "rank 1"):
        others_rounds.result(PATIENCE)
    link.assert_noticed_in_time()


def test_an_elastic_worker_joins_again_and_counts_once(
    server, link, join, new_worker, language, job_name
):
    (other,) = join([server.tcp], world_size=2, min_workers=2)
    victim = new_worker(language).join(link.target, job_name, world_size=2, min_workers=2)
    link.arm()
    for key in range(2):
        total = other.all_reduce({"x": np.ones(SIZE)}, key=key, wait=False)
        victim.begin("all_reduce", tensors={"x": filled(10, SIZE)}, key=key)
        if key == 0:
            wait_until(lambda: re.search(f"{job_name}.*rank 1.*was lost", server.log))
            link.assert_noticed_in_time()
        assert victim.result() == {"x": 11}
        assert np.all(total.result(PATIENCE)["x"] == 11)


def test_a_program_is_sent_again(link, new_worker, language):
    client = new_worker(language)
    client.call("connect", target=link.target)
    link.arm()
    assert client.call("run", op="neg", tensors={"x": filled(1, SIZE)}) == {"x": -1}
    link.assert_noticed_in_time(recovery_seconds=1)


@pytest.mark.parametrize("link", ["cut in the upload", "stall upward"], indirect=True)
def test_a_put_fails_and_leaves_the_old_value(link, new_worker, language, job_name):
    client = new_worker(language)
    client.call("connect", target=link.target)
    client.call("put", tensors={job_name: filled(1, SIZE)})
    link.arm()
    with refused(Code.UNAVAILABLE, "lane"):
        client.call("put", tensors={job_name: filled(2, SIZE)})
    link.assert_noticed_in_time()
    assert client.call("get", name=job_name) == {job_name: 1}


def test_a_rank_that_is_long_late_is_no_stall(start_server, new_worker):
    """The others' lanes are full in a strict job, and idle in an elastic one. Both lie still."""
    server, size = start_server(f"--keepalive={KEEPALIVE}s"), 6 * SIZE
    jobs = {"strict": ({}, {}), "elastic": ({"min_workers": 3}, {"key": 0})}
    early, late = [], []
    for name, (terms, options) in jobs.items():
        for rank, language in enumerate([*COMMANDS, "cpp"]):
            worker = new_worker(language).join(server.tcp, name, rank=rank, world_size=3, **terms)
            call = {"tensors": {"x": filled(10**rank, size)}, **options}
            (early if rank < 2 else late).append((worker, call))
    for worker, call in early:
        worker.begin("all_reduce", **call)
    time.sleep(3 * KEEPALIVE)
    for worker, call in late:
        worker.begin("all_reduce", **call)
    assert [worker.result() for worker, _ in early + late] == [{"x": 111}] * 6
    wait_until(lambda: server.moved_bytes()["lane"] >= 2 * 6 * 8 * size)
    assert "was lost" not in server.log
