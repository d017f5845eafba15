"""Training steps, sparse updates, Adam, matmul and compile time, beside eager PyTorch."""

from bench.checks import run_suite
from bench.training import compile_time, gpt2, ops, sparse, step

CHECKS = {
    "step": step.STEP,
    "gpt2": gpt2.GPT2,
    "sparse": sparse.SPARSE,
    "adam": ops.ADAM,
    "matmul": ops.MATMUL,
    "compile": compile_time.COMPILE,
}

if __name__ == "__main__":
    run_suite("training", __doc__, CHECKS, seconds=0.5)
