"""jax.jit, on arrays that are already on its CPU device."""

import jax
import numpy as np

from bench import fitness, formulas

VERSION = jax.__version__
jax.config.update("jax_enable_x64", True)
fitness.check_jax()

tensor = jax.numpy.array
array = np.asarray


def spellings(workload):
    compiled = jax.jit(formulas.plain(jax.numpy, workload))
    return [lambda *inputs: jax.block_until_ready(compiled(*inputs))]
