"""Float32 collectives among 4 worker processes, beside Gloo."""

from bench.checks import run_suite
from bench.rounds import limited_links, one_host

CHECKS = {
    "unix": one_host.UNIX,
    "tcp": one_host.TCP,
    "tls": one_host.TLS,
    "small": one_host.SMALL,
    "reduce_scatter": one_host.sharding("reduce_scatter"),
    "all_gather": one_host.sharding("all_gather"),
    "links": limited_links.SCALING,
    "compression": limited_links.COMPRESSION,
    "far": limited_links.FAR,
}

if __name__ == "__main__":
    run_suite("rounds", __doc__, CHECKS, seconds=1.5)
