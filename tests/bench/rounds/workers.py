"""Four worker processes. Each contender gives the median seconds of a round on its slowest rank."""

import concurrent.futures
import dataclasses
import sys
import tempfile
import uuid

from bench import processes
from harness.server import BIN_DIR

WORLD = 4
_PYTHON = [sys.executable, "-P", "-m", "bench.rounds.rank"]


@dataclasses.dataclass
class Workers:
    size: int
    seconds: float

    # For each rank, what puts a command on its host; and the interface by which hosts talk.
    prefixes: tuple = ((),) * WORLD
    interface: str = "lo"

    def cpp(self, target, *flags):
        command = [BIN_DIR / "fanfold-load", "--workload=allreduce", "--json"]
        return self._run(*command, f"--target={target}", f"--job={uuid.uuid4().hex}", *flags)

    def python(self, target, *flags):
        return self._run(*_PYTHON, f"--target={target}", f"--job={uuid.uuid4().hex}", *flags)

    def gloo(self):
        # One thread for each worker is what torchrun sets.
        settings = ["env", "OMP_NUM_THREADS=1", f"GLOO_SOCKET_IFNAME={self.interface}"]
        with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
            return self._run(*settings, *_PYTHON, f"--job={folder}/rendezvous")

    def _run(self, *command):
        command += (f"--size={self.size}B", f"--world-size={WORLD}")
        command += (f"--duration={self.seconds:f}s", f"--warmup={self.seconds / 5:f}s")
        commands = [[*prefix, *command, f"--rank={r}"] for r, prefix in enumerate(self.prefixes)]
        with concurrent.futures.ThreadPoolExecutor(WORLD) as pool:
            return max(row["p50_us"] for row in pool.map(processes.run, commands)) / 1e6
