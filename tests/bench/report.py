"""The options and the output that all suites share."""

import argparse
import dataclasses
import json
import math
import operator
import platform
import re
import sys
from pathlib import Path

from bench import fitness, processes

COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "==": operator.eq}


@dataclasses.dataclass
class Target:
    """A measured figure, and the bound that the project sets for it."""

    name: str
    value: float
    comparison: str
    bound: float

    @property
    def met(self):
        return bool(COMPARISONS[self.comparison](self.value, self.bound))


def positive(kind):
    def convert(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    convert.__name__ = f"positive {kind.__name__}"  # argparse's message names the type by this.
    return convert


def make_parser(suite, description, seconds):
    parser = argparse.ArgumentParser(
        f"scripts/bench {suite}", description=description, allow_abbrev=False
    )
    parser.add_argument(
        "--threads",
        type=positive(int),
        default=processes.threads(),
        help="how many cores everything runs on (default: all)",
    )
    parser.add_argument(
        "--seconds",
        type=positive(float),
        default=seconds,
        help="how long to time each contender (default: %(default)s)",
    )
    parser.add_argument(
        "--runs", type=positive(int), default=1, help="report the median of this many runs"
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the figures here")
    return parser


def output_path(text):
    """Refuses, before minutes are spent, a file that could not be written."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return Path(text)


def add_choice(parser, flag, names):
    """Adds an option that picks some of `names`, and by default all."""
    names = list(names)

    def choose(text):
        chosen = [name.strip() for name in text.split(",")]
        if unknown := [name for name in chosen if name not in names]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(names)}")
        return [name for name in names if name in chosen]

    parser.add_argument(
        flag, type=choose, default=names, metavar="NAME,...", help=f"some of: {', '.join(names)}"
    )


def parse(parser):
    options = parser.parse_args()
    if options.threads > processes.threads():
        parser.error(f"--threads is more than the {processes.threads()} cores that are available")
    fitness.check_environment()
    processes.keep_to_cores(options.threads)
    return options


def progress(text):
    print(f"... {text}", file=sys.stderr, flush=True)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {processes.threads()} threads"


def number(value):
    """Three significant digits, or all before the point, and no exponent."""
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def print_table(header, rows):
    """Prints Markdown, with the first column to the left and the others to the right."""
    cells = [[c if isinstance(c, str) else number(c) for c in row] for row in [header, *rows]]
    first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    print()
    for name, *rest in cells:
        print("|", " | ".join([name.ljust(first), *map(str.rjust, rest, widths)]), "|")


def finish(options, targets, **figures):
    """Prints the targets and writes --json. A missed target is a finding, not a failure."""
    print_table(
        ["Target", "Measured", "Bound", "Met"],
        [
            [t.name, t.value, f"{t.comparison} {t.bound:g}", "yes" if t.met else "NO"]
            for t in targets
        ],
    )
    print(f"\n{machine()}; the median of {options.runs} run(s).")
    if options.json:
        document = {
            "machine": machine(),
            "runs": options.runs,
            **figures,
            "targets": [dataclasses.asdict(t) | {"met": t.met} for t in targets],
        }
        options.json.write_text(json.dumps(document, indent=2) + "\n")
