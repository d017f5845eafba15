"""The 16 workloads of workloads.json, beside NumPy, TensorFlow, PyTorch and JAX."""

import statistics
from pathlib import Path

from bench import contest, peers, report, workloads
from bench.report import Target


def main():
    every = workloads.load(Path(__file__).parent)
    parser = report.make_parser("kernels", __doc__, seconds=0.3)
    report.add_choice(parser, "--rows", [workload["name"] for workload in every])
    report.add_choice(parser, "--peers", peers.MODULES)
    options = report.parse(parser)

    chosen = [workload for workload in every if workload["name"] in options.rows]
    versions, rows = contest.run(chosen, options.peers, options)

    contenders = ["fanfold", *options.peers]
    report.print_table(
        ["Workload (ms)", *contenders, "Fastest peer / ours", "GB/s", "Peak / IO"],
        [
            [
                row["name"],
                *contest.milliseconds(row, contenders),
                row["ratio"],
                row["io_bytes"] / row["seconds"]["fanfold"] / 1e9,
                f"{row['peak_bytes'] / row['io_bytes']:.3f}",
            ]
            for row in rows
        ],
    )
    contest.print_versions(versions)

    ratios = [row["ratio"] for row in rows]
    targets = [
        Target(f"Geometric mean of {len(rows)} ratios", statistics.geometric_mean(ratios), ">=", 2),
        Target("Lowest ratio", min(ratios), ">=", 0.9),
    ]
    if peaks := [r["peak_bytes"] / r["io_bytes"] for r in rows if r["name"].startswith("grad_")]:
        targets.append(Target("A backward's peak memory / IO, at most", max(peaks), "<=", 1.05))
    report.finish(options, targets, versions=versions, rows=rows)


if __name__ == "__main__":
    main()
