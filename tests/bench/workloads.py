"""Workloads in the format of kernels/workloads.json, their data, and Fanfold's time on them.

A workload is a program with its inputs' dtypes and shapes. An input holds its `value`, or else
seeded uniform numbers from its `range`, which is [-1, 1] by default. In a data folder,
NAME.INPUT.bin is an input, NAME.OUTPUT.npy is what float64 gives for an output, and
NAME.OUTPUT.out is what Fanfold gave.
"""

import contextlib
import json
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


def tensor(name, shape, dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": list(shape), **more}


def node(op, inputs, outputs, **attributes):
    return {"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}


def _dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _path(folder, workload, name, suffix):
    return Path(folder, f"{workload['name']}.{name}.{suffix}")


def _generate(workload, spec):
    if "value" in spec:
        return np.full(spec["shape"], spec["value"], _dtype(spec["dtype"]))
    random = np.random.default_rng(zlib.crc32(f"{workload['name']}.{spec['name']}".encode()))
    return random.uniform(*spec.get("range", (-1, 1)), spec["shape"]).astype(_dtype(spec["dtype"]))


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
        inputs.append(array.astype(np.float64))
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


def error(folder, workload, outputs):
    """The largest error in any of the outputs, which are NumPy arrays. NaN counts as infinite."""
    errors = []
    for name, output in zip(workload["outputs"], outputs, strict=True):
        expected = np.load(_path(folder, workload, name, "npy"), mmap_mode="r").ravel()
        if output.size != expected.size:
            return np.inf
        difference = output.ravel().astype(np.float64)
        difference -= expected
        largest = max(expected.max(), -expected.min(), np.finfo(np.float64).tiny)
        errors.append(np.abs(difference, out=difference).max() / largest)
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def load(folder):
    return json.loads(Path(folder, "workloads.json").read_text())


def time_fanfold(folder, seconds):
    """Times a data folder's workload, with no server, and exits if the result is wrong."""
    report = processes.run(
        [
            BIN_DIR / "fanfold-kernel-bench",
            f"--workloads={folder}/workloads.json",
            f"--data={folder}",
            f"--threads={processes.threads()}",
            f"--benchmark_min_time={seconds}",
            "--benchmark_format=json",
        ]
    )
    (workload,), (entry,) = load(folder), report["benchmarks"]
    name, dtype = workload["name"], dtype_of(workload)
    if entry.get("error_occurred"):
        sys.exit(f"Fanfold failed on {name}: {entry['error_message']}")
    paths = [_path(folder, workload, output, "out") for output in workload["outputs"]]
    found = error(folder, workload, [np.fromfile(path, _dtype(dtype)) for path in paths])
    for path in paths:
        path.unlink()
    if found > TOLERANCE[dtype]:
        sys.exit(f"Fanfold's result on {name} is wrong: its relative error is {found:.3g}")
    return {
        "seconds": entry["median_us"] / 1e6,
        "error": found,
        "io_bytes": entry["io_bytes"],
        "peak_bytes": entry["peak_bytes"],
    }
