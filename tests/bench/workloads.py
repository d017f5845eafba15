"""Workloads in the format of kernels/workloads.json, their data, and Fanfold's time on them.

A workload is a program with its inputs' dtypes and shapes. An input holds its `value`, or else
seeded uniform numbers from its `range`, which is [-1, 1] by default. `constants` has the
program's plain numbers, by name. In a data folder,
NAME.INPUT.bin is an input, NAME.OUTPUT.npy is what float64 gives for an output, and
NAME.OUTPUT.out is what Fanfold gave.
"""

import contextlib
import json
import math
import sys
import tempfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from bench import formulas, processes
from harness.server import BIN_DIR

# Errors are relative to an output's largest element. Peers get room for long sums in float32.
TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
PEER_TOLERANCE = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}

# Random inputs repeat after this many elements. It is prime, so that no stride hides behind it.
PERIOD = 1_000_003

# Outputs are compared in blocks that stay in the cache.
BLOCK = 1 << 15


def _dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _path(folder, workload, name, suffix):
    return Path(folder, f"{workload['name']}.{name}.{suffix}")


def _generate(workload, spec):
    if "value" in spec:
        return np.full(spec["shape"], spec["value"], _dtype(spec["dtype"]))
    random = np.random.default_rng(zlib.crc32(f"{workload['name']}.{spec['name']}".encode()))
    period = random.uniform(*spec.get("range", (-1, 1)), min(PERIOD, math.prod(spec["shape"])))
    return np.resize(period.astype(_dtype(spec["dtype"])), spec["shape"])


@contextlib.contextmanager
def data(workload):
    """A temporary folder with the workload, its inputs, and its outputs as computed in float64."""
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        Path(folder, "workloads.json").write_text(json.dumps([workload]))
        _write_arrays(folder, workload)
        yield folder


def _write_arrays(folder, workload):
    inputs = []
    for spec in workload["inputs"]:
        array = _generate(workload, spec)
        array.tofile(_path(folder, workload, spec["name"], "bin"))
        inputs.append(array if array.dtype.kind == "i" else array.astype(np.float64, copy=False))
    outputs = as_tuple(formulas.plain(np, workload)(*inputs))
    for name, array in zip(workload["outputs"], outputs, strict=True):
        np.save(_path(folder, workload, name, "npy"), array)


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def read_inputs(folder, workload):
    return [
        np.fromfile(_path(folder, workload, spec["name"], "bin"), _dtype(spec["dtype"])).reshape(
            spec["shape"]
        )
        for spec in workload["inputs"]
    ]


def dtype_of(workload):
    """The dtype of the outputs, which is that of the first input."""
    return workload["inputs"][0]["dtype"]


def error(folder, workload, outputs, sample=False):
    """The largest error in any of the outputs, which are NumPy arrays. NaN counts as infinite.

    With `sample`, at most 16 blocks of each output are compared.
    """
    errors = []
    for name, output in zip(workload["outputs"], outputs, strict=True):
        expected = np.load(_path(folder, workload, name, "npy"), mmap_mode="r").ravel()
        if output.size != expected.size:
            return np.inf
        blocks = [slice(start, start + BLOCK) for start in range(0, output.size, BLOCK)]
        if sample:
            blocks = blocks[:: -(len(blocks) // 16 + 1)]
        expected, output = np.asarray(expected), output.ravel()
        gaps = [
            (np.abs(output[b].astype(np.float64) - expected[b]).max(), np.abs(expected[b]).max())
            for b in blocks
        ]
        gap, largest = np.max(gaps, axis=0)
        errors.append(gap / max(largest, np.finfo(np.float64).tiny))
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def load(folder):
    return json.loads(Path(folder, "workloads.json").read_text())


def run_fanfold(folder, seconds, threads, *flags):
    """fanfold-kernel-bench's figures for the folder's workload."""
    report = processes.run(
        [
            BIN_DIR / "fanfold-kernel-bench",
            f"--workloads={folder}/workloads.json",
            f"--threads={threads}",
            f"--benchmark_min_time={seconds}",
            "--benchmark_format=json",
            *flags,
        ]
    )
    (entry,) = report["benchmarks"]
    return entry


def write_outputs(folder, workload, arrays):
    for name, array in arrays.items():
        array.tofile(_path(folder, workload, name, "out"))


def check_outputs(folder):
    """Returns the error of the outputs that Fanfold left in a folder. Exits if they are wrong."""
    (workload,) = load(folder)
    name, dtype = workload["name"], dtype_of(workload)
    paths = [_path(folder, workload, output, "out") for output in workload["outputs"]]
    found = error(folder, workload, [np.memmap(path, _dtype(dtype), "r") for path in paths])
    for path in paths:
        path.unlink()
    if found > TOLERANCE[dtype]:
        sys.exit(f"Fanfold's result on {name} is wrong: its relative error is {found:.3g}")
    return found


def time_fanfold(folder, seconds):
    """Times a data folder's workload, with no server, and exits if the result is wrong."""
    entry = run_fanfold(folder, seconds, processes.threads(), f"--data={folder}")
    return {
        "seconds": entry["median_us"] / 1e6,
        "error": check_outputs(folder),
        "io_bytes": entry["io_bytes"],
        "peak_bytes": entry["peak_bytes"],
    }
