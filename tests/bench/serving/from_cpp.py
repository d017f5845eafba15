"""The checks that fanfold-load drives. It verifies every result, and fails on a wrong one."""

import subprocess

from bench import processes
from bench.checks import Check, serving
from bench.report import Target
from harness.server import BIN_DIR

MIB = 1 << 20
SMALL_BYTES = (8 * 8 + 8) * 4
TRANSFER_BYTES = 64 * MIB
LIMIT_MIB, ALLOWANCE_MIB = 256, 150

# Client and server share the cores, so ten times the load can be offered only where a request costs
# far less to send than to serve. This one is 8 KiB in, a million powers, and 4 MiB out.
COSTLY = ["--op=pow", "--input=1024,1", "--input=1024"]


def _load(target, seconds, *flags):
    times = [f"--duration={seconds:f}s", f"--warmup={seconds / 5:f}s"]
    return processes.run([BIN_DIR / "fanfold-load", f"--target={target}", "--json", *times, *flags])


def _bare_seconds(size, seconds):
    program = BIN_DIR / "fanfold-bare-grpc"
    with subprocess.Popen([program, "serve", str(size)], stdout=subprocess.PIPE) as server:
        try:
            return processes.run([program, "call", size, int(server.stdout.readline()), seconds])
        finally:
            server.kill()


def _throughput(options):
    def small(server, *flags):
        return _load(server.tcp, options.seconds, "--workload=small", "--concurrency=64", *flags)

    def torch_rpc(transport):
        settings = {"shapes": [[8, 8], [8]], "seconds": options.seconds, "concurrency": 64}
        return processes.call_once(
            "bench.serving.torch_rpc:measure", transport=transport, **settings
        )

    with serving() as server:
        batched = small(server)
    with serving("--max-batch-size=1") as server:
        unbatched, unpacked = small(server), small(server, "--no-packing")
    return {
        "small, 64 in flight: requests/s": batched["requests_per_second"],
        "small, 64 in flight: mean batch size": batched["mean_batch_size"],
        "small, 64 in flight: p99 us": batched["p99_us"],
        "small, --max-batch-size 1: requests/s": unbatched["requests_per_second"],
        "small, that and one call a message: requests/s": unpacked["requests_per_second"],
        "small, PyTorch RPC at its best: requests/s": max(map(torch_rpc, ["tcp", "local"])),
    }


THROUGHPUT = Check(
    _throughput,
    lambda batched, _size, _p99, unbatched, unpacked, torch_rpc: [
        Target("small: requests/s over PyTorch RPC's", batched / torch_rpc, ">=", 20),
        Target("small: batching on over off", batched / unbatched, ">=", 1),
        Target("small: batching and packing on over off", batched / unpacked, ">=", 1),
    ],
)


def _latency(options):
    with serving() as server:
        lone = _load(server.tcp, options.seconds, "--workload=small")
    return {
        "small, alone: p50 us": lone["p50_us"],
        "bare gRPC echo: p50 us": 1e6 * _bare_seconds(SMALL_BYTES, options.seconds),
    }


LATENCY = Check(
    _latency,
    lambda ours, bare: [Target("small, alone: time over the echo's", ours / bare, "<=", 1.3)],
)


def _transfer(options):
    with serving() as server:
        ours = _load(server.tcp, options.seconds, "--workload=transfer")["p50_us"] / 1e6
    bare = _bare_seconds(TRANSFER_BYTES, options.seconds)
    return {
        "64 MiB there and back, with an add: GB/s": 2 * TRANSFER_BYTES / ours / 1e9,
        "64 MiB there and back, bare gRPC: GB/s": 2 * TRANSFER_BYTES / bare / 1e9,
    }


TRANSFER = Check(
    _transfer,
    lambda ours, bare: [Target("64 MiB: speed over bare gRPC's", ours / bare, ">=", 0.85)],
)


def _overload(options):
    with serving(f"--memory-limit={LIMIT_MIB}MiB") as server:
        capacity = _load(server.tcp, options.seconds, *COSTLY, "--concurrency=4")
        capacity = capacity["requests_per_second"]
        flood = _load(server.tcp, 2 * options.seconds, *COSTLY, f"--rate={10 * capacity}")
        peak = server.memory_bytes("VmHWM") / MIB
    sent = flood["requests"] + flood["errors"]
    # Uploads cannot be sent at ten times their rate, so twice the limit is kept in flight instead.
    with serving(f"--memory-limit={LIMIT_MIB}MiB") as server:
        flags = ["--workload=large", "--concurrency=8", "--connections=4"]
        uploads = _load(server.tcp, options.seconds, *flags)
        upload_peak = server.memory_bytes("VmHWM") / MIB
    return {
        "overload: capacity, requests/s": capacity,
        "overload: sent, requests/s": sent / (2 * options.seconds),
        "overload: served, requests/s": flood["requests_per_second"],
        f"overload: peak resident MiB, with a limit of {LIMIT_MIB}": peak,
        "uploads of twice the limit: served, requests/s": uploads["requests_per_second"],
        "uploads of twice the limit: peak resident MiB": upload_peak,
        "overload and uploads: wrong results": flood["wrong"] + uploads["wrong"],
    }


OVERLOAD = Check(
    _overload,
    lambda capacity, sent, _served, peak, _uploads, upload_peak, wrong: [
        Target("overload: load sent over capacity", round(sent / capacity, 1), ">=", 10),
        Target(
            "overload: peak resident MiB", max(peak, upload_peak), "<=", LIMIT_MIB + ALLOWANCE_MIB
        ),
        Target("overload: wrong results", wrong, "==", 0),
    ],
)
