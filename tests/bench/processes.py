"""Running contenders, each in a process of its own."""

import json
import os
import subprocess
import sys

from harness.server import ROOT, environment

# Without these, a framework spends most of its time faulting in the pages of each fresh output.
WARM_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


def threads():
    return len(os.sched_getaffinity(0))


def keep_to_cores(count):
    """Confines this process and its children, which is the only thread limit that JAX heeds."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def python_environment():
    settings = environment(
        PYTHONPATH=str(ROOT / "tests"), OMP_NUM_THREADS=str(threads()), **WARM_ALLOCATOR
    )
    return {name: value for name, value in settings.items() if not name.startswith("OPENBLAS_")}


def run(command, env=None):
    """Returns the JSON that the command prints. Its stderr is shown only if it fails."""
    command = [str(word) for word in command]
    done = subprocess.run(command, env=env or environment(), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout)


def call(function, **arguments):
    """Calls "module:function" in a new interpreter with a warm allocator; JSON in and out."""
    command = [sys.executable, "-P", "-m", "bench.worker", function, json.dumps(arguments)]
    return run(command, python_environment())
