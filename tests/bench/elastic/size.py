"""How the server's memory and a step's time follow the model and the workers.

The workers are threads with connections of their own, and share one copy of the deltas.
"""

import contextlib
import statistics
import time

import fanfold
from bench.checks import Check, carried_by, serving
from bench.elastic import steps
from bench.report import Target
from harness.rounds import MIB

MODEL, SMALL_MODEL = 256 * MIB, 128 * MIB


def _train(size, fragments, workers, count):
    """The server's peak in bytes, and the seconds of each step of the whole model."""
    with serving() as server, contextlib.ExitStack() as stack, carried_by("lane", server):
        clients = [stack.enter_context(fanfold.connect(server.tcp)) for _ in range(workers)]
        jobs = [client.join("job", world_size=workers, min_workers=workers) for client in clients]
        names = [str(index) for index in range(fragments)] if fragments > 1 else [None]
        for name in names:
            jobs[0].init(steps.model(size // fragments, 0), fragment=name)
        deltas = {name: steps.model(size // fragments, 1) for name in names}
        outs = [{name: steps.model(size // fragments, 0) for name in names} for _ in jobs]
        seconds = []
        for key in range(count):
            start = time.perf_counter()
            for name in names:
                options = {"key": key, "update": steps.NESTEROV, "fragment": name, "wait": False}
                for call in [j.step(deltas[name], out=outs[j.rank][name], **options) for j in jobs]:
                    call.result()
            seconds.append(time.perf_counter() - start)
        for weights in outs[-1].values():
            steps.check(weights, count, 1)
        return server.memory_bytes("VmHWM"), seconds


def _memory(_options):
    return {
        f"256 MiB {how}, {workers} workers: the server's peak in model sizes": peak / MODEL
        for how, fragments in [("whole", 1), ("in 8 fragments", 8)]
        for workers in (4, 16)
        for peak, _ in [_train(MODEL, fragments, workers, count=6)]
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


def _scaling(_options):
    """The first two steps take the server's memory from the system, and are left out."""
    figures = {}
    for scale, fragments, count in [(1, 8, 32), (10, 80, 7), (10, 8, 7)]:
        _, seconds = _train(scale * SMALL_MODEL, fragments, 4, count)
        label = f"{scale * SMALL_MODEL // MIB} MiB in {fragments} fragments, 4 workers: ms"
        figures[label] = 1e3 * statistics.median(seconds[2:])
    return figures


SCALING = Check(
    _scaling,
    lambda small, more, larger: [
        Target("10 times the fragments: time", more / small, "<=", 10),
        Target("fragments 10 times as large: time", larger / small, "<=", 10),
    ],
)
