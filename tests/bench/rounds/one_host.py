"""The server and the workers on one host, where they share the cores."""

from bench.checks import Check, serving
from bench.report import Target
from bench.rounds.workers import Workers


def _large(options):
    workers = Workers(25 << 20, options.seconds)
    with serving() as server:
        seconds = {
            "C++, unix:": workers.cpp(server.unix),
            "Python, unix:": workers.python(server.unix),
            "Gloo": workers.gloo(),
            "C++, shared buffers": workers.cpp(server.unix, "--shared-buffers"),
            "Python, shared buffers": workers.python(server.unix, "--shared-buffers"),
            "C++, TCP": workers.cpp(server.tcp),
            "Python, TCP": workers.python(server.tcp),
        }
    return {f"25 MiB, {name.removesuffix(':')}: ms": 1e3 * value for name, value in seconds.items()}


LARGE = Check(
    _large,
    lambda cpp, python, gloo, cpp_shared, python_shared, cpp_tcp, python_tcp: [
        Target("25 MiB, C++, unix: speed over Gloo's", gloo / cpp, ">=", 2),
        Target("25 MiB, Python, unix: speed over Gloo's", gloo / python, ">=", 2),
        Target("25 MiB, C++, shared buffers: speed over Gloo's", gloo / cpp_shared, ">=", 2),
        Target("25 MiB, Python, shared buffers: speed over Gloo's", gloo / python_shared, ">=", 2),
        Target("25 MiB, C++, TCP: speed over Gloo's", gloo / cpp_tcp, ">=", 0.5),
        Target("25 MiB, Python, TCP: speed over Gloo's", gloo / python_tcp, ">=", 0.25),
    ],
)


def _small(options):
    workers = Workers(4 << 10, options.seconds)
    with serving() as server:
        return {
            "4 KiB, C++, TCP: us": 1e6 * workers.cpp(server.tcp),
            "4 KiB, Python, TCP: us": 1e6 * workers.python(server.tcp),
            "4 KiB, Gloo: us": 1e6 * workers.gloo(),
        }


SMALL = Check(
    _small,
    lambda cpp, python, gloo: [
        Target("4 KiB, C++, TCP: speed over Gloo's", gloo / cpp, ">=", 2),
        Target("4 KiB, Python, TCP: speed over Gloo's", gloo / python, ">=", 2),
    ],
)
