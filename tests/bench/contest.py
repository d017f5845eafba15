"""Fanfold's kernels and their peers on one list of workloads, with the same data and cores."""

import statistics
import sys
import tempfile

from bench import peers, report, workloads


def run(chosen, peer_names, options):
    """Returns the peers' versions, and a row of results for each workload."""
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        report.progress("making inputs and float64 results")
        workloads.write_data(folder, chosen)

        versions, runs = {}, []
        for index in range(options.runs):
            report.progress(f"run {index + 1} of {options.runs}: fanfold")
            runs.append({"fanfold": workloads.time_fanfold(folder, options.seconds)})
            for peer in peer_names:
                report.progress(f"run {index + 1} of {options.runs}: {peer}")
                versions[peer], runs[-1][peer] = peers.time_peer(peer, folder, options.seconds)
    return versions, [_row(workload["name"], runs, peer_names) for workload in chosen]


def _row(name, runs, peer_names):
    right = [who for who in runs[0] if all(run[who][name] for run in runs)]
    seconds = {who: statistics.median(run[who][name]["seconds"] for run in runs) for who in right}
    best = min((peer for peer in peer_names if peer in right), key=seconds.get, default=None)
    if best is None:
        sys.exit(f"No peer gave a right result on {name}")
    ours = runs[0]["fanfold"][name]
    return {
        "name": name,
        "seconds": seconds,
        "errors": {who: runs[0][who][name]["error"] for who in right},
        "fastest_peer": best,
        "ratio": seconds[best] / seconds["fanfold"],
        "io_bytes": ours["io_bytes"],
        "peak_bytes": ours["peak_bytes"],
    }


def milliseconds(row, contenders):
    """Table cells: each contender's time, or a word where its result was wrong."""
    return [1e3 * row["seconds"][who] if who in row["seconds"] else "wrong" for who in contenders]


def print_versions(versions):
    print("\nPeers:", ", ".join(f"{peer} {version}" for peer, version in versions.items()))
