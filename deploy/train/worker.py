"""One worker of the compose stack's elastic job, which fits a softmax classifier to Fashion-MNIST.

Stop or kill any worker, or the server, while it runs: the job goes on, and loses no step.
"""

import argparse
import gzip
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fanfold

DATA = Path("/usr/share/datasets/fashion-mnist")
INNER_STEPS, BATCH, INNER_RATE = 20, 64, 0.05


def load(part: str) -> tuple[NDArray[Any], NDArray[Any]]:
    def read(name: str, header: int) -> NDArray[Any]:
        data = gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28 * 28), read("labels-idx1", 8)


def learn(weights: NDArray[Any], images: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The weights after this worker's own steps of SGD."""
    for batch in np.random.default_rng().integers(len(labels), size=(INNER_STEPS, BATCH)):
        x = images[batch].astype(np.float32) / 255
        logits = x @ weights
        slopes = np.exp(logits - logits.max(axis=1, keepdims=True))
        slopes /= slopes.sum(axis=1, keepdims=True)
        slopes[np.arange(BATCH), labels[batch]] -= 1
        weights = weights - INNER_RATE / BATCH * (x.T @ slopes)
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="outer steps that this worker joins")
    parser.add_argument("--pause", type=float, default=1, help="seconds, for a real model's work")
    args = parser.parse_args()
    train, (images, labels) = load("train"), load("t10k")
    outer = fanfold.SGD(lr=0.7, momentum=0.9, nesterov=True)
    client = fanfold.connect()
    with client.join("train", world_size=16, min_workers=1, straggler_wait=5, durable=True) as job:
        job.init(np.zeros((28 * 28, 10), np.float32))
        step, weights = job.latest()
        for _ in range(args.steps):
            deltas = weights - learn(weights, *train)
            time.sleep(args.pause)
            try:
                step, weights = job.step(deltas, key=step, update=outer, compress="int8")
            except fanfold.Error as error:
                if error.code.name != "OUT_OF_RANGE":
                    raise
                step, weights = job.latest()  # The others have gone far ahead.
                continue
            accuracy = np.mean((images @ weights).argmax(axis=1) == labels)
            print(f"step {step} from ranks {job.contributors}: accuracy {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
