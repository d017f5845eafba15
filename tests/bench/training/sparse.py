"""Adding rows into a resident table, as whole calls from Python, beside PyTorch's index_add_."""

import itertools
import sys

import numpy as np

from bench import fitness, processes
from bench.checks import Check, serving, take_turns
from bench.report import Target
from bench.timing import median_seconds

ROWS, WIDTH, UPDATED = 1 << 20, 64, 1000
TABLE_BYTES = ROWS * WIDTH * 4


def measure_in_worker(target, seconds):
    """Each call updates other rows, so no contender finds them in its cache."""
    import torch

    import fanfold

    torch.set_num_threads(processes.threads())
    fitness.check_torch(processes.threads())
    client = fanfold.connect(target)
    table = client.put_zeros("table", [ROWS, WIDTH])
    rows = client.shared_empty([UPDATED, WIDTH])
    rows[:] = 1
    batches = np.random.default_rng(0).integers(0, ROWS, (1024, UPDATED))
    added = np.zeros(ROWS)

    scatter, sgd = fanfold.Program(), fanfold.Program()
    ids = scatter.input("ids")[:, None]
    scatter.assign(table, scatter.scatter_nd_add(table, ids, scatter.input("rows")))
    found = sgd.gather(table, sgd.input("ids"))
    sgd.apply_sgd(table, sgd.grad(found, [table], upstream=sgd.input("rows"))[0], lr=1)

    def time_calls(update, sign=0):
        def measure(seconds):
            turns = itertools.count()
            median = median_seconds(lambda: update(batches[next(turns) % len(batches)]), seconds)
            np.add.at(added, batches[np.arange(next(turns)) % len(batches)], sign)
            return 1e6 * median

        return measure

    def run(program):
        return lambda ids: client.run(program, inputs={"ids": ids, "rows": rows})

    x, theirs, their_rows = (
        np.ones((8, 8), np.float32),
        torch.zeros(ROWS, WIDTH),
        torch.tensor(rows),
    )
    figures = take_turns(
        {
            "scatter_nd_add of 1,000 rows: us": time_calls(run(scatter), 1),
            "SGD on a gather of 1,000 rows: us": time_calls(run(sgd), -1),
            "a small call: us": time_calls(lambda _: client.run("add", x, x[0])),
            "PyTorch's index_add_: us": time_calls(
                lambda ids: theirs.index_add_(0, torch.from_numpy(ids), their_rows)
            ),
        },
        3 * seconds,
    )
    if not (client.get(table) == added[:, None]).all():
        sys.exit("The table does not hold what was added to it")
    return figures


def _measure(options):
    # The server has no room for a second table.
    with serving(f"--memory-limit={TABLE_BYTES * 5 // 4}") as server:
        return processes.call_once(
            f"{__name__}:measure_in_worker", target=server.unix, seconds=options.seconds
        )


SPARSE = Check(
    _measure,
    lambda scatter, sgd, small, torch: [
        Target(
            f"{name}: time over a small call and twice PyTorch's",
            ours / (small + 2 * torch),
            "<=",
            1,
        )
        for name, ours in [("scatter_nd_add", scatter), ("SGD on a gather", sgd)]
    ],
)
