"""The updates that `Job.step` applies on the server."""

from dataclasses import dataclass
from typing import Any, Literal

from fanfold._calls.operands import encode_attributes
from fanfold._errors import invalid
from fanfold._protocol import field_key, pb, serialize

_SETTINGS = field_key(pb.Contribution, "optimizer_settings")


@dataclass(frozen=True)
class SGD:
    """PyTorch's SGD, as the op apply_sgd. The server keeps the momentum."""

    __module__ = "fanfold"

    lr: float = 1e-3
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Adam:
    """PyTorch's AdamW, as the op apply_adam. The server keeps the moments."""

    __module__ = "fanfold"

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    convention: Literal["pytorch", "tensorflow"] = "pytorch"


def encode_update(update: Any) -> bytes:
    """The update, as part of a serialized Contribution."""
    if not isinstance(update, SGD | Adam):
        raise invalid(f"update= takes fanfold.SGD(...) or fanfold.Adam(...), not {update!r:.80}")
    op = "apply_sgd" if isinstance(update, SGD) else "apply_adam"
    return serialize(pb.Contribution, optimizer=op) + encode_attributes(vars(update), _SETTINGS)
