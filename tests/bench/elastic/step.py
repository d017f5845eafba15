"""A Nesterov step of 128 MiB among 4 worker processes, which share the server's cores."""

import os
import tempfile
import time

from bench.checks import Check, carried_by, serving, take_turns
from bench.processes import WARM_ALLOCATOR
from bench.report import Target
from bench.rounds.workers import Workers, median_round

SIZE = 128 << 20


def _stepping(workers, server, path, through="out", **plan):
    def measure(seconds):
        target = server.unix if path == "shared" else server.tcp
        with carried_by(path, server):
            return median_round(workers.python(through, target=target, seconds=seconds, **plan))

    return measure


def _in_milliseconds(contenders, options):
    seconds = take_turns(contenders, options.seconds)
    return {f"128 MiB, {name}: ms": 1e3 * value for name, value in seconds.items()}


def _beside_gloo(options):
    with (
        serving() as server,
        Workers(SIZE, **WARM_ALLOCATOR) as gloo,
        Workers(SIZE, module="bench.elastic.step_rank") as workers,
    ):
        contenders = {
            "Gloo's all-reduce": lambda seconds: median_round(gloo.python("gloo", seconds=seconds)),
            "step over TCP": _stepping(workers, server, "lane"),
            "step over unix:": _stepping(workers, server, "shared"),
            "step over TCP, with no out=": _stepping(workers, server, "lane", "new"),
            "step over unix:, with no out=": _stepping(workers, server, "shared", "new"),
        }
        return _in_milliseconds(contenders, options)


BESIDE_GLOO = Check(
    _beside_gloo,
    lambda gloo, tcp, unix, _tcp_new, _unix_new: [
        Target("step over TCP: time over Gloo's", tcp / gloo, "<=", 1.5),
        Target("step over unix: time over Gloo's", unix / gloo, "<=", 1),
    ],
)


def _durable(options):
    """A step writes the weights and their momentum. The folder is on the disk of /var/tmp."""
    data = os.urandom(SIZE)

    def write(_seconds):
        start = time.perf_counter()
        with open(f"{folder}/bare", "wb") as file:
            file.writelines([data, data])
            os.fsync(file.fileno())
        return time.perf_counter() - start

    with (
        tempfile.TemporaryDirectory(prefix="fanfold-bench-", dir="/var/tmp") as folder,
        serving(f"--state-dir={folder}") as server,
        Workers(SIZE, module="bench.elastic.step_rank") as workers,
    ):
        contenders = {
            "writing and syncing twice that": write,
            "step over unix: that is not durable": _stepping(workers, server, "shared"),
            "durable step over unix:": _stepping(workers, server, "shared", durable=True),
        }
        return _in_milliseconds(contenders, options)


DURABLE = Check(
    _durable,
    lambda write, plain, durable: [
        Target(
            "durable step: time over a step's and a bare write's",
            durable / (plain + write),
            "<=",
            1.5,
        )
    ],
)
