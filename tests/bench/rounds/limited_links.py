"""Each worker and each server on a host of its own, with links so slow that they are the limit.

A round takes so long here that each contender runs a few, whatever --seconds says.
"""

import contextlib
import sys

from bench.checks import Check, carried_by
from bench.report import Target
from bench.rounds.workers import WORLD, Workers, median_round
from harness.compression import encoded_size
from harness.network import INTERFACE, Network, NotPermitted

MEGABITS, SIZE, ROUNDS = 500, 32 << 20, 5
SERVERS = (1, 2, 4)
FAR_SIZE, ROUND_TRIP_MS = 256 << 20, 100


def _crossing_ms(size):
    """One worker's tensor crossing one link, with no headers."""
    return size * 8 / MEGABITS / 1e3


@contextlib.contextmanager
def permitted_network():
    try:
        with Network() as network:
            yield network
    except NotPermitted as error:
        sys.exit(f"This check needs network namespaces ({error}); leave it out with --checks")


def _on_lanes(servers, size, rounds, compress=None):
    tensor_bytes = encoded_size(compress, size // 4) if compress else size
    return carried_by("lane", *servers, expected_bytes=2 * WORLD * rounds * tensor_bytes)


def _target(servers):
    return ",".join(server.tcp for server in servers)


def _cpp(workers, servers, rounds=ROUNDS, compress=None):
    flags = [f"--rounds={rounds}", "--warmup=0s", *[f"--compress={compress}"] * bool(compress)]
    with _on_lanes(servers, SIZE, rounds, compress):
        return workers.cpp(_target(servers), *flags)


def _python(workers, servers, compress=None):
    """torch.distributed.all_reduce has no way to ask for compression."""
    plan = {"environment": {"FANFOLD_TARGET": _target(servers)}, "compress": compress}
    with _on_lanes(servers, SIZE, ROUNDS, compress):
        return median_round(workers.python("job" if compress else "fanfold", rounds=ROUNDS, **plan))


@contextlib.contextmanager
def _equal_links(server_count):
    with permitted_network() as network:
        servers = [network.add_server(megabits=MEGABITS) for _ in range(server_count)]
        prefixes = [network.add_host(MEGABITS).prefix for _ in range(WORLD)]
        with Workers(SIZE, prefixes, INTERFACE) as workers:
            yield workers, servers


def _scaling(_options):
    with _equal_links(max(SERVERS)) as (workers, servers):
        seconds = {f"C++, {k} server(s)": _cpp(workers, servers[:k], rounds=3) for k in SERVERS}
        seconds["Python, 4 servers"] = _python(workers, servers)
        seconds["Gloo"] = median_round(workers.python("gloo", rounds=ROUNDS))
    return {f"32 MiB at {MEGABITS} Mbit/s, {name}: ms": 1e3 * s for name, s in seconds.items()}


def _scaling_targets(*times):
    *cpp, python, gloo = times

    # Each of k servers carries WORLD / k tensors each way. The quarter is room for headers, which
    # take 5%, acknowledgements, and filling the pipeline.
    scaling = [
        Target(f"links, {k} server(s): time over the arithmetic's", ms / ideal, "<=", 1.25)
        for k, ms in zip(SERVERS, cpp, strict=True)
        for ideal in [_crossing_ms(SIZE) * WORLD / k]
    ]
    return [
        *scaling,
        Target("links, C++, 4 servers: speed over Gloo's", gloo / cpp[-1], ">=", 1.3),
        Target("links, Python, 4 servers: speed over Gloo's", gloo / python, ">=", 1.3),
    ]


SCALING = Check(_scaling, _scaling_targets)


def _compression(_options):
    """Gloo's tensors are float16 already, so its time leaves out the casts that training needs."""
    with _equal_links(1) as (workers, servers):
        seconds = {}
        for dtype, compress in [("float32", "int8"), ("float16", "int4")]:
            gloo = workers.python("gloo", rounds=ROUNDS, dtype=dtype)
            seconds[f"Gloo on {dtype}"] = median_round(gloo)
            seconds[f"C++, {compress}"] = _cpp(workers, servers, compress=compress)
            seconds[f"Job.all_reduce, {compress}"] = _python(workers, servers, compress)
    title = f"8M values at {MEGABITS} Mbit/s, 1 server"
    return {f"{title}, {name}: ms": 1e3 * s for name, s in seconds.items()}


COMPRESSION = Check(
    _compression,
    lambda gloo, cpp_int8, python_int8, _gloo_float16, cpp_int4, python_int4: [
        Target("int8, C++: speed over Gloo's on float32", gloo / cpp_int8, ">=", 1.25),
        Target("int8, Python: speed over Gloo's on float32", gloo / python_int8, ">=", 1.25),
        Target("int4, C++: speed over Gloo's on float32", gloo / cpp_int4, ">=", 2.2),
        Target("int4, Python: speed over Gloo's on float32", gloo / python_int4, ">=", 2.2),
    ],
)


def _far(_options):
    """One worker is far away, and only its link is limited. A job's first round finds the link."""

    def first_and_later(ranks):
        return max(times[0] for times in ranks), median_round(times[1:] for times in ranks)

    with permitted_network() as network:
        servers = [network.add_server()]
        hosts = [network.add_host(MEGABITS, ROUND_TRIP_MS)]
        hosts += [network.add_host() for _ in range(WORLD - 1)]
        target = _target(servers)
        bare = network.probe(hosts[0], seconds=6)
        with Workers(FAR_SIZE, [host.prefix for host in hosts], INTERFACE) as workers:
            with _on_lanes(servers, FAR_SIZE, rounds=4):
                # fanfold-load reports no single round, and any warm-up has at least one.
                first = workers.cpp(target, "--rounds=1", "--warmup=0s")
                cpp = first, workers.cpp(target, "--rounds=2", "--warmup=50ms")
            with _on_lanes(servers, FAR_SIZE, rounds=3):
                python = workers.python("fanfold", rounds=3, environment={"FANFOLD_TARGET": target})
            gloo = workers.python("gloo", rounds=2)
    seconds = {"C++": cpp, "Python": first_and_later(python), "Gloo": first_and_later(gloo)}
    figures = {
        "far link, bare TCP: round trip ms": bare["round_trip_ms"],
        "far link, bare TCP: Mbit/s each way": bare["megabits"],
    }
    return figures | {
        f"256 MiB at {MEGABITS} Mbit/s and {ROUND_TRIP_MS} ms, {name}, {which}: ms": 1e3 * value
        for name, pair in seconds.items()
        for which, value in zip(["first round", "later rounds"], pair, strict=True)
    }


def _far_targets(round_trip_ms, megabits, *times):
    names = ["C++, first round", "C++, later", "Python, first round", "Python, later"]
    shares = [
        Target(f"far, {name}: share of the link", _crossing_ms(FAR_SIZE) / ms, ">=", 0.8)
        for name, ms in zip(names, times[: len(names)], strict=True)
    ]
    # These two check the simulation. Headers take 5% of the link.
    return [
        Target("far, bare TCP: round trip ms", round_trip_ms, ">=", ROUND_TRIP_MS),
        Target("far, bare TCP: share of the link", megabits / MEGABITS, ">=", 0.9),
        *shares,
    ]


FAR = Check(_far, _far_targets)
