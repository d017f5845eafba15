"""Worker processes, four by default, of the C++ client, the Python client or Gloo."""

import concurrent.futures
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import uuid

from bench import processes
from harness.server import BIN_DIR, environment

WORLD = 4


def median_round(ranks):
    """From the seconds of each rank's rounds: the median round on the slowest rank."""
    return max(map(statistics.median, ranks))


class Workers(contextlib.ExitStack):
    """Ranks that sum a float32 tensor of `size` bytes.

    `prefixes` has for each rank what puts a command on its host, and hosts talk by `interface`.
    The Python processes last from one contender to the next, since PyTorch takes long to import.
    They run `module`, with `settings` added to their environment.
    """

    def __init__(
        self, size, prefixes=((),) * WORLD, interface="lo", module="bench.rounds.rank", **settings
    ):
        super().__init__()
        self._size, self._prefixes, self._module = size, prefixes, module
        self._pool = self.enter_context(concurrent.futures.ThreadPoolExecutor(WORLD))
        # One thread for each worker is what torchrun sets.
        self._settings = environment(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=interface, **settings)
        self._ranks = []

    def cpp(self, target, *flags):
        """The median round on the slowest rank. fanfold-load fails on a wrong sum."""
        command = [BIN_DIR / "fanfold-load", "--workload=allreduce", "--json", *flags]
        command += [f"--target={target}", f"--job={uuid.uuid4().hex}"]
        command += [f"--size={self._size}B", f"--world-size={WORLD}"]
        commands = [[*prefix, *command, f"--rank={r}"] for r, prefix in enumerate(self._prefixes)]
        return max(row["p50_us"] for row in self._pool.map(processes.run, commands)) / 1e6

    def python(self, through, **plan):
        """The seconds of each rank's rounds. The arguments are fields of bench.rounds.rank.Plan."""
        self._ranks = self._ranks or [self._start(prefix) for prefix in self._prefixes]
        plan |= {"through": through, "world_size": len(self._ranks), "elements": self._size // 4}
        with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
            for rank, process in enumerate(self._ranks):
                line = json.dumps(plan | {"folder": folder, "rank": rank})
                print(line, file=process.stdin, flush=True)
            answers = [self._pool.submit(process.stdout.readline) for process in self._ranks]
            if not all(answer.result() for answer in concurrent.futures.as_completed(answers)):
                sys.exit(f"A Python worker failed on {plan}")
        return [json.loads(answer.result()) for answer in answers]

    def _start(self, prefix):
        command = [*prefix, sys.executable, "-P", "-m", self._module]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(
            subprocess.Popen(command, env=self._settings, text=True, **pipes)
        )
        self.callback(process.kill)
        return process
