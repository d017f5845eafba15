"""Running contenders, each in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.server import environment

# Without these, a framework spends most of its time faulting in the pages of each fresh output.
WARM_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}

# conda-forge's PyTorch leaves SLEEF in a library of its own, which Inductor does not link. Unless
# that is preloaded, Inductor's vector code fails to load, and it compiles scalar code instead.
SLEEF = Path(sys.base_prefix, "lib/libsleef.so.3")


def threads():
    return len(os.sched_getaffinity(0))


def keep_to_cores(count):
    """Confines this process and its children, which is the only thread limit that JAX heeds."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def _python_environment(cache):
    settings = environment(OMP_NUM_THREADS=str(threads()), **WARM_ALLOCATOR)
    # A cache that outlived the run would keep the scalar code of an earlier one.
    settings["TORCHINDUCTOR_CACHE_DIR"] = cache
    if SLEEF.exists():
        settings["LD_PRELOAD"] = f"{SLEEF} {settings.get('LD_PRELOAD', '')}".strip()
    return {name: value for name, value in settings.items() if not name.startswith("OPENBLAS_")}


def run(command):
    """Returns the JSON that the command prints. Its stderr is shown only if it fails."""
    command = [str(word) for word in command]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout)


@contextlib.contextmanager
def worker():
    """An interpreter with a warm allocator, as a function that calls "module:function" in it.

    Arguments and results are JSON. Between calls the process is stopped, because thread pools spin
    for a while after their work and would slow the next contender.
    """
    with (
        tempfile.TemporaryDirectory(prefix="fanfold-bench-", ignore_cleanup_errors=True) as cache,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "bench.worker"],
            env=_python_environment(cache),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def call(function, **arguments):
            process.send_signal(signal.SIGCONT)
            print(json.dumps([function, arguments]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                status = process.wait()  # Its output closes before it has logged why.
                log.seek(0)
                sys.exit(f"{function} exited with {status}:\n{log.read()}")
            process.send_signal(signal.SIGSTOP)
            return json.loads(answer)

        try:
            yield call
        finally:
            process.kill()


def call_once(function, **arguments):
    with worker() as call:
        return call(function, **arguments)
