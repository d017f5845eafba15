"""The name of the back end of torch.distributed, and the errors that it raises."""

import re

import grpc
import torch

from fanfold._errors import Error

NAME = "fanfold"


class CollectiveError(Error, RuntimeError):
    """A failed collective. It is a RuntimeError too, which code for other back ends catches."""


class UnsupportedError(CollectiveError, NotImplementedError):
    pass


class ArgumentError(CollectiveError, ValueError):
    """A call that was refused before anything was sent. The group stays usable."""


def unsupported(what: str, offer: str) -> UnsupportedError:
    message = f'the "{NAME}" back end does not support {what}; it offers {offer}'
    return UnsupportedError(grpc.StatusCode.UNIMPLEMENTED, message)


def refused(message: str) -> ArgumentError:
    return ArgumentError(grpc.StatusCode.INVALID_ARGUMENT, message)


def require_recent_torch() -> None:
    """Older versions collect a Work written in Python while C++ still holds it, and DDP hangs."""
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 7):
        raise CollectiveError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f'the "{NAME}" back end needs PyTorch 2.7 or later, and this is {torch.__version__};'
            " upgrade, or keep another back end and use fanfold.torch.all_reduce_hook for DDP",
        )
