"""A float32 all-reduce among 4 worker processes, beside Gloo."""

from bench.checks import run_suite
from bench.rounds import limited_links, one_host

CHECKS = {"large": one_host.LARGE, "small": one_host.SMALL, "links": limited_links.SCALING}

if __name__ == "__main__":
    run_suite("rounds", __doc__, CHECKS, seconds=1.5)
