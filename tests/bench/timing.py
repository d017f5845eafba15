"""The one statistic that every contender is given."""

import resource
import statistics
import time


def median_seconds(function, seconds):
    """The median time of single calls over about `seconds`, after a fifth of that as warm-up."""
    warm = time.perf_counter() + seconds / 5
    _settle_allocator(function)
    _time_calls(function, warm - time.perf_counter(), at_least=0)
    return statistics.median(_time_calls(function, seconds, at_least=3))


def _settle_allocator(function):
    """Calls until fresh pages stop arriving: malloc needs some calls to reuse an aligned block."""
    for _ in range(12):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        function()
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 16:
            break


def _time_calls(function, seconds, at_least):
    times = []
    end = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times
