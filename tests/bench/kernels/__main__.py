"""The 16 workloads of workloads.json, beside NumPy, TensorFlow, PyTorch and JAX.

Each is timed as a kernel alone, and as a whole call from Python and from C++.
"""

import statistics
from pathlib import Path

from bench import contest, peers, processes, report, workloads
from bench.kernels import chart
from bench.report import Target
from harness.server import BIN_DIR

CALLERS = ["python", "c++"]


def main():
    every = workloads.load(Path(__file__).parent)
    parser = report.make_parser("kernels", __doc__, seconds=0.25)
    report.add_choice(parser, "--rows", [workload["name"] for workload in every])
    report.add_choice(parser, "--peers", peers.MODULES)
    parser.add_argument("--chart", type=report.output_path, metavar="FILE", help="draw an SVG here")
    options = report.parse(parser)

    chosen = [workload for workload in every if workload["name"] in options.rows]
    versions, rows = contest.run(
        chosen, options.peers, options.seconds, options.runs, callers=CALLERS
    )
    probe = [BIN_DIR / "fanfold-bandwidth", options.threads]
    bandwidth = statistics.median(processes.run(probe) for _ in range(options.runs))

    contenders = ["fanfold", *options.peers]
    report.print_table(
        ["Workload (ms)", *contenders, "Fastest peer / ours", "GB/s", "Of memory", "Peak / IO"],
        [
            [
                row["name"],
                *contest.milliseconds(row, contenders),
                row["ratio"],
                row["io_bytes"] / row["seconds"]["fanfold"] / 1e9,
                f"{row['io_bytes'] / row['seconds']['fanfold'] / bandwidth:.0%}",
                f"{row['peak_bytes'] / row['io_bytes']:.3f}",
            ]
            for row in rows
        ],
    )
    report.print_table(
        ["Whole calls (ms)", *CALLERS, *(f"Fastest peer / {who}" for who in CALLERS)],
        [
            [r["name"], *contest.milliseconds(r, CALLERS), *map(r["ratios"].get, CALLERS)]
            for r in rows
        ],
    )
    contest.print_versions(versions)
    print(f"Memory reads at {bandwidth / 1e9:.1f} GB/s. Data that stays in cache can pass that.")

    targets = [
        *contest.targets(rows, "python", "Calls from Python", mean=1.5, lowest=0.7),
        *contest.targets(rows, "c++", "Calls from C++", mean=1.7),
        *contest.targets(rows, "fanfold", "Kernels", mean=2, lowest=0.9),
    ]
    if peaks := [r["peak_bytes"] / r["io_bytes"] for r in rows if r["name"].startswith("grad_")]:
        targets.append(Target("A backward's peak memory / IO, at most", max(peaks), "<=", 1.05))
    report.finish(options, targets, versions=versions, bytes_per_second=bandwidth, rows=rows)
    if options.chart:
        subtitle = f"{report.machine()}; geometric mean {targets[0].value:.2f}"
        options.chart.write_text(
            chart.draw([r | {"ratio": r["ratios"]["python"]} for r in rows], subtitle)
        )


if __name__ == "__main__":
    main()
