"""Whole programs: a training step, Adam, matmul and compile time, beside eager PyTorch."""

from bench.checks import run_suite
from bench.training import compile_time, ops, step

CHECKS = {
    "step": step.STEP,
    "adam": ops.ADAM,
    "matmul": ops.MATMUL,
    "compile": compile_time.COMPILE,
}

if __name__ == "__main__":
    run_suite("training", __doc__, CHECKS, seconds=0.5)
