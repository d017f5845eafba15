"""One worker that times `Job.step`, by the method and the lines of bench.rounds.rank."""

import itertools
import json
import sys
import time
from pathlib import Path

import fanfold
from bench.elastic import steps


def measure(folder, rank, world_size, elements, target, seconds, through, durable=False):
    """`through` is "out" to give each step the last weights as its `out`, or else "new"."""
    terms = {"world_size": world_size, "min_workers": world_size, "durable": durable}
    with (
        fanfold.connect(target) as client,
        client.join(Path(folder).name, rank=rank, **terms) as job,
    ):
        votes = itertools.count()
        deltas, weights = steps.model(4 * elements, rank + 1), steps.model(4 * elements, 0)
        job.init(weights)
        step, times, warm_up, end = 0, [], 3, None
        while job.all_reduce(
            len(times) < warm_up + 3 or time.perf_counter() < end, key=next(votes)
        ):
            out = weights if through == "out" else None
            start = time.perf_counter()
            step, weights = job.step(deltas, key=step, update=steps.NESTEROV, out=out)
            times.append(time.perf_counter() - start)
            job.all_reduce(False, key=next(votes))
            steps.check(weights, step, (world_size + 1) / 2)
            if step == warm_up:
                end = time.perf_counter() + seconds
        job.all_reduce(False, key=next(votes))
    if rank == 0:
        with fanfold.connect(target) as client:
            while any(info.name == job.name for info in client.jobs()):
                time.sleep(0.01)
            client.abort(job.name, remove_weights=True)
    return times[warm_up:]


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), flush=True)
