"""The server and the workers on one host, where they share the cores.

A "Python" row calls torch.distributed, as Gloo's does, unless it names Job.all_reduce.
"""

import functools
import tempfile
from pathlib import Path

from bench.checks import Check, carried_by, serving, take_turns
from bench.processes import WARM_ALLOCATOR
from bench.report import Target
from bench.rounds.workers import Workers, median_round
from harness.certificates import Authority

LARGE_BYTES, SMALL_BYTES = 25 << 20, 4 << 10


def _target(server, path):
    return server.unix if path == "shared" else server.tcp


def _cpp(workers, server, path, *flags):
    def measure(seconds):
        times = [f"--duration={seconds:f}s", f"--warmup={seconds / 5:f}s"]
        with carried_by(path, server):
            return workers.cpp(_target(server, path), *times, *flags)

    return measure


def _python(workers, server, path, through="fanfold", settings=None, **plan):
    def measure(seconds):
        environment = {"FANFOLD_TARGET": _target(server, path)} | (settings or {})
        with carried_by(path, server):
            ranks = workers.python(through, seconds=seconds, environment=environment, **plan)
        return median_round(ranks)

    return measure


def _gloo(workers, **plan):
    return lambda seconds: median_round(workers.python("gloo", seconds=seconds, **plan))


def _in_milliseconds(title, contenders, options):
    seconds = take_turns(contenders, options.seconds)
    return {f"{title}, {name}: ms": 1e3 * value for name, value in seconds.items()}


def _unix(options):
    with serving() as server, Workers(LARGE_BYTES) as workers:
        contenders = {
            "Gloo": _gloo(workers),
            "C++": _cpp(workers, server, "shared"),
            "Python": _python(workers, server, "shared"),
            "C++, shared buffers": _cpp(workers, server, "shared", "--shared-buffers"),
            "Job.all_reduce, shared buffers": _python(
                workers, server, "shared", "job", shared_buffers=True
            ),
        }
        return _in_milliseconds("25 MiB over unix:", contenders, options)


UNIX = Check(
    _unix,
    lambda gloo, cpp, python, cpp_shared, python_shared: [
        Target("25 MiB, C++, unix: speed over Gloo's", gloo / cpp, ">=", 3),
        Target("25 MiB, Python, unix: speed over Gloo's", gloo / python, ">=", 3),
        Target("25 MiB, C++, shared buffers: speed over Gloo's", gloo / cpp_shared, ">=", 3),
        Target("25 MiB, Python, shared buffers: speed over Gloo's", gloo / python_shared, ">=", 3),
    ],
)


def _tcp(options):
    with serving() as server, serving("--lanes=off") as laneless, Workers(LARGE_BYTES) as workers:
        contenders = {
            "Gloo": _gloo(workers),
            "C++": _cpp(workers, server, "lane"),
            "Python": _python(workers, server, "lane"),
            "C++, --lanes off": _cpp(workers, laneless, "grpc"),
            "Python, --lanes off": _python(workers, laneless, "grpc"),
        }
        return _in_milliseconds("25 MiB over TCP", contenders, options)


TCP = Check(
    _tcp,
    lambda gloo, cpp, python, _cpp_chunks, _python_chunks: [
        Target("25 MiB, C++, TCP: speed over Gloo's", gloo / cpp, ">=", 1.2),
        Target("25 MiB, Python, TCP: speed over Gloo's", gloo / python, ">=", 1),
    ],
)


def _sharding(collective, options):
    with serving() as server, Workers(LARGE_BYTES, **WARM_ALLOCATOR) as workers:
        contenders = {
            "Gloo": _gloo(workers, collective=collective),
            "Python, Unix socket": _python(workers, server, "shared", collective=collective),
            "Python, TCP": _python(workers, server, "lane", collective=collective),
        }
        return _in_milliseconds(f"25 MiB, {collective}", contenders, options)


def sharding(collective):
    """One of the two collectives that FSDP is made of. 25 MiB is the size of the whole tensor."""
    return Check(
        functools.partial(_sharding, collective),
        lambda gloo, unix, _tcp: [
            Target(f"25 MiB, {collective}, unix: speed over Gloo's", gloo / unix, ">=", 1)
        ],
    )


def _tls(options):
    with tempfile.TemporaryDirectory(prefix="fanfold-bench-") as folder:
        authority = Authority(Path(folder), "ca")
        cert, key = authority.issue("server")
        with (
            serving(f"--tls-cert={cert}", f"--tls-key={key}") as server,
            Workers(LARGE_BYTES) as workers,
        ):
            trust = {"FANFOLD_TLS_CA": str(authority.cert)}
            contenders = {
                "Gloo in the clear": _gloo(workers),
                "C++": _cpp(workers, server, "lane", f"--tls-ca={authority.cert}"),
                "Python": _python(workers, server, "lane", settings=trust),
            }
            return _in_milliseconds("25 MiB under TLS", contenders, options)


TLS = Check(
    _tls,
    lambda gloo, cpp, python: [
        Target("25 MiB, C++, TLS: speed over Gloo's", gloo / cpp, ">=", 0.35),
        Target("25 MiB, Python, TLS: speed over Gloo's", gloo / python, ">=", 0.35),
    ],
)


def _small(options):
    """So small a tensor travels on the stream, and lanes that lie idle should cost it nothing."""
    with serving() as server, serving("--lanes=off") as laneless, Workers(SMALL_BYTES) as workers:
        contenders = {
            "Gloo": _gloo(workers),
            "C++": _cpp(workers, server, "grpc"),
            "C++, --lanes off": _cpp(workers, laneless, "grpc"),
            "Python": _python(workers, server, "grpc"),
            "Python, --lanes off": _python(workers, laneless, "grpc"),
            "Job.all_reduce": _python(workers, server, "grpc", "job"),
        }
        return _in_milliseconds("4 KiB over TCP", contenders, options)


SMALL = Check(
    _small,
    lambda gloo, cpp, cpp_laneless, python, python_laneless, _job: [
        Target("4 KiB, C++, TCP: speed over Gloo's", gloo / cpp, ">=", 2),
        Target("4 KiB, Python, TCP: speed over Gloo's", gloo / python, ">=", 2),
        # The tenth is room for noise.
        Target("4 KiB, C++: time over that with --lanes off", cpp / cpp_laneless, "<=", 1.1),
        Target(
            "4 KiB, Python: time over that with --lanes off", python / python_laneless, "<=", 1.1
        ),
    ],
)
