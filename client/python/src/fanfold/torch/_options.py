"""The options of one call of a process group, from any of the forms that PyTorch has for them."""

import datetime
import math
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from fanfold.torch._backend import refused, unsupported

_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "product",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
    "PREMUL_SUM": "sum",
}


_OP_TYPES = dist.ReduceOp, dist.ReduceOp.RedOpType
_OP_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


@dataclass(slots=True)
class Options:
    op: str = "sum"
    weight: float | None = None  # The factor of PREMUL_SUM.
    root: int = 0
    timeout: float | None = None  # In seconds.


def to_options(given: tuple[Any, ...]) -> Options:
    """Takes an object such as AllreduceOptions, or a root, an op and a timeout by themselves."""
    options = Options()
    for value in given:
        if type(value) in _OP_TYPES:
            _take_op(options, value)
        elif isinstance(value, int):
            options.root = value
        elif value is not None:
            timeout = value if isinstance(value, datetime.timedelta) else value.timeout
            seconds = timeout.total_seconds()
            options.timeout = seconds if seconds > 0 else None  # Unset is -1 ms.
            options.root = getattr(value, "rootRank", options.root)
            if (op := getattr(value, "reduceOp", None)) is not None:
                _take_op(options, op)
    return options


def _take_op(options: Options, op: Any) -> None:
    name = _OP_NAMES.get(getattr(op, "op", op).value)  # Asking the op itself is slow.
    if name not in _OPS:
        raise unsupported(f"ReduceOp.{name}", ", ".join(_OPS))
    options.op = _OPS[name]
    if name == "PREMUL_SUM":
        factor = op.__getstate__()[1] if hasattr(op, "op") else None
        if factor is None or not 0 <= float(factor) < math.inf:
            raise refused(
                f"PREMUL_SUM needs a factor that is finite and not negative, not {factor}"
            )
        options.weight = float(factor)
