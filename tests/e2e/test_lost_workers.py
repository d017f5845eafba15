"""How soon the other ranks hear of a worker that was killed or cut off."""

import subprocess
import sys
import time

import numpy as np
import pytest

from harness.checks import Code
from harness.raw_rounds import wait_for_arrivals, wait_for_workers
from harness.relay import Relay
from harness.rounds import MIB
from harness.server import PATIENCE, environment

KEEPALIVE = 3

# Its child outlives it, as a DataLoader's workers can, and must not keep its rank alive.
VICTIM = """
import os, sys, fanfold
job = fanfold.connect(sys.argv[1]).join(sys.argv[2], rank=2, world_size=3)
if sys.argv[3] == "with a forked child":
    os.fork()
print(flush=True)
sys.stdin.read()
os._exit(0)
"""


def assert_named_within(seconds, futures, start):
    for future in futures:
        error = future.exception(PATIENCE)
        assert error.code == Code.ABORTED and "rank 2" in error.message
    assert time.monotonic() - start < seconds


@pytest.mark.parametrize(
    ("transport", "how"), [("tcp", "alone"), ("unix", "alone"), ("tcp", "with a forked child")]
)
@pytest.mark.serial
def test_a_killed_worker_is_named_within_a_second(server, join, job_name, transport, how):
    target = getattr(server, transport)
    jobs = join([target] * 2, world_size=3)
    command = [sys.executable, "-c", VICTIM, target, job_name, how]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as victim:
        assert victim.stdout.readline()
        futures = [job.all_reduce(np.ones(4 * MIB, "f4"), wait=False) for job in jobs]
        wait_for_arrivals(server.tcp, job_name, [0, 1])
        victim.kill()
        assert_named_within(1, futures, time.monotonic())


@pytest.mark.serial
def test_a_silently_cut_link_is_named_within_the_keepalive(start_server, connect):
    """One link is cut while idle and one in mid-upload. A job that is merely idle lives on."""
    server = start_server(f"--keepalive={KEEPALIVE}s")
    large, cuts = np.ones(8 * MIB, "f4"), []

    def join(name, last):
        targets = [server.tcp, server.unix, last]
        return [connect(t).join(name, rank=r, world_size=3) for r, t in enumerate(targets)]

    def cut(*relays):
        cuts.append(time.monotonic())
        for relay in relays:
            relay.silence()

    with Relay(server.tcp) as first, Relay(server.tcp) as second:
        whole, idle = join("whole", server.tcp), join("idle", first.target)
        busy = join("busy", second.target)
        second.after(10 * MIB, lambda: cut(first, second))
        futures = [job.all_reduce(large, wait=False) for job in idle[:2] + busy]
        futures[0].exception(PATIENCE)
        assert_named_within(KEEPALIVE, futures[:-1], *cuts)
    assert futures[-1].exception(PATIENCE).code == Code.UNAVAILABLE
    wait_for_workers(server.tcp, "whole", [0, 1, 2])
    futures = [job.all_reduce(np.ones(1), wait=False) for job in whole]
    assert [future.result(PATIENCE).item() for future in futures] == [3, 3, 3]
