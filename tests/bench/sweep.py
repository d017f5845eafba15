"""Seeded random workloads, and row kernels of odd widths, beside PyTorch and JAX.

This finds the shapes on which a kernel is slow. The peers' times include their Python dispatch,
which is most of the smallest cases.
"""

import argparse
import itertools
import json
import math
import random
import statistics

from bench import contest, model_kernels, report
from bench.report import Target
from bench.specs import node, tensor

DTYPES = ["float32", "float64", "float16", "bfloat16"]
PRIMES = [2, 3, 5, 7, 11, 13, 17, 31, 61, 127]
FEWEST, MOST = 1_000, 64_000_000
FLOOR = 0.8
WIDTHS = [3, 7, 17, 61, 129, 333, 1_001, 4_097, 20_011, 99_999]
ROW_KERNELS = ["softmax", "layer_norm", "rms_norm"]

# One turn on a shared machine can be off twofold, and so cannot settle a case near the floor.
CLOSE = (1.25, 12)


def _shape(rng):
    """A log-uniform size, cut into small primes and one or two long odd extents."""
    while True:
        size, rank = FEWEST * (MOST / FEWEST) ** rng.random(), rng.randint(1, 8)
        long = min(rank, rng.randint(1, 2))
        shape = rng.choices(PRIMES, [1 / p for p in PRIMES], k=rank - long)
        if long == 2:
            shape.append(int((size / math.prod(shape)) ** rng.random()) | 1)
        shape.append(int(size / math.prod(shape)) | 1)
        rng.shuffle(shape)
        if FEWEST <= math.prod(shape) <= min(MOST, 2 * size):
            return shape


def _broadcast_from(rng, shape):
    while (smaller := [rng.choice([1, n]) for n in shape]) == shape:
        pass
    return smaller


def row_cases(seed):
    """Softmax and the norms, written from primitives, on 0.1 to 8 million elements."""
    cases = []
    for width, kernel, grad in itertools.product(WIDTHS, ROW_KERNELS, (False, True)):
        rng = random.Random(f"{seed}.{width}.{kernel}.{grad}")
        rows = max(2, int(100_000 * 80 ** rng.random() / width))
        case = model_kernels.workload(kernel, rows, width, grad)
        title = f"{case['formula']} float32 [{rows},{width}]"
        cases.append(case | {"title": title, "kind": f"{'backward' if grad else 'forward'} rows"})
    return cases


def all_cases(seed, count):
    cases = [make_case(seed, index) for index in range(count)]
    for index, case in enumerate(row_cases(seed), count):
        cases.append(case | {"name": f"case{index}", "title": f"{index}: {case['title']}"})
    return cases


def make_case(seed, index):
    rng = random.Random(f"{seed}.{index}")
    shape, dtype = _shape(rng), rng.choice(DTYPES)
    small = _broadcast_from(rng, shape)
    kind = rng.choice(["forward", "sum", "backward"])
    op = rng.choice(["add", "mul", "div", "squared_difference"])

    # Terms of one sign keep sums clear of cancellation, but would overflow float16.
    g = tensor("g", shape, dtype, range=[-0.1, 0.1] if dtype == "float16" else [0, 1])
    operands = [tensor("a", shape, dtype, range=[1, 2]), tensor("b", small, dtype, range=[0.5, 1])]
    forward = node(op, ["a", "b"], ["y"])
    if kind == "forward":
        title, inputs, nodes = op, operands, [forward]
    elif kind == "sum":
        title, inputs, nodes = "sum_to", [g], [node("sum_to", ["g"], ["y"], shape=small)]
    else:
        title, inputs = f"grad {op}", [*operands, g]
        nodes = [forward, node("grad", ["y", "g", "a", "b"], ["da", "db"])]
    return {
        "name": f"case{index}",
        "title": f"{index}: {title} {dtype} {shape} {small}".replace(", ", ","),
        "kind": f"{kind} {dtype}",
        "inputs": inputs,
        "nodes": nodes,
        "outputs": nodes[-1]["outputs"],
    }


def main():
    parser = report.make_parser("sweep", __doc__, seconds=0.04)
    parser.add_argument(
        "--cases",
        type=report.positive(int),
        default=300,
        help="how many random cases come before the row kernels (default: 300)",
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="run just these cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--peer-times",
        type=argparse.FileType(),
        metavar="FILE",
        help="take the peers' times from an earlier run's --json: for tuning, not for publishing",
    )
    options = report.parse(parser)

    cases = all_cases(options.seed, options.cases)
    if options.only:
        if unknown := [index for index in options.only if not 0 <= index < len(cases)]:
            parser.error(f"there is no case {unknown[0]}; the last is {len(cases) - 1}")
        cases = [cases[index] for index in options.only]
    contenders = ["fanfold", "torch", "jax"]
    if options.peer_times:
        earlier = json.load(options.peer_times)
        titles = {row["title"] for row in earlier["rows"]}
        if missing := [case["title"] for case in cases if case["title"] not in titles]:
            parser.error(f"{options.peer_times.name} has no times for case {missing[0]}")
        saved = {row["name"]: row["seconds"] for row in earlier["rows"]}
        _, rows = contest.run(cases, [], options.seconds, options.runs, saved)
        versions = {peer: f"{version} (saved)" for peer, version in earlier["versions"].items()}
    else:
        versions, rows = contest.run(
            cases, contenders[1:], options.seconds, options.runs, close=CLOSE
        )
    for case, row in zip(cases, rows, strict=True):
        row.update(title=case["title"], kind=case["kind"])

    rows.sort(key=lambda row: row["ratio"])
    slow = sum(row["ratio"] < FLOOR for row in rows)
    report.print_table(
        ["The slowest cases (ms)", *contenders, "Faster peer / ours"],
        [[r["title"], *contest.milliseconds(r, contenders), r["ratio"]] for r in rows[: slow + 10]],
    )
    kinds = sorted({row["kind"] for row in rows})
    ratios = {kind: [row["ratio"] for row in rows if row["kind"] == kind] for kind in kinds}
    report.print_table(
        ["Kind", "Cases", "Geometric mean", "Lowest"],
        [[k, len(r), statistics.geometric_mean(r), min(r)] for k, r in ratios.items()],
    )
    contest.print_versions(versions)
    again = sum(row["turns"] > options.runs for row in rows)
    print(f"{again} cases began below {CLOSE[0]}, and had {CLOSE[1]} more turns.")
    print(f"Geometric mean of all: {statistics.geometric_mean(r['ratio'] for r in rows):.2f}")
    target = Target(f"Cases below {FLOOR}, of {len(rows)}", slow, "==", 0)
    report.finish(options, [target], seed=options.seed, versions=versions, rows=rows)


if __name__ == "__main__":
    main()
