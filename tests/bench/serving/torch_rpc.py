"""PyTorch RPC between two processes on loopback, calling the built-in torch.add."""

import collections
import multiprocessing
import os
import tempfile
import time

import torch
from torch.distributed import rpc

from bench import fitness, processes
from bench.timing import median_seconds

# Left to itself, PyTorch RPC finds that its peer is on the same host, and shares memory with it.
TRANSPORTS = {"tcp": {"_transports": ["uv"], "_channels": ["basic"]}, "local": {}}

# In both processes. MKL would otherwise cap it at the physical cores.
torch.set_num_threads(processes.threads())


def _join(name, rank, folder, transport):
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/rendezvous", **TRANSPORTS[transport]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(folder, transport):
    _join("server", 1, folder, transport)
    rpc.shutdown()


def _requests_per_second(x, b, concurrency, seconds):
    pending = collections.deque()
    completed, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        pending.append(rpc.rpc_async("server", torch.add, (x, b)))
        if len(pending) == concurrency:
            pending.popleft().wait()
            completed += 1
    for future in pending:
        assert torch.equal(future.wait(), x + b)
    return completed / elapsed


def measure(transport, shapes, seconds, concurrency=None):
    """Requests a second at `concurrency`, or without it the median seconds of a lone call."""
    fitness.check_torch(processes.threads())
    x, b = (torch.rand(shape) for shape in shapes)
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        context = multiprocessing.get_context("spawn")
        server = context.Process(target=_serve, args=(folder, transport), daemon=True)
        server.start()
        _join("client", 0, folder, transport)
        if concurrency:
            _requests_per_second(x, b, concurrency, seconds / 5)
            result = _requests_per_second(x, b, concurrency, seconds)
        else:
            assert torch.equal(rpc.rpc_sync("server", torch.add, (x, b)), x + b)
            result = median_seconds(lambda: rpc.rpc_sync("server", torch.add, (x, b)), seconds)
        rpc.shutdown()
        server.join()
    return result
