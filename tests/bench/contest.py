"""Fanfold's kernels and their peers on one list of workloads, with the same data and cores."""

import contextlib
import statistics
import sys

from bench import calls, processes, report, workloads
from bench.report import Target


def run(chosen, peers, seconds, runs=1, saved=None, close=None, callers=()):
    """Returns the peers' versions, and a row of results for each workload.

    Contenders take turns on each workload, so that a slow spell of the machine falls on them all.
    `saved` has, by workload, the seconds of peers that are not to be run again.
    `close` is a ratio and a number: a workload below that ratio gets that many more turns for every
    contender, and its medians are then over all its turns.
    `callers` has the languages from which whole calls are timed, beside the kernel alone.
    """
    with contextlib.ExitStack() as stack:
        ours = {"fanfold": workloads.time_fanfold}
        if callers:
            ours |= stack.enter_context(calls.contenders(callers))
        workers = {peer: stack.enter_context(processes.worker()) for peer in peers}
        versions = {peer: call("bench.peers:version", peer=peer) for peer, call in workers.items()}
        rows = []
        for workload in chosen:
            report.progress(f"{workload['name']}, {len(rows) + 1} of {len(chosen)}")
            name = workload["name"]
            earlier = saved[name] if saved else {}
            with workloads.data(workload) as folder:
                turns = [_take_turns(ours, workers, folder, seconds) for _ in range(runs)]
                if close and _row(name, ours, turns, earlier)["ratio"] < close[0]:
                    turns += [_take_turns(ours, workers, folder, seconds) for _ in range(close[1])]
            rows.append(_row(name, ours, turns, earlier))
    return versions, rows


def _take_turns(ours, workers, folder, seconds):
    results = {who: measure(folder, seconds) for who, measure in ours.items()}
    for peer, call in workers.items():
        results[peer] = call("bench.peers:measure", peer=peer, folder=folder, seconds=seconds)
    return results


def _row(name, ours, turns, saved):
    right = [who for who in turns[0] if all(turn[who] for turn in turns)]
    seconds = {who: statistics.median(turn[who]["seconds"] for turn in turns) for who in right}
    seconds = saved | seconds
    best = min((who for who in seconds if who not in ours), key=seconds.get, default=None)
    if best is None:
        sys.exit(f"No peer gave a right result on {name}")
    return {
        "name": name,
        "turns": len(turns),
        "seconds": seconds,
        "errors": {who: turns[0][who]["error"] for who in right},
        "fastest_peer": best,
        "ratio": seconds[best] / seconds["fanfold"],
        "ratios": {who: seconds[best] / seconds[who] for who in ours},
        "io_bytes": turns[0]["fanfold"]["io_bytes"],
        "peak_bytes": turns[0]["fanfold"]["peak_bytes"],
    }


def milliseconds(row, contenders):
    """Table cells: each contender's time, or a word where its result was wrong."""
    return [1e3 * row["seconds"][who] if who in row["seconds"] else "wrong" for who in contenders]


def targets(rows, who, title, mean, lowest=None):
    """Holds the geometric mean of a contender's ratios, and perhaps the lowest, to bounds."""
    ratios = [row["ratios"][who] for row in rows]
    held = [
        Target(
            f"{title}: geometric mean of {len(rows)}", statistics.geometric_mean(ratios), ">=", mean
        )
    ]
    return held + ([Target(f"{title}: lowest ratio", min(ratios), ">=", lowest)] if lowest else [])


def print_versions(versions):
    print("\nPeers:", ", ".join(f"{peer} {version}" for peer, version in versions.items()))
