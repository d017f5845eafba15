"""How the kernels grow: with ten times the data, with a second thread, and toward 64 cores.

Time is compared between 3 and 30 times the data as well as between 1 and 10, because the usual
sizes partly fit in the cache, which no larger tensor does.
"""

import copy
import json
import statistics
import tempfile
from pathlib import Path

from bench import processes, report, workloads
from bench.report import Target
from bench.workloads import node, tensor

CORES = 64

COMPUTE_BOUND = [
    {
        "name": "tanh_exp_log",
        "inputs": [tensor("x", [1 << 22])],
        "nodes": [
            node("tanh", ["x"], ["t"]),
            node("exp", ["t"], ["e"]),
            node("log", ["e"], ["y"]),
        ],
        "outputs": ["y"],
    },
    {
        "name": "matmul_1024",
        "inputs": [tensor("a", [1024, 1024]), tensor("b", [1024, 1024])],
        "nodes": [node("matmul", ["a", "b"], ["y"])],
        "outputs": ["y"],
    },
]


def enlarged(workload, factor):
    """The workload with its outermost axis `factor` times as long, wherever that is not 1."""
    larger = copy.deepcopy(workload)
    shapes = [spec["shape"] for spec in larger["inputs"]]
    rank = max(map(len, shapes))
    shapes += [n["attributes"]["shape"] for n in larger["nodes"] if "shape" in n["attributes"]]
    for shape in shapes:
        if len(shape) == rank and shape[0] > 1:
            shape[0] *= factor
    return larger


def measure(variants, options):
    """Each (workload, threads) in turn, `runs` times over. Fanfold makes up the data."""
    runs = []
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        for _ in range(options.runs):
            runs.append([])
            for workload, threads in variants:
                Path(folder, "workloads.json").write_text(json.dumps([workload]))
                runs[-1].append(workloads.run_fanfold(folder, options.seconds, threads))
    return [
        turns[0] | {"median_us": statistics.median(turn["median_us"] for turn in turns)}
        for turns in zip(*runs, strict=True)
    ]


def growth(workload, options):
    report.progress(workload["name"])
    sizes = [enlarged(workload, factor) for factor in (1, 10, 3, 30)]
    usual, ten, three, thirty = measure([(size, options.threads) for size in sizes], options)
    return {
        "name": workload["name"],
        "milliseconds": [entry["median_us"] / 1e3 for entry in (usual, ten)],
        "time_growth": ten["median_us"] / usual["median_us"],
        "uncached_time_growth": thirty["median_us"] / three["median_us"],
        "memory_growth": ten["peak_bytes"] / usual["peak_bytes"],
        "tasks": [round(entry["tasks"]) for entry in (usual, ten)],
    }


def speedup(workload, options):
    report.progress(workload["name"])
    one, two = measure([(workload, 1), (workload, 2)], options)
    return {
        "name": workload["name"],
        "milliseconds": [one["median_us"] / 1e3, two["median_us"] / 1e3],
        "speedup": one["median_us"] / two["median_us"],
    }


def main():
    every = workloads.load(Path(__file__).parent / "kernels")
    parser = report.make_parser("scaling", __doc__, seconds=0.25)
    report.add_choice(parser, "--rows", [workload["name"] for workload in every])
    options = report.parse(parser)
    if processes.threads() < 2:
        parser.error("comparing 2 threads with 1 takes 2 cores")

    rows = [growth(workload, options) for workload in every if workload["name"] in options.rows]
    speedups = [speedup(workload, options) for workload in COMPUTE_BOUND]
    keys = ["time_growth", "uncached_time_growth", "memory_growth"]
    report.print_table(
        [
            *["Workload (ms)", "1x", "10x", "Time, 10x / 1x", "30x / 3x"],
            *["Memory, 10x / 1x", "Tasks at 1x", "At 10x"],
        ],
        [[r["name"], *r["milliseconds"], *(r[key] for key in keys), *r["tasks"]] for r in rows],
    )
    report.print_table(
        ["Compute-bound (ms)", "1 thread", "2 threads", "Speed-up"],
        [[row["name"], *row["milliseconds"], row["speedup"]] for row in speedups],
    )
    time, uncached, memory = ([row[key] for row in rows] for key in keys)
    targets = [
        Target("Time at 10x over 1x, geometric mean", statistics.geometric_mean(time), "<=", 10),
        Target("The same at 30x over 3x", statistics.geometric_mean(uncached), "<=", 10),
        Target("Memory at 10x over 1x, at most", max(memory), "<=", 10),
        *(Target(f"{r['name']}: 2 threads over 1", r["speedup"], ">=", 1.8) for r in speedups),
        Target("Tasks at 1x, at least", min(row["tasks"][0] for row in rows), ">=", CORES),
        Target("Tasks at 10x, at least", min(row["tasks"][1] for row in rows), ">=", CORES),
    ]
    report.finish(options, targets, rows=rows, speedups=speedups)


if __name__ == "__main__":
    main()
