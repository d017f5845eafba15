"""What bench.gpu times, at sizes far past a GPU's L2 cache."""

import json
from pathlib import Path

from bench import model_kernels
from bench.resize import enlarged
from bench.specs import node, tensor


def broadcasts(scale=8):
    """The 16 workloads. At 8, the smallest has inputs of 128 MiB, and most have 256 MiB or more."""
    listed = json.loads((Path(__file__).parent / "kernels/workloads.json").read_text())
    return [enlarged(workload, scale) for workload in listed]


def row_kernels(rows=65536, width=1024):
    return [
        model_kernels.workload(kernel, rows, width, grad)
        for kernel in model_kernels.KERNELS
        for grad in (False, True)
    ]


def half_products(side=4096):
    """A square product, a linear layer, and a batch of attention's."""
    cases = [
        ("square", [side, side], [side, side], {}),
        ("linear", [4 * side, side // 4], [side, side // 4], {"transpose_b": True}),
        ("batched", [side // 32, side // 4, 64], [side // 32, 64, side // 4], {}),
    ]
    return [
        {
            "name": f"matmul_{name}_{dtype}",
            "inputs": [tensor("a", a, dtype), tensor("b", b, dtype)],
            "nodes": [node("matmul", ["a", "b"], ["y"], **transposes)],
            "outputs": ["y"],
        }
        for name, a, b, transposes in cases
        for dtype in ("float16", "bfloat16")
    ]


def sparse_updates(rows=1 << 21, updated=4096, width=64):
    """Adds rows into a resident table in place. That table is its result."""
    inputs = [
        tensor("table", [rows, width], resident=True),
        tensor("ids", [updated, 1], "int64", range=[0, rows]),
        tensor("rows", [updated, width]),
    ]
    nodes = [
        node("scatter_nd_add", ["table", "ids", "rows"], ["sum"]),
        node("assign", ["table", "sum"], ["assigned"]),
    ]
    return [{"name": "add_rows", "inputs": inputs, "nodes": nodes, "outputs": []}]
