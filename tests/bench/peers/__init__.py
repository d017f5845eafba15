"""The frameworks that Fanfold's kernels are set beside.

A peer module has `VERSION`; `tensor(array)` and `array(tensor)`, which convert from and to NumPy;
and `spellings(workload)`, which returns callables that each compute the workload and wait for the
result. A peer's time is that of its fastest spelling that gives the right answer. Importing a peer
module exits if the peer is crippled.
"""

import functools
import importlib

from bench import workloads
from bench.timing import median_seconds

MODULES = {
    "numpy": "with_numpy",
    "tensorflow": "with_tensorflow",
    "torch": "with_torch",
    "torch.compile": "with_torch_compile",
    "jax": "with_jax",
}


def _module(peer):
    return importlib.import_module(f"{__name__}.{MODULES[peer]}")


def version(peer):
    return _module(peer).VERSION


def measure(peer, folder, seconds):
    """Times a data folder's workload. Returns None if no spelling is right."""
    module, (workload,) = _module(peer), workloads.load(folder)
    inputs = [module.tensor(array) for array in workloads.read_inputs(folder, workload)]
    right = []
    for spelling in module.spellings(workload):
        run = functools.partial(spelling, *inputs)
        outputs = map(module.array, workloads.as_tuple(run()))
        error = workloads.error(folder, workload, outputs, sample=True)
        del outputs
        if error <= workloads.PEER_TOLERANCE[workloads.dtype_of(workload)]:
            right.append({"seconds": median_seconds(run, seconds), "error": error})
    return min(right, key=lambda result: result["seconds"], default=None)
