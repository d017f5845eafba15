"""The first run of deep programs that no cache has seen, as the client times it.

That bounds the compile time from above: it also sends the program and runs it, on tiny tensors.
"""

import itertools
import statistics
import time

import numpy as np

import fanfold
from bench.checks import Check, serving
from bench.report import Target

NODES = [700, 7_000, 60_000]
NODES_PER_LAYER = 7


def _deep_network(nodes):
    """Residual layers that share their weights and reduce their rows, with the gradient."""
    p = fanfold.Program()
    h, w, b = p.input("x"), p.input("w"), p.input("b")
    for _ in range(nodes // NODES_PER_LAYER):
        update = p.tanh(h @ w + b)
        h = h + (update - p.mean(update * b, axes=[1], keepdims=True))
    dw, db = p.grad(p.sum(h), [w, b])
    p.output(dw=dw, db=db)
    return p


def _compile(_options):
    batch_sizes = itertools.count(2)

    def seconds(client, program):
        shapes = {"x": (next(batch_sizes), 16), "w": (16, 16), "b": (16,)}
        inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        start = time.perf_counter()
        client.run(program, inputs=inputs)
        return time.perf_counter() - start

    figures = {}
    with serving() as server, fanfold.connect(server.tcp) as client:
        for nodes in NODES:
            program = _deep_network(nodes)
            times = [seconds(client, program) for _ in range(3)]
            figures[f"first run of {nodes:,} nodes and their gradient: ms"] = (
                1e3 * statistics.median(times)
            )
    return figures


COMPILE = Check(
    _compile,
    lambda _small, middle, large: [
        Target("compile and run 7,000 nodes, ms", middle, "<", 1000),
        Target(
            "time a node, at 60,000 over at 7,000",
            (large / NODES[2]) / (middle / NODES[1]),
            "<=",
            2,
        ),
    ],
)
