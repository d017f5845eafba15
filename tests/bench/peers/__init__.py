"""The frameworks that Fanfold's kernels are set beside.

A peer module has `VERSION`; `tensor(array)` and `array(tensor)`, which convert from and to NumPy;
and `spellings(workload)`, which returns callables that each compute the workload and wait for the
result. A peer's time is that of its fastest spelling that gives the right answer.
"""

import importlib

from bench import processes, workloads
from bench.timing import median_seconds

MODULES = {
    "numpy": "with_numpy",
    "tensorflow": "with_tensorflow",
    "torch": "with_torch",
    "torch.compile": "with_torch_compile",
    "jax": "with_jax",
}


def time_peer(peer, folder, seconds):
    """Returns the peer's version, and its result by workload: None where it is always wrong."""
    return processes.call(f"{__name__}:_measure", peer=peer, folder=str(folder), seconds=seconds)


def _measure(peer, folder, seconds):
    module = importlib.import_module(f"{__name__}.{MODULES[peer]}")
    results = {}
    for workload in workloads.load(folder):
        inputs = [module.tensor(array) for array in workloads.read_inputs(folder, workload)]
        right = []
        for spelling in module.spellings(workload):
            outputs = [module.array(output) for output in workloads.as_tuple(spelling(*inputs))]
            error = workloads.error(folder, workload, outputs)
            del outputs
            if error <= workloads.PEER_TOLERANCE[workloads.dtype_of(workload)]:
                time = median_seconds(lambda f=spelling, inputs=inputs: f(*inputs), seconds)
                right.append({"seconds": time, "error": error})
        results[workload["name"]] = min(right, key=lambda r: r["seconds"], default=None)
    return module.VERSION, results
