"""Real server processes on loopback."""

import collections
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN_DIR = Path(os.environ.get("FANFOLD_BIN_DIR", ROOT / "build" / "bin")).resolve()
PATIENCE = 60
SANITIZED = "ASAN_OPTIONS" in os.environ  # As scripts/sanitize sets it, for either sanitizer.


def environment(**settings):
    """This process's environment without the developer's own Fanfold settings."""
    return {k: v for k, v in os.environ.items() if not k.startswith("FANFOLD_")} | settings


def wait_until(condition):
    """Polls for a state of another process that announces itself in no other way."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@contextlib.contextmanager
def reserved_port():
    """A loopback port that the kernel gives to no other test until the block ends.

    The port refuses connections until a program listens on it. That program must set SO_REUSEADDR,
    as servers do.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _text_of(line):
    """A line of the log, or its message where it is JSON."""
    return json.loads(line)["message"] if line.startswith("{") else line


class StartError(Exception):
    """The server exited before it was ready."""

    def __init__(self, returncode, log):
        super().__init__(f"the server exited with {returncode}:\n{log}")
        self.returncode = returncode
        self.log = log


class Server:
    """A running fanfold-server.

    `tcp` and `unix` are targets, or None where it does not listen on one. `prefix` is a command
    that executes the server, such as ["prlimit", "--fsize=1000"].
    """

    def __init__(self, *flags, listen=("127.0.0.1:0",), metrics="127.0.0.1:0", env=None, prefix=()):
        command = [*prefix, BIN_DIR / "fanfold-server", *flags]
        command += [f"--listen={address}" for address in listen]
        command += [f"--metrics-listen={metrics}"] if metrics else []
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=environment(**(env or {})),
            text=True,
            errors="replace",
        )
        self._lines = []
        self._ready = False
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        if not self._settled.wait(PATIENCE):
            self.process.kill()
        if not self._ready:
            raise StartError(self.wait(), self.log)

        text = "\n".join(map(_text_of, self._lines))
        self.targets = re.findall(r"listening on (.+)$", text, re.MULTILINE)
        self.tcp = next((t for t in self.targets if not t.startswith("unix:")), None)
        self.unix = next((t for t in self.targets if t.startswith("unix:")), None)
        found = re.search(r"metrics on (\S+)$", text, re.MULTILINE)
        self.metrics_address = found and found[1]

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self._lines.append(line)
                if not self._ready and re.search(r"(^|\s)ready\b", _text_of(line)):
                    self._ready = True
                    self._settled.set()
        self._settled.set()

    @property
    def log(self):
        return "".join(self._lines)

    def wait(self):
        """Waits for the exit and the end of the log, and returns the exit status."""
        returncode = self.process.wait(PATIENCE)
        self._reader.join()
        return returncode

    def stop(self, signum=signal.SIGTERM):
        self.process.send_signal(signum)
        return self.wait()

    def kill(self):
        return self.stop(signal.SIGKILL)

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=PATIENCE) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.scrape(), re.MULTILINE)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for found, value in samples if all(w in found for w in wanted))

    def moved_bytes(self):
        """What has gone either way by "grpc", by "lane" and by "shared" memory.

        A lane counts a frame after writing it, so a client can have bytes that are not yet counted.
        """
        moved = collections.Counter()
        sample = r'^fanfold_\w+_bytes_total.*path="(grpc|lane|shared)_.* (\S+)$'
        for path, value in re.findall(sample, self.scrape(), re.MULTILINE):
            moved[path] += int(float(value))
        return moved

    def memory_bytes(self, field="VmRSS"):
        """A size from /proc/PID/status; VmHWM is the peak of VmRSS."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024

    def assert_peak_under(self, limit_bytes):
        """A sanitizer keeps memory of its own, so under one the peak says nothing."""
        if not SANITIZED:
            peak = self.memory_bytes("VmHWM")
            assert peak < limit_bytes, f"the peak was {peak >> 20} MiB"

    def count(self, folder):
        """The entries of /proc/PID/FOLDER: "fd" has the descriptors, and "task" the threads."""
        return len(os.listdir(f"/proc/{self.process.pid}/{folder}"))

    def mapped_regions(self):
        return Path(f"/proc/{self.process.pid}/maps").read_text().count("/memfd:")

    @contextlib.contextmanager
    def paused(self):
        """Stops the process, so that calls stay open for as long as the test needs."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def refusal(*flags, **options):
    """The log of a server that must not start, and must exit with an error, not by a signal."""
    try:
        Server(*flags, **options).kill()
    except StartError as error:
        assert error.returncode > 0, error
        return error.log
    raise AssertionError("the server started")
