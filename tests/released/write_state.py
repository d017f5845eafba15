"""Fills the server at sys.argv[1] with tensors and elastic jobs, for scripts/record-release."""

import sys

import ml_dtypes
import numpy as np

import fanfold

FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
OPTIMIZERS = {
    "sgd": fanfold.SGD(lr=0.25, momentum=0.9, nesterov=True),
    "adam": fanfold.Adam(lr=0.0625),
}
STEPS = 3

random = np.random.default_rng(0)
for namespace in ("", "team/a%"):
    with fanfold.connect(sys.argv[1], namespace=namespace) as client:
        for dtype in [*FLOATS.values(), "f8", "i1", "u1", "i4", "i8", "bool"]:
            client.put(np.dtype(dtype).name, random.uniform(0, 100, (2, 3)).astype(dtype))
        client.put('../"é', np.float32(7))
        client.put("empty", np.zeros((0, 2)))

with fanfold.connect(sys.argv[1], namespace="jobs") as client:
    for dtype_name, dtype in FLOATS.items():
        for name, optimizer in OPTIMIZERS.items():
            with client.join(f"{name}-{dtype_name}", world_size=1, min_workers=1) as job:
                job.init({"w": random.uniform(1, 2, 8).astype(dtype), "count": np.int64(0)})
                for step in range(STEPS):
                    deltas = {
                        "w": random.uniform(0.25, 0.5, 8).astype(dtype),
                        "count": np.int64(-1),
                    }
                    job.step(deltas, key=step, update=optimizer)

    # The first release stores this job's second moment in float16, where it is 0.
    with client.join("small-deltas", world_size=1, min_workers=1) as job:
        job.init({"w": np.ones(8, np.float16)})
        job.step({"w": np.full(8, 1e-3, np.float16)}, key=0, update=fanfold.Adam(lr=0.001))
