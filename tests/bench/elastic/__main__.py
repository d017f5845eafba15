"""Elastic jobs: the server's memory, a step beside Gloo, slow links, and workers that misbehave."""

from bench.checks import run_suite
from bench.elastic import accuracy, size, step

CHECKS = {
    "memory": size.MEMORY,
    "scaling": size.SCALING,
    "step": step.BESIDE_GLOO,
    "durable": step.DURABLE,
    "links": accuracy.SLOW_LINKS,
    "outliers": accuracy.OUTLIERS,
}

if __name__ == "__main__":
    run_suite("elastic", __doc__, CHECKS, seconds=4.5)
