"""The client of Fanfold, a tensor runtime behind one gRPC port.

    client = fanfold.connect("127.0.0.1:50051")
    dx, ds = client.grad("mul", x, s, upstream=g)
    mean = client.join("job", rank=0, world_size=4).all_reduce(dx, op="mean")

`fanfold.torch` serves PyTorch's autograd and torch.distributed, and `fanfold.jax` serves `jax.jit`.
Each is imported separately.
"""

from fanfold._api import pickles as _pickles
from fanfold._api.binding import Outputs
from fanfold._api.client import Client, connect
from fanfold._api.job import Job
from fanfold._api.optimizers import SGD, Adam
from fanfold._api.program import Program
from fanfold._api.reports import Checkpoint, JobInfo, Plan, ServerInfo
from fanfold._api.value import Value
from fanfold._calls.operands import Handle
from fanfold._errors import Error

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "Checkpoint",
    "Client",
    "Error",
    "Handle",
    "Job",
    "JobInfo",
    "Outputs",
    "Plan",
    "Program",
    "ServerInfo",
    "Value",
    "connect",
]

_pickles.register_module_names()
