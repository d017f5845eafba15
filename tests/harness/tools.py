"""Running `fanfold` and `fanfold-load`."""

import subprocess

from harness.server import BIN_DIR, PATIENCE, environment

_BRIEFLY = ["--warmup=0s", "--duration=20ms"]
_COMMANDS = [
    ["fanfold", "run", "add", "1", "2"],
    ["fanfold", "jobs"],
    ["fanfold-load", "--workload=small", *_BRIEFLY],
    ["fanfold-load", "--workload=allreduce", "--size=4KiB", "--world-size=2", *_BRIEFLY],
]


def run(program, *words, prefix=(), **settings):
    return subprocess.run(
        [*prefix, BIN_DIR / program, *words],
        env=environment(**settings),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PATIENCE,
    )


def run_each(target, *words, **options):
    """Each tool, once for each of the server's two services."""
    return [run(*command, f"--target={target}", *words, **options) for command in _COMMANDS]


def flags(settings):
    """The tools' spelling of fanfold.connect's options."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
