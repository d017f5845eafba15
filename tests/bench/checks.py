"""Suites that are made of independent checks."""

import collections
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from bench import processes, report
from harness.server import Server

TURNS = 3


class Check(NamedTuple):
    # From the options to one run's figures, by label.
    measure: Callable[..., dict[str, float]]

    # From the median figures, passed in that same order, to what they are held to.
    targets: Callable[..., list[report.Target]]


def run_suite(suite, description, checks, seconds):
    parser = report.make_parser(suite, description, seconds)
    report.add_choice(parser, "--checks", checks)
    options = report.parse(parser)

    figures, targets = {}, []
    for name in options.checks:
        runs = []
        for index in range(options.runs):
            report.progress(f"{name}, run {index + 1} of {options.runs}")
            runs.append(checks[name].measure(options))
        medians = {label: statistics.median(run[label] for run in runs) for label in runs[0]}
        figures |= medians
        targets += checks[name].targets(*medians.values())
    report.print_table(["Figure", "Measured"], figures.items())
    report.finish(options, targets, figures=figures)


@contextlib.contextmanager
def serving(*flags):
    """A fresh server on TCP and on a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        listen = ["127.0.0.1:0", f"unix:{folder}/socket"]
        server = Server(f"--threads={processes.threads()}", *flags, listen=listen)
        try:
            yield server
        finally:
            server.kill()


def take_turns(contenders, seconds):
    """The median figure of each contender, which is a function of how long it may measure.

    They go in turn, so that a slow spell of the machine falls on them all.
    """
    turns = [[measure(seconds / TURNS) for measure in contenders.values()] for _ in range(TURNS)]
    return dict(zip(contenders, map(statistics.median, zip(*turns, strict=True)), strict=True))


@contextlib.contextmanager
def carried_by(path, *servers, expected_bytes=None):
    """Exits unless nearly all that the servers move meanwhile takes this path of their metrics."""

    def moved_so_far():
        return sum((server.moved_bytes() for server in servers), collections.Counter())

    before = moved_so_far()
    yield
    moved = moved_so_far() - before
    if moved[path] <= 0.98 * moved.total():
        sys.exit(f"The bytes should have gone by {path}, and went by {dict(moved)}")
    if expected_bytes and abs(moved[path] / expected_bytes - 1) > 0.02:
        sys.exit(f"{expected_bytes:.0f} bytes should have gone by {path}, and {moved[path]} did")
