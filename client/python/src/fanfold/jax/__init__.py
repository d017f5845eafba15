"""Fanfold in JAX: an all-reduce that works under `jit`.

grads = fanfold.jax.all_reduce(job, grads, op="mean")
"""

from fanfold.jax._all_reduce import all_reduce

__all__ = ["all_reduce"]
