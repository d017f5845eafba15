"""How the server's memory and a step's time follow the model and the workers.

The workers are threads with connections of their own, and share one copy of the deltas.
"""

import contextlib
import itertools
import statistics
import time

import fanfold
from bench.checks import Check, carried_by, serving
from bench.elastic import steps
from bench.report import Target
from harness.rounds import MIB

MODEL, SMALL_MODEL = 256 * MIB, 128 * MIB


@contextlib.contextmanager
def _training(size, fragments, workers):
    """Gives the server, and a function that takes a step of the whole model and times it."""
    with serving() as server, contextlib.ExitStack() as stack, carried_by("lane", server):
        clients = [stack.enter_context(fanfold.connect(server.tcp)) for _ in range(workers)]
        jobs = [client.join("job", world_size=workers, min_workers=workers) for client in clients]
        names = [str(index) for index in range(fragments)] if fragments > 1 else [None]
        for name in names:
            jobs[0].init(steps.model(size // fragments, 0), fragment=name)
        deltas = {name: steps.model(size // fragments, 1) for name in names}
        outs = [{name: steps.model(size // fragments, 0) for name in names} for _ in jobs]
        keys = itertools.count()

        def step():
            options = {"key": next(keys), "update": steps.NESTEROV, "wait": False}
            start = time.perf_counter()
            for name in names:
                options["fragment"] = name
                for call in [j.step(deltas[name], out=outs[j.rank][name], **options) for j in jobs]:
                    call.result()
            return time.perf_counter() - start

        yield server, step
        count = next(keys)
        for weights in outs[-1].values():
            steps.check(weights, count, 1)


def _peak(fragments, workers):
    with _training(MODEL, fragments, workers) as (server, step):
        for _ in range(6):
            step()
        return server.memory_bytes("VmHWM")


def _memory(_options):
    return {
        f"256 MiB {how}, {workers} workers: the server's peak in model sizes": peak / MODEL
        for how, fragments in [("whole", 1), ("in 8 fragments", 8)]
        for workers in (4, 16)
        for peak in [_peak(fragments, workers)]
    }


MEMORY = Check(
    _memory,
    lambda whole_4, whole_16, parted_4, parted_16: [
        Target("whole: peak in model sizes", max(whole_4, whole_16), "<=", 5),
        Target("8 fragments: peak in model sizes", max(parted_4, parted_16), "<=", 3),
        Target("whole: change from 4 to 16 workers", abs(whole_16 / whole_4 - 1), "<", 0.1),
        Target("8 fragments: change from 4 to 16 workers", abs(parted_16 / parted_4 - 1), "<", 0.1),
    ],
)


def _in_turns(fragments):
    """The median seconds of a small model's step, and of one ten times as large.

    The first two turns take the servers' memory from the system, and are left out.
    """
    with (
        _training(SMALL_MODEL, 8, 4) as (_, small),
        _training(10 * SMALL_MODEL, fragments, 4) as (_, large),
    ):
        turns = [(statistics.mean(small() for _ in range(10)), large()) for _ in range(9)]
    return map(statistics.median, zip(*turns[2:], strict=True))


def _scaling(_options):
    figures = {}
    for fragments in (80, 8):
        label = f"1,280 MiB in {fragments} fragments"
        small, large = _in_turns(fragments)
        figures[f"{label}: ms"] = 1e3 * large
        figures[f"128 MiB in 8 fragments, in turns with {label}: ms"] = 1e3 * small
    return figures


SCALING = Check(
    _scaling,
    lambda more, beside_more, larger, beside_larger: [
        Target("10 times the fragments: time", more / beside_more, "<=", 10),
        Target("fragments 10 times as large: time", larger / beside_larger, "<=", 10),
    ],
)
