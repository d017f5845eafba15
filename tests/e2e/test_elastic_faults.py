"""1,000 elastic steps and 200 all-reduces, through kills, stalls, retries and server restarts.

The seed fixes which fault comes at which step. What it interrupts is up to the scheduler.
"""

import collections
import contextlib
import itertools
import json
import queue
import random
import signal
import subprocess
import sys

import numpy as np

from harness import ledger_worker
from harness.ledger_worker import STEPS, WORLD, contribution, digest, weight
from harness.relay import Relay
from harness.rounds import begin, reduced
from harness.server import PATIENCE, ROOT, environment

FAULTS = ["kill"] * 6 + ["stall"] * 5 + ["reset"] * 8 + ["fence"] * 2 + ["crash"] * 2 + ["drain"]


class Cluster:
    """A server, and worker processes that each reach it by a relay. A method is a fault."""

    def __init__(self, start_server, seed):
        # It and the pipes are small, so that the workers cannot run far ahead of the faults.
        self._lines = queue.Queue(1)
        self.reports = []
        self._start_server, self._seed = start_server, seed
        self._server = start_server()
        self._relays = [Relay(self._server.tcp) for _ in range(WORLD)]
        self._all, self._stalled, self._ended = [], [], 0
        self.workers = [self._spawn(rank) for rank in range(WORLD)]

    def _spawn(self, rank):
        arguments = [self._relays[rank].target, str(rank), f"{self._seed}/{len(self._all)}"]
        worker = subprocess.Popen(
            [sys.executable, "-m", ledger_worker.__name__, *arguments],
            env=environment(PYTHONPATH=str(ROOT / "tests")),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            pipesize=4096,
        )
        self._all.append(worker)
        joined = worker.stdout.readline()
        assert joined, worker.stderr.read()
        begin(self._read, worker, joined)
        return worker

    def _read(self, worker, first):
        for line in itertools.chain([first], worker.stdout, [None]):
            self._lines.put(line)

    def run_until(self, condition):
        while not (self.reports and condition(self.reports[-1])):
            line = self._lines.get(timeout=PATIENCE)
            self._ended += line is None
            if line and line.endswith("\n"):
                self.reports.append(json.loads(line))

    def kill(self, rank):
        self.workers[rank].kill()
        self.workers[rank] = self._spawn(rank)

    def stall(self, rank):
        self.workers[rank].send_signal(signal.SIGSTOP)
        self._stalled.append(self.workers[rank])

    def end_stalls(self):
        while self._stalled:
            self._stalled.pop().send_signal(signal.SIGCONT)

    def reset(self, rank):
        self._relays[rank].after(50_000, self._relays[rank].reset)

    def fence(self, rank):
        self.stall(rank)
        self.workers[rank] = self._spawn(rank)

    def crash(self, _rank):
        self._restart(signal.SIGKILL)

    def drain(self, _rank):
        self._restart(signal.SIGTERM)

    def _restart(self, signum):
        epochs = {report["epoch"] for report in self.reports}
        for relay in self._relays:
            relay.upstream = None
        self._server.stop(signum)
        self._server = self._start_server()
        for relay in self._relays:
            relay.upstream = self._server.tcp
        self.run_until(lambda report: report["kind"] == "step" and report["epoch"] not in epochs)

    def finish(self):
        """Each worker must have ended well, been killed, or found its rank taken."""
        self.end_stalls()
        self.run_until(lambda _: self._ended == len(self._all))
        for worker in self._all:
            status, errors = worker.wait(PATIENCE), worker.stderr.read()
            replaced = status == -signal.SIGKILL or "FAILED_PRECONDITION" in errors
            assert status == 0 or (replaced and worker not in self.workers), errors

    def close(self):
        for worker in self._all:
            worker.kill()
            print(worker.stderr.read(), end="")
            worker.wait()
        for relay in self._relays:
            relay.__exit__()


def run(cluster, seed):
    """Every report of every worker."""
    dice = random.Random(seed)
    spacing = STEPS // (len(FAULTS) + 2)
    faults = dice.sample(FAULTS, len(FAULTS))
    for number, fault in enumerate([*faults, None], 1):
        due = number * spacing + dice.randrange(spacing // 2)
        cluster.run_until(lambda report, due=due: report["key"] >= due)
        cluster.end_stalls()
        if fault:
            getattr(cluster, fault)(dice.randrange(WORLD))
    cluster.finish()
    return cluster.reports


def agreed(reports, kind):
    """One report for each epoch and key, after checking that all who heard of it heard the same."""
    rounds = {}
    for report in (report for report in reports if report["kind"] == kind):
        assert rounds.setdefault((report["epoch"], report["key"]), report) == report
    return rounds


def test_every_result_is_the_sum_of_its_contributors_and_no_step_is_applied_twice(
    start_server, tmp_path, request
):
    seed = request.config.getoption("--fault-seed")
    flags = [f"--state-dir={tmp_path}", "--checkpoint-interval=100ms", "--drain-timeout=2s"]
    with contextlib.closing(Cluster(lambda: start_server(*flags), seed)) as cluster:
        reports = run(cluster, seed)

    sums, steps = agreed(reports, "sum"), agreed(reports, "step")
    for (_, key), report in sums.items():
        ranks = report["contributors"]
        total = reduced([contribution(key, r) for r in ranks], "sum", [weight(r) for r in ranks])
        assert len(ranks) >= 2 and report["all"] == digest(total), report

    for (epoch, key), report in steps.items():
        shares = np.array([weight(r) * (r in report["contributors"]) for r in range(WORLD)])
        assert len(report["contributors"]) >= 2
        assert report["row"] == (shares / shares.sum()).astype("f4").tolist(), report
        if before := steps.get((epoch, key - 1)):
            assert report["earlier"] == before["all"], report
    assert not [report for report in reports if report.get("wrong")]

    # The faults did bite.
    sizes = collections.Counter(len(report["contributors"]) for report in steps.values())
    print(f"{len(steps)} steps and {len(sums)} sums; steps by contributors: {dict(sizes)}")
    assert len({key for _, key in steps}) >= STEPS - 3 and len(sums) >= 150
    assert len({epoch for epoch, _ in steps}) >= 4 and sizes[WORLD] and sizes[WORLD - 1]
