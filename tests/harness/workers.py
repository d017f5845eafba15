"""Workers of either client, as processes that a test gives one call at a time."""

import contextlib
import json
import os
import select
import subprocess
import sys

import grpc
import numpy as np

import fanfold
from harness.server import BIN_DIR, PATIENCE, ROOT, environment

COMMANDS = {
    "python": [sys.executable, "-m", "harness.line_worker"],
    "cpp": [BIN_DIR / "line_worker"],
}


def filled(value, size=1, dtype="float64"):
    """A vector that repeats a number or an array `size` times, as a worker is told of it."""
    element = np.array(value).astype(dtype)
    return {"dtype": element.dtype.name, "size": size, "element": list(element.tobytes())}


class Worker:
    """harness.line_worker describes the calls. The attributes are as of the last reply."""

    def __init__(self, language, prefix=()):
        self.language = language
        self.rank = self.contributors = self.step = None
        self.warnings = []
        self.busy = False
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [*prefix, *COMMANDS[language]],
            env=environment(PYTHONPATH=path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def begin(self, call, **arguments):
        assert not self.busy
        self.busy = True
        print(json.dumps({"call": call, **arguments}), file=self.process.stdin, flush=True)

    def result(self):
        """Each tensor's one value, or its `period` values, by name. A failure is raised here."""
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the worker is silent"
        reply = json.loads(self.process.stdout.readline())
        self.busy = False
        self.rank, self.contributors, self.step = map(reply.get, ("rank", "contributors", "step"))
        self.warnings += reply["warnings"]
        if "code" in reply:
            raise fanfold.Error(grpc.StatusCode[reply["code"]], reply["message"])
        if "files" in reply:
            return [
                (t["name"], np.fromfile(t["path"], t["dtype"]).reshape(t["shape"]))
                for t in reply["files"]
            ]
        tensors = reply.get("tensors", {})
        assert all(tensor["uniform"] for tensor in tensors.values())
        values = {n: np.frombuffer(bytes(t["element"]), t["dtype"]) for n, t in tensors.items()}
        return {n: pattern[0] if pattern.size == 1 else pattern for n, pattern in values.items()}

    def begin_collective(self, verb, tensors, folder, out=None, **options):
        """Its `result` is a list of names and arrays. `out` has arrays like those to fill."""

        def describe(name, array):
            return {"name": name, "dtype": array.dtype.name, "shape": array.shape}

        files = []
        for index, (name, array) in enumerate(tensors.items()):
            array.tofile(path := f"{folder}/input {index}")
            files.append(describe(name, array) | {"path": path})
        if out:
            options["out"] = [describe(*entry) for entry in out.items()]
        self.begin("collective", verb=verb, files=files, folder=str(folder), options=options)

    def call(self, call, **arguments):
        self.begin(call, **arguments)
        return self.result()

    def join(self, target, job, tls_ca=None, **options):
        trust = {"tls_ca": str(tls_ca)} if tls_ca else {}
        self.call("join", target=target, job=job, options={"timeout": PATIENCE} | options, **trust)
        return self

    def close(self):
        if self.busy:
            self.process.kill()
        self.process.communicate(timeout=PATIENCE)
        assert self.busy or self.process.returncode == 0


class WorkerPool:
    """Keeps processes from one test to the next, since they take longer to start than a test."""

    def __init__(self):
        self._idle = {language: [] for language in COMMANDS}

    @contextlib.contextmanager
    def lend(self, language):
        idle = self._idle[language]
        worker = idle.pop() if idle else Worker(language)
        try:
            yield worker
        finally:
            if worker.busy:
                worker.close()
            else:
                worker.call("leave")
                worker.warnings.clear()
                idle.append(worker)

    def close(self):
        for idle in self._idle.values():
            for worker in idle:
                worker.close()
