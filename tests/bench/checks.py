"""Suites that are made of independent checks."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from bench import processes, report
from harness.server import Server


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
