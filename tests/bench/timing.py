"""The one statistic that every contender is given."""

import statistics
import time


def median_seconds(function, seconds):
    """The median time of single calls over about `seconds`, after a fifth of that as warm-up."""
    function()  # It may compile.
    _time_calls(function, seconds / 5, at_least=2)
    return statistics.median(_time_calls(function, seconds, at_least=5))


def _time_calls(function, seconds, at_least):
    times = []
    end = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times
