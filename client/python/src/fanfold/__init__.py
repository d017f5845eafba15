"""The client of Fanfold, a tensor runtime behind one gRPC port.

    client = fanfold.connect("127.0.0.1:50051")
    dx, ds = client.grad("mul", x, s, upstream=g)

`fanfold.torch`, which is imported separately, connects programs to PyTorch's autograd.
"""

from fanfold._binding import Outputs
from fanfold._client import Client, connect
from fanfold._errors import Error
from fanfold._operands import Handle
from fanfold._program import Program
from fanfold._reports import Checkpoint, Plan, ServerInfo
from fanfold._value import Value

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Client",
    "Error",
    "Handle",
    "Outputs",
    "Plan",
    "Program",
    "ServerInfo",
    "Value",
    "connect",
]
