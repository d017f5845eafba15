"""The training example, and the same training in local eager PyTorch."""

import gzip
import statistics
import time
from pathlib import Path

import numpy as np

from bench import fitness, processes
from bench.checks import Check, serving
from bench.report import Target
from harness.server import BIN_DIR

# As in client/examples/train.cc.
DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, EPOCHS, LEARNING_RATE = 256, 4, 0.004


def _read(part):
    images = gzip.decompress((DATA / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DATA / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784),
        np.frombuffer(labels, np.uint8, offset=8).astype(np.int64),
    )


def train_locally():
    """As in the example, a step starts from a batch of bytes and ends with the loss as a number."""
    import torch
    from torch import nn

    torch.set_num_threads(processes.threads())
    fitness.check_torch(processes.threads())
    torch.manual_seed(0)
    # Adam's moments decay into denormals for pixels that are nearly always blank.
    torch.set_flush_denormal(True)
    images, labels = map(torch.tensor, _read("train"))
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps, times = len(labels) // BATCH, []
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH)[:steps]:
            x, y = images[rows], labels[rows]
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - len(times) / EPOCHS / steps)
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.float().mul_(1 / 255)), y)
            loss.backward()
            optimizer.step()
            loss.item()
            times.append(time.perf_counter() - start)
    images, labels = map(torch.tensor, _read("t10k"))
    return {
        "median_step_us": 1e6 * statistics.median(times),
        "test_accuracy": (model(images / 255).argmax(1) == labels).double().mean().item(),
    }


def _step(_options):
    example = [BIN_DIR / "fanfold-example-train", "--epochs", EPOCHS, "--json"]
    with serving() as server:
        tcp, unix = (processes.run([*example, target]) for target in (server.tcp, server.unix))
    local = processes.call_once(f"{__name__}:train_locally")
    return {
        "step, Fanfold over TCP: us": tcp["median_step_us"],
        "step, Fanfold over unix: us": unix["median_step_us"],
        "step, local PyTorch: us": local["median_step_us"],
        "test accuracy, Fanfold: %": 100 * tcp["test_accuracy"],
        "test accuracy, local PyTorch: %": 100 * local["test_accuracy"],
    }


STEP = Check(
    _step,
    lambda tcp, _unix, local, accuracy, _local_accuracy: [
        Target("step over TCP: time over local PyTorch's", tcp / local, "<=", 1),
        Target("test accuracy, %", accuracy, ">=", 85),
    ],
)
