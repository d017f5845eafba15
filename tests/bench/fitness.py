"""Checks that a peer can run at full speed. A ratio to a crippled peer would flatter Fanfold.

Each check exits with the cause. It asks the peer where the peer can tell, in the process that is
timed. Frameworks are imported only by their own checks, since a machine may have just one of them.
"""

import os
import re
import sys
from pathlib import Path

# Settings that cap threads or instruction sets, or add tracing, where no peer's API shows it.
_HARMFUL_SETTINGS = re.compile(
    r"OMP_(THREAD_LIMIT|DYNAMIC)|MKL_(.*NUM_THREADS|ENABLE_INSTRUCTIONS|CBWR|VERBOSE)"
    r"|(ONE)?DNNL?_(MAX_CPU_ISA|VERBOSE)|XLA_FLAGS|(PJRT_)?NPROC"
    r"|TF_(NUM_INT..OP_THREADS|ENABLE_ONEDNN_OPTS)|GRPC_(TRACE|POLL_STRATEGY)|TP_VERBOSE_LOGGING"
    r"|CUDA_LAUNCH_BLOCKING|PYTORCH_NO_CUDA_MEMORY_CACHING|PYTHON(TRACEMALLOC|DEVMODE)"
)


def require(condition, peer, fault):
    if not condition:
        sys.exit(f"Refusing to run against a crippled {peer}: {fault}")


def check_environment():
    for name, value in os.environ.items():
        harmful = value and _HARMFUL_SETTINGS.fullmatch(name)
        require(not harmful, "peer", f"{name} is set, and can slow it; unset that")


def vector_bits():
    """The width of this x86 processor's vectors. Elsewhere it is 0, and nothing is demanded."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        return 512
    return 256 if {"avx2", "fma"} <= flags else 0


def _require_threads(peer, found, threads):
    require(found >= threads, peer, f"it has {found} thread(s) for {threads} cores")


def _require_vectors(peer, bits, name):
    wanted = vector_bits()
    require(bits >= wanted, peer, f"it uses {name}, on a processor with {wanted}-bit vectors")


def check_numpy():
    from numpy._core._multiarray_umath import __cpu_baseline__, __cpu_dispatch__, __cpu_features__

    usable = {name for name in __cpu_baseline__ + __cpu_dispatch__ if __cpu_features__.get(name)}
    bits = 0
    if usable & {"X86_V3", "AVX2"}:  # AVX-512 alone is not enough, since `add` has no loop for it.
        bits = 512 if usable & {"X86_V4", "AVX512F"} else 256
    _require_vectors("NumPy", bits, " ".join(sorted(usable)))


def check_torch(threads):
    import torch

    _require_threads("PyTorch", torch.get_num_threads(), threads)
    capability = torch.backends.cpu.get_cpu_capability()
    bits = {"AVX512": 512, "AVX2": 256}.get(capability, 0)
    _require_vectors("PyTorch", bits, f"the instruction set {capability}")
    require(not torch.version.debug, "PyTorch", "it is a debug build")
    require(torch.backends.openmp.is_available(), "PyTorch", "it was built without OpenMP")


def check_inductor(threads):
    """Inductor tries each instruction set on a sample, and in silence takes none if all fail."""
    from torch._inductor import config, cpu_vec_isa

    isa = cpu_vec_isa.pick_vec_isa()
    require(isa, "torch.compile", "it would compile scalar code, as pick_vec_isa() is invalid")
    _require_vectors("torch.compile", isa.bit_width(), isa)
    if config.cpp.threads > 0:
        _require_threads("torch.compile", config.cpp.threads, threads)


def compile_whole(function, *inputs):
    """torch.compile for exactly these inputs. It must yield kernels, and not fall back to eager."""
    import torch
    from torch._inductor import metrics

    # Workloads share code objects, and Dynamo specializes each only a few times.
    torch.compiler.reset()
    metrics.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    compiled(*inputs)
    require(metrics.generated_kernel_count > 0, "torch.compile", "it ran eagerly, with no kernel")
    return compiled


def check_gloo():
    from torch import distributed

    check_torch(threads=1)
    level = distributed.get_debug_level()
    require(level == distributed.DebugLevel.OFF, "Gloo", "TORCH_DISTRIBUTED_DEBUG is set")


def check_jax():
    import jax

    for name in ("disable_jit", "disable_most_optimizations", "debug_nans", "debug_infs"):
        require(not jax.config.values.get(f"jax_{name}"), "JAX", f"jax_{name} is set")
    require(jax.default_backend() == "cpu", "JAX", "its default device is not the CPU")


def check_tensorflow(threads):
    import tensorflow as tf

    _require_threads("TensorFlow", tf.config.threading.get_intra_op_parallelism_threads(), threads)
    require(not tf.config.functions_run_eagerly(), "TensorFlow", "tf.function runs eagerly")
