"""Each worker and each server on a host of its own, with links so slow that they are the limit."""

import contextlib
import sys

from bench.checks import Check
from bench.report import Target
from bench.rounds.workers import WORLD, Workers
from harness.network import INTERFACE, Network, NotPermitted
from harness.server import Server

MEGABITS, SIZE = 500, 32 << 20
SERVERS = (1, 2, 4)

# One worker's tensor crossing one link, with no headers.
CROSSING_MS = SIZE * 8 / MEGABITS / 1e3


def _measure(options):
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(Network(MEGABITS))
        except NotPermitted as error:
            sys.exit(
                f"The links check needs network namespaces ({error}); try --checks large,small"
            )
        targets = []
        for host in [network.add_host() for _ in range(max(SERVERS))]:
            server = Server("--insecure", listen=[f"{host.address}:0"], prefix=host.prefix)
            stack.callback(server.kill)
            targets.append(server.tcp)
        prefixes = tuple(network.add_host().prefix for _ in range(WORLD))
        workers = Workers(SIZE, options.seconds, prefixes, INTERFACE)
        seconds = {
            f"C++, {k} server(s)": workers.cpp(",".join(targets[:k]), "--rounds=3") for k in SERVERS
        }
        seconds["Python, 4 servers"] = workers.python(",".join(targets))
        seconds["Gloo"] = workers.gloo()
    return {f"32 MiB at {MEGABITS} Mbit/s, {name}: ms": 1e3 * s for name, s in seconds.items()}


def _targets(*times):
    *cpp, python, gloo = times

    # Each of k servers carries WORLD / k tensors each way. The quarter is room for headers, which
    # take 5%, acknowledgements, and filling the pipeline.
    scaling = [
        Target(f"links, {k} server(s): time over the arithmetic's", ms / ideal, "<=", 1.25)
        for k, ms in zip(SERVERS, cpp, strict=True)
        for ideal in [CROSSING_MS * WORLD / k]
    ]
    return [
        *scaling,
        Target("links, C++, 4 servers: speed over Gloo's", gloo / cpp[-1], ">=", 1.3),
        Target("links, Python, 4 servers: speed over Gloo's", gloo / python, ">=", 1.3),
    ]


SCALING = Check(_measure, _targets)
