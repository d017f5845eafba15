"""Runs the scenarios in waves, and watches what the server holds between them."""

import itertools
import os
import statistics
import tempfile
import time

import numpy as np

import fanfold
from harness.rounds import MIB, begin
from harness.server import PATIENCE, Server, wait_until
from soak import faults, hogs, load

SCENARIOS = load.SCENARIOS + faults.SCENARIOS + hogs.SCENARIOS

# How far each level's median may rise from the middle third of a soak to the last. In the first
# third the plan cache fills.
MOST_GROWTH = {"uncounted_mib": 8, "descriptors": 2, "threads": 1}

MEMORY_LIMIT_MIB = 256
MOST_OVERHEAD_MIB = 150  # How far the peak of the resident set may pass the limit.

HOLDINGS = ["memory_bytes", "resident_tensors", "shared_regions", "jobs", "workers", "queue_depth"]


def levels(server):
    # The pool's idle buffers come and go as others need their room. Pages of clients' regions are
    # the clients'.
    counted = sum(server.metric(f"fanfold_{name}_bytes") for name in ("memory", "pooled"))
    return {
        "uncounted_mib": (server.memory_bytes("RssAnon") - counted) / MIB,
        "descriptors": server.count("fd"),
        "threads": server.count("task"),
        "peak_mib": server.memory_bytes("VmHWM") / MIB,
    }


def medians(samples, level):
    """A level's median in each third of the samples."""
    return [statistics.median(part) for part in np.array_split([s[level] for s in samples], 3)]


def grown(samples):
    """The levels that did not stay flat."""
    thirds = {level: medians(samples, level) for level in MOST_GROWTH}
    return [level for level, (_, was, now) in thirds.items() if now - was > MOST_GROWTH[level]]


def cpu_seconds(server):
    return sum(os.times()[:4]) + server.cpu_seconds()


def fill_pool(server):
    """The pool keeps idle buffers up to the limit, which the waves would approach only slowly."""
    with fanfold.connect(server.tcp) as client:
        block = np.ones(MIB // 4, "u1")
        for handle in [client.put(str(i), block) for i in range(4 * (MEMORY_LIMIT_MIB - 1))]:
            client.delete(handle)


def waves(seconds, cores, seed):
    """Yields the server's levels after each wave, in which every scenario runs at once.

    Raises at a wrong answer, a refusal of a client that behaves, or too much resident memory; or if
    the server holds anything once the clients have gone.
    """
    with tempfile.TemporaryDirectory(prefix="fanfold-") as folder:
        flags = [
            "--device=cpu",
            f"--memory-limit={MEMORY_LIMIT_MIB}MiB",
            f"--state-dir={folder}/state",
            "--checkpoint-interval=5s",
        ]
        prefix = ["prlimit", f"--nofile={hogs.DESCRIPTOR_LIMIT}"]
        server = Server(*flags, listen=["127.0.0.1:0", f"unix:{folder}/socket"], prefix=prefix)
        try:
            descriptors = levels(server)["descriptors"]
            fill_pool(server)
            stage = load.Stage(server)
            start, spent = time.monotonic(), cpu_seconds(server)
            for wave in itertools.count():
                randoms = np.random.default_rng([seed, wave]).spawn(len(SCENARIOS))
                calls = zip(SCENARIOS, randoms, strict=True)
                for future in [begin(scenario, stage, random) for scenario, random in calls]:
                    future.result(2 * PATIENCE)
                server.assert_peak_under((MEMORY_LIMIT_MIB + MOST_OVERHEAD_MIB) * MIB)
                due = start + (cpu_seconds(server) - spent) / cores
                time.sleep(max(0, due - time.monotonic()))
                yield levels(server)
                if time.monotonic() - start >= seconds:
                    break
            stage.close()
            wait_until(lambda: not any(server.metric(f"fanfold_{name}") for name in HOLDINGS))
            wait_until(lambda: levels(server)["descriptors"] <= descriptors)
            assert server.stop() == 0
        except Exception as error:
            error.add_note(f"The server's log ends:\n{server.log[-4000:]}")
            raise
        finally:
            server.kill()
