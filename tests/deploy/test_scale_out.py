"""Three servers under load lose one, and no request fails."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.relay import Relay
from harness.server import BIN_DIR, PATIENCE, environment, wait_until


def await_answers(servers, load):
    """Waits until each server has answered 40 more requests, unless the load has ended."""

    def answers():
        return [server.metric("fanfold_requests_total", code="OK") for server in servers]

    before = answers()
    wait_until(lambda: load.done() or min(np.subtract(answers(), before)) >= 40)


@pytest.fixture(params=["listed, drained", "listed, killed", "behind a Service, drained"])
def fleet(request, start_server):
    """A target for three servers, and a function that stops one of them in mid load."""
    leaving, *staying = servers = [start_server("--threads=1") for _ in range(3)]
    listed = "listed" in request.param

    def disturb(load):
        await_answers(servers if listed else [leaving], load)
        service.upstream = staying[0].tcp  # What a pod's preStop pause leaves time for.
        if "killed" in request.param:
            assert leaving.kill() == -signal.SIGKILL
        else:
            assert leaving.stop() == 0
        await_answers(staying if listed else staying[:1], load)

    # As a Kubernetes Service does, it chooses a server once for each connection.
    with Relay(leaving.tcp) as service:
        yield ",".join(server.tcp for server in servers) if listed else service.target, disturb


def test_from_python(fleet, connect):
    target, disturb = fleet
    client, enough = connect(target), threading.Event()
    random = np.random.default_rng(0)
    # The largest go in chunks, so that the stop can fall inside an upload or a download.
    operands = [random.random(size, np.float32) for size in [1, 10, 100, 1000, 400_000] * 4]

    def send():
        while not enough.is_set():
            futures = [client.submit("add", x, x, timeout=PATIENCE) for x in operands]
            for x, future in zip(operands, futures, strict=True):
                assert np.array_equal(future.result(), x + x)

    with ThreadPoolExecutor() as pool:
        load = pool.submit(send)
        try:
            disturb(load)
        finally:
            enough.set()
        load.result()


def test_from_cpp(fleet):
    target, disturb = fleet
    # Many short levels on the same connections, each with a line of results.
    command = [BIN_DIR / "fanfold-load", f"--target={target}", "--workload=medium", "--json"]
    command += ["--concurrency=" + ",".join(["16"] * 600), "--duration=100ms", "--warmup=0s"]
    levels = []
    with (
        subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process,
        ThreadPoolExecutor() as pool,
    ):
        load = pool.submit(lambda: [levels.append(json.loads(line)) for line in process.stdout])
        try:
            disturb(load)
            reported = len(levels)
            wait_until(lambda: load.done() or len(levels) > reported + 1)
            assert not load.done(), levels[-1:]
        finally:
            process.terminate()
    assert [level["errors"] for level in levels] == [0] * len(levels)
