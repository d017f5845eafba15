"""An all-reduce of a pytree, as an ordered effect of the computation that it is in."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from fanfold._api.job import Job
from fanfold._rounds.trees import LONE, flatten


def all_reduce(
    job: Job,
    tree: Any,
    op: str = "sum",
    *,
    weight: Any = None,
    key: Any = None,
    compress: str | None = None,
    feedback: bool | str = True,
    timeout: float | None = None,
) -> Any:
    """`job.all_reduce` of a pytree, with JAX arrays as the result's leaves.

    Under `jit`, `scan` and `cond`, the calls of one thread run in the order written, even those
    whose results are not used. `weight` and `key` may be traced. A failure is then JAX's own error,
    with the round's message, and may be raised only when a result is used. It cannot be
    differentiated or put under `vmap`.
    """
    leaves, structure = flatten(jax.tree.map(jnp.asarray, tree), keep_lists=True)
    names = list(leaves)
    # Numbers that are not traced stay out of JAX, which would narrow them to 32 bits.
    numbers = {"weight": weight, "key": key}
    traced = {
        name: numbers.pop(name) for name in [*numbers] if isinstance(numbers[name], jax.core.Tracer)
    }

    def run(values: Sequence[Any], traced: dict[str, Any]) -> list[Any]:
        arrays = dict(zip(names, map(np.asarray, values), strict=True))
        results = job.all_reduce(
            arrays.get(LONE, arrays),
            op,
            compress=compress,
            feedback=feedback,
            timeout=timeout,
            **numbers,
            **traced,
        )
        return [results] if LONE in arrays else list(results.values())

    shapes = jax.eval_shape(list, list(leaves.values()))
    results = io_callback(run, shapes, list(leaves.values()), traced, ordered=True)
    return structure.build(dict(zip(names, results, strict=True)))
