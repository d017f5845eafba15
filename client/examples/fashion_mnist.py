"""Fashion-MNIST from its gzipped IDX files, and a small classifier for it."""

import gzip
import math
import zlib
from pathlib import Path

import torch
from torch import nn

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def _read(path: Path, item_shape: tuple[int, ...]) -> torch.Tensor:
    try:
        data = bytearray(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, zlib.error) as error:
        advice = "install Debian's dataset-fashion-mnist, or pass --data DIR"
        raise SystemExit(f"cannot read {path} ({error}); {advice}") from None
    header = 8 + 4 * len(item_shape)
    count = int.from_bytes(data[4:8], "big")
    if not count or len(data) != header + count * math.prod(item_shape):
        raise SystemExit(f"{path} is damaged, or is not Fashion-MNIST")
    return torch.frombuffer(data, dtype=torch.uint8, offset=header).view(count, *item_shape)


def load(directory: Path, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The uint8 images and the labels of "train" or "t10k"."""
    images = _read(directory / f"{part}-images-idx3-ubyte.gz", (28, 28))
    return images, _read(directory / f"{part}-labels-idx1-ubyte.gz", ()).long()


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(28 * 28, 128), nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.hidden(images.flatten(1) / 255).relu())
        return logits


def accuracy(model: nn.Module, directory: Path) -> float:
    images, labels = load(directory, "t10k")
    with torch.no_grad():
        return float((model(images).argmax(1) == labels).float().mean())
