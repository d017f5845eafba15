"""No benchmark runs against a crippled peer."""

import subprocess
import sys

import pytest
import torch

from bench import fitness, processes, workloads
from bench.rounds.workers import Workers
from bench.specs import node, tensor
from harness.server import ROOT, environment

on_x86 = pytest.mark.skipif(not fitness.vector_bits(), reason="needs AVX2")

ADD = {
    "name": "add",
    "inputs": [tensor("x", [64, 64]), tensor("b", [64])],
    "nodes": [node("add", ["x", "b"], ["y"])],
    "outputs": ["y"],
}


@pytest.fixture(autouse=True)
def importable_in_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def test_torch_compile_gets_vector_code():
    with processes.worker() as call, workloads.data(ADD) as folder:
        assert call("bench.peers:measure", peer="torch.compile", folder=folder, seconds=0.001)
        kernels = call("torch._inductor.metrics:generated_cpp_vec_kernel_count.__int__")
    assert kernels == 1


@pytest.mark.skipif(not processes.SLEEF.exists(), reason="this PyTorch holds its own SLEEF")
def test_torch_compile_with_scalar_code_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "SLEEF", tmp_path / "absent")
    with pytest.raises(SystemExit, match="it would compile scalar code"):
        processes.call_once("bench.peers:version", peer="torch.compile")


def test_torch_compile_that_falls_back_to_eager_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(SystemExit, match="ran eagerly"):
        fitness.compile_whole(lambda x: x + 1, torch.ones(8))


def test_too_few_threads_are_refused():
    with pytest.raises(SystemExit, match="thread"):
        fitness.check_torch(torch.get_num_threads() + 1)


@on_x86
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("bench.peers:version", {"peer": "torch"}),
        ("bench.training.step:train_locally", {}),
        ("bench.serving.torch_rpc:measure", {"transport": "tcp", "shapes": [], "seconds": 0}),
    ],
)
def test_pytorch_without_vectors_is_refused(monkeypatch, function, arguments):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    with pytest.raises(SystemExit, match="crippled PyTorch: it uses the instruction set"):
        processes.call_once(function, **arguments)


@pytest.mark.parametrize(
    ("peer", "variable", "value", "cause"),
    [
        ("jax", "JAX_DISABLE_JIT", "1", "JAX: jax_disable_jit"),
        pytest.param("numpy", "NPY_DISABLE_CPU_FEATURES", "X86_V3", "NumPy: it uses", marks=on_x86),
    ],
)
def test_another_crippled_peer_is_refused(monkeypatch, peer, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=f"crippled {cause}"):
        processes.call_once("bench.peers:version", peer=peer)


def test_gloo_that_checks_each_collective_is_refused(monkeypatch, capfd):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    with pytest.raises(SystemExit), Workers(4096, prefixes=[()]) as workers:
        workers.python("gloo", rounds=1)
    assert "crippled Gloo" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("suite", "variable", "value"),
    [
        ("kernels", "XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false"),
        ("sweep", "OMP_THREAD_LIMIT", "1"),
        ("scaling", "OMP_DYNAMIC", "true"),
        ("serving", "GRPC_TRACE", "http"),
        ("training", "MKL_ENABLE_INSTRUCTIONS", "SSE4_2"),
        ("rounds", "ONEDNN_MAX_CPU_ISA", "SSE41"),
    ],
)
def test_each_suite_refuses_a_setting_that_slows_a_peer(suite, variable, value):
    command = [sys.executable, "-P", "-m", f"bench.{suite}"]
    env = environment(**{variable: value})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"crippled peer: {variable} is set" in done.stderr
