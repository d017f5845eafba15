"""How the kernels grow: with ten times the data, with a second thread, and toward 64 cores.

The usual sizes partly fit in the cache, and no tensor ten times as large does. So the usual size is
also timed cold: on ten copies of its tensors in turn, which is the same memory as the large one.
"""

import json
import statistics
import tempfile
from pathlib import Path

from bench import processes, report, workloads
from bench.report import Target
from bench.resize import enlarged
from bench.specs import node, tensor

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


def measure(variants, options):
    """Each (workload, threads, flag...) in turn, `runs` times over. Fanfold makes up the data."""
    runs = []
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        for _ in range(options.runs):
            runs.append([])
            for workload, threads, *flags in variants:
                Path(folder, "workloads.json").write_text(json.dumps([workload]))
                runs[-1].append(workloads.run_fanfold(folder, options.seconds, threads, *flags))
    return [
        turns[0] | {"median_us": statistics.median(turn["median_us"] for turn in turns)}
        for turns in zip(*runs, strict=True)
    ]


def growth(workload, options):
    report.progress(workload["name"])
    usual, cold, ten = measure(
        [
            (workload, options.threads),
            (workload, options.threads, "--copies=10"),
            (enlarged(workload, 10), options.threads),
        ],
        options,
    )
    return {
        "name": workload["name"],
        "milliseconds": [entry["median_us"] / 1e3 for entry in (usual, cold, ten)],
        "time_growth": ten["median_us"] / usual["median_us"],
        "cold_time_growth": ten["median_us"] / cold["median_us"],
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
    keys = ["time_growth", "cold_time_growth", "memory_growth"]
    report.print_table(
        [
            *["Workload (ms)", "1x", "1x, cold", "10x", "Time, 10x / 1x", "10x / cold"],
            *["Memory, 10x / 1x", "Tasks at 1x", "At 10x"],
        ],
        [[r["name"], *r["milliseconds"], *(r[key] for key in keys), *r["tasks"]] for r in rows],
    )
    report.print_table(
        ["Compute-bound (ms)", "1 thread", "2 threads", "Speed-up"],
        [[row["name"], *row["milliseconds"], row["speedup"]] for row in speedups],
    )
    time, cold, memory = ([row[key] for row in rows] for key in keys)
    targets = [
        Target("Time at 10x over 1x, geometric mean", statistics.geometric_mean(time), "<=", 10),
        Target("The same over 1x, cold", statistics.geometric_mean(cold), "<=", 10),
        Target("Memory at 10x over 1x, at most", max(memory), "<=", 10),
        *(Target(f"{r['name']}: 2 threads over 1", r["speedup"], ">=", 1.8) for r in speedups),
        Target("Tasks at 1x, at least", min(row["tasks"][0] for row in rows), ">=", CORES),
        Target("Tasks at 10x, at least", min(row["tasks"][1] for row in rows), ">=", CORES),
    ]
    report.finish(options, targets, rows=rows, speedups=speedups)


if __name__ == "__main__":
    main()
