"""The client of Fanfold, a tensor runtime behind one gRPC port.

    client = fanfold.connect("127.0.0.1:50051")
    dx, ds = client.grad("mul", x, s, upstream=g)
    mean = client.join("job", rank=0, world_size=4).all_reduce(dx, op="mean")

`fanfold.torch`, which is imported separately, serves PyTorch's autograd and torch.distributed.
"""

from fanfold._binding import Outputs
from fanfold._client import Client, connect
from fanfold._errors import Error
from fanfold._operands import Handle
from fanfold._program import Program
from fanfold._reports import Checkpoint, JobInfo, Plan, ServerInfo
from fanfold._rounds.job import Job
from fanfold._rounds.optimizers import SGD, Adam
from fanfold._value import Value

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
