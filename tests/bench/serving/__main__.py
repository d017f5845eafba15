"""The server and its clients, beside bare gRPC and PyTorch RPC, all on loopback."""

from bench.checks import run_suite
from bench.serving import from_cpp, from_python

CHECKS = {
    "throughput": from_cpp.THROUGHPUT,
    "latency": from_cpp.LATENCY,
    "transfer": from_cpp.TRANSFER,
    "python": from_python.LARGE,
    "lanes": from_python.LANES,
    "overload": from_cpp.OVERLOAD,
    "bits": from_python.BITS,
}

if __name__ == "__main__":
    run_suite("serving", __doc__, CHECKS, seconds=2)
