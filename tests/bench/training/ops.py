"""apply_adam and matmul, the kernels alone, beside eager PyTorch's."""

from bench import contest
from bench.checks import Check
from bench.report import Target
from bench.specs import node, tensor

PARAMETERS = [16 << 20]

# The rate is high so that a missing update is far outside the tolerance.
SETTINGS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01}

ADAM_STEP = {
    "name": "adam_16M",
    "inputs": [
        tensor("w", PARAMETERS, resident=True),
        tensor("g", PARAMETERS),
        tensor("m", PARAMETERS, resident=True),
        tensor("v", PARAMETERS, resident=True, range=[0.01, 0.1]),
        tensor("step", [], "int64", resident=True, value=0),
    ],
    "nodes": [node("apply_adam", ["w", "g", "m", "v", "step"], ["updated"], **SETTINGS)],
    "outputs": ["updated"],
}


def _matmul(a, b, **transposes):
    sides = [("a", a), ("b", b)]
    words = ["x".join(map(str, s)) + "T" * (f"transpose_{side}" in transposes) for side, s in sides]
    return {
        "name": "_".join(["matmul", *words]),
        "inputs": [tensor("a", a), tensor("b", b)],
        "nodes": [node("matmul", ["a", "b"], ["y"], **transposes)],
        "outputs": ["y"],
    }


PRODUCTS = [
    _matmul([256, 784], [784, 128]),
    _matmul([256, 784], [256, 128], transpose_a=True),
    _matmul([1024, 1024], [1024, 1024]),
    _matmul([2048, 768], [3072, 768], transpose_b=True),
    _matmul([96, 256, 64], [96, 64, 256]),
    _matmul([16, 4096], [4096, 4096]),
    _matmul([1, 4096], [4096, 4096]),
]


def _beside_torch(chosen, bound):
    def measure(options):
        _, rows = contest.run(chosen, ["torch"], options.seconds)
        return {
            f"{row['name']}, {who}: ms": 1e3 * row["seconds"][who]
            for row in rows
            for who in ["fanfold", "torch"]
        }

    def targets(*times):
        return [
            Target(f"{workload['name']}: time over PyTorch's", ours / theirs, "<=", bound)
            for workload, ours, theirs in zip(chosen, times[::2], times[1::2], strict=True)
        ]

    return Check(measure, targets)


ADAM = _beside_torch([ADAM_STEP], 1)
MATMUL = _beside_torch(PRODUCTS, 1.1)
