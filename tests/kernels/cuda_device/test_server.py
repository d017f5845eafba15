"""The real server and CUDA module, over the fake driver and, where there is one, on a card."""

import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest

import fanfold
from harness.checks import DTYPES, Code, assert_same, refused, sample
from harness.commands import output
from harness.server import BIN_DIR, ROOT, Server, StartError, environment

FAKE = BIN_DIR.parent / "tests" / "fake-cuda"
MIB = 1 << 20


@pytest.fixture(scope="module")
def simulated():
    if not (FAKE / "libcuda.so.1").exists():
        pytest.skip("the build found no CUDA toolkit")
    return {"LD_LIBRARY_PATH": str(FAKE), "XDG_CACHE_HOME": str(FAKE / "cache")}


@pytest.fixture(scope="module")
def card():
    try:
        Server("--device=cuda").kill()
    except StartError as error:
        pytest.skip(f"needs a card: {error.log.partition('--device cuda: ')[2].strip()}")
    return {}


@pytest.fixture(params=["simulated", "card"])
def start(request, start_server):
    env = request.getfixturevalue(request.param)
    return lambda *flags: start_server("--device=cuda", *flags, env=env)


def test_without_a_card_auto_says_why_and_cuda_exits(start_server, connect):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    server = start_server(env=hidden)
    assert connect(server.tcp).info().device == "cpu"
    reason = server.log.partition("using the CPU: ")[2].splitlines()[0]
    assert "CUDA" in reason
    with pytest.raises(StartError) as failure:
        start_server("--device=cuda", env=hidden)
    assert failure.value.returncode == 1
    assert f"--device cuda: {reason}" in failure.value.log


def test_auto_takes_a_visible_card(start_server, connect, simulated):
    assert connect(start_server(env=simulated).tcp).info().device == "cuda"
    assert connect(start_server("--device=cpu", env=simulated).tcp).info().device == "cpu"
    assert "no card is visible" in start_server(env=simulated | {"CUDA_VISIBLE_DEVICES": ""}).log


@pytest.mark.parametrize(
    "planted, reason",
    [
        ({"FAKE_CUDA_WRONG": "Reduce(p)"}, 'of the sample "transpose": element 0 is'),
        ({"FAKE_CUDA_WRONG": "cuBLAS"}, '"matmul in float32": element'),
        ({"FAKE_CUDA_FAULTING": "Rows(p)"}, '"softmax": the GPU is lost'),
        ({"LD_LIBRARY_PATH": str(FAKE / "old-driver")}, "is for CUDA 11.8, and this build needs"),
    ],
)
def test_a_card_that_cannot_be_trusted_never_serves(
    start_server, connect, simulated, planted, reason
):
    server = start_server(env=simulated | planted)
    client = connect(server.tcp)
    assert client.info().device == "cpu"
    assert reason in server.log.partition("using the CPU: ")[2]
    assert_same(client.run("sum", client.put("w", np.float32([1, 2]))), np.float32(3))
    with pytest.raises(StartError, match=reason) as failure:
        start_server("--device=cuda", env=simulated | planted)
    assert failure.value.returncode == 1


def test_auto_sends_the_card_only_what_gains_from_it(start_server, connect, simulated):
    server = start_server(env=simulated)
    client = connect(server.tcp)

    def uses_the_card(op, *operands, expected):
        before = server.metric("fanfold_device_seconds_total", device="cuda", stage="compute")
        assert_same(client.run(op, *operands), expected)
        return (
            server.metric("fanfold_device_seconds_total", device="cuda", stage="compute") > before
        )

    small, square = np.ones((4, 4), np.float32), np.ones((512, 512), np.float32)
    assert not uses_the_card("add", small, small, expected=2 * small)
    assert not uses_the_card("add", square, square, expected=2 * square)
    assert not uses_the_card("matmul", small, small, expected=4 * small)
    assert uses_the_card("matmul", square, square, expected=512 * square)
    assert uses_the_card("add", client.put("w", small), small, expected=2 * small)
    half = small.astype(np.float16)
    assert uses_the_card("matmul", half, half, expected=4 * half)


def self_test(env, *flags):
    command = [BIN_DIR / "fanfold-server", "--self-test", "--device-memory-limit=2MiB", *flags]
    return subprocess.run(command, env=environment() | env, capture_output=True, text=True)


def test_the_self_test_reports_each_sample(simulated):
    # As in the image, whose address would otherwise need TLS.
    passed = self_test(simulated | {"FANFOLD_LISTEN": "0.0.0.0:50051"})
    assert passed.returncode == 0 and passed.stdout.splitlines()[-1].startswith("PASSED")
    for fact in "simulated card, sm_90", "NVRTC", "cuBLAS", "A copy of 128 KiB":
        assert fact in passed.stdout
    assert re.search(r"^\| softmax \| right \| \S+ \| \d+ \| \d+% \|$", passed.stdout, re.M)

    failed = self_test(simulated | {"FAKE_CUDA_WRONG": "Scan(p)"})
    assert failed.returncode == 1 and "FAILED: 1 of" in failed.stdout
    assert "| cumsum | FAILED: element" in failed.stdout and "| gather | right" in failed.stdout


def test_the_self_test_needs_a_card():
    absent = self_test({"CUDA_VISIBLE_DEVICES": ""})
    assert absent.returncode == 1 and "FAILED: cannot open a GPU: " in absent.stdout
    wrong = self_test({}, "--device=cpu")
    assert wrong.returncode == 2 and "--self-test" in wrong.stderr


def test_a_limit_past_the_card_is_refused(start):
    with pytest.raises(StartError, match="--device-memory-limit is 1"):
        start("--device-memory-limit=100TiB")


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_resident_tensors_stay_on_the_card(start, connect, transport):
    server = start()
    client = connect(getattr(server, transport))
    array = np.arange(MIB // 4, dtype=np.float32)
    w = client.put("w", array)
    assert server.metric("fanfold_memory_bytes", device="cuda") == MIB
    for _ in range(3):
        client.run("apply_sgd", w, np.ones_like(array), lr=1.0)
    assert server.metric("fanfold_memory_bytes", device="cuda") == MIB
    assert_same(client.get(w), array - 3)

    p = fanfold.Program()
    doubled = p.add(w, w)
    p.assign(w, doubled)
    p.output(doubled=doubled)
    assert_same(client.run(p)["doubled"], 2 * (array - 3))
    assert_same(client.get(w), 2 * (array - 3))
    assert server.metric("fanfold_memory_bytes", device="cuda") == MIB
    for stage in "upload", "compute", "download":
        assert server.metric("fanfold_device_seconds_total", device="cuda", stage=stage) > 0
    client.delete(w)
    assert server.metric("fanfold_memory_bytes", device="cuda") == 0
    assert server.stop() == 0


def test_a_resident_tensor_can_be_a_shape(start, connect):
    client = connect(start().tcp)
    p = fanfold.Program()
    p.output(y=p.reshape(p.input("x"), shape=p.resident(client.put("shape", np.int64([3, 2])))))
    x = np.arange(6, dtype=np.float32)
    assert_same(client.run(p, inputs={"x": x})["y"], x.reshape(3, 2))


def test_a_checkpoint_larger_than_the_host_limit_moves_between_devices(
    start, start_server, connect, tmp_path
):
    tensors = {dtype.name: sample((30, 11), dtype) for dtype in DTYPES}
    tensors |= {"empty": np.zeros((0, 2)), "step": np.int64(3)}
    tensors |= {f"large{i}": np.arange(i, i + 1_200_000) for i in range(4)}
    flags = f"--state-dir={tmp_path}", "--memory-limit=24MiB"
    server = start(*flags)
    client = connect(server.tcp)
    for name, array in tensors.items():
        client.put(name, array)
    assert client.checkpoint().bytes > 24 * MIB
    server.kill()

    for restart in lambda: start(*flags), lambda: start_server(flags[0], "--device=cpu"):
        server = restart()
        client = connect(server.tcp)
        for name, array in tensors.items():
            assert_same(client.get(name), array)
        server.kill()


def test_running_out_of_device_memory_fails_one_request(start, connect):
    server = start("--device-memory-limit=1MiB")
    client = connect(server.tcp)
    large = np.ones(MIB // 2, np.float32)
    with refused(Code.RESOURCE_EXHAUSTED, "--device-memory-limit"):
        client.run("add", large, large)
    with refused(Code.RESOURCE_EXHAUSTED, "--device-memory-limit"):
        client.put("w", large)
    assert_same(client.run("add", large[:9], large[:9]), 2 * large[:9])
    assert server.metric("fanfold_refusals_total", reason="memory") == 2
    assert server.metric("fanfold_memory_limit_bytes", device="cuda") == MIB


def test_under_load_requests_share_batches_and_are_right(start):
    server = start()
    command = [BIN_DIR / "fanfold-load", f"--target={server.tcp}", "--workload=small", "--json"]
    command += ["--concurrency=64", "--duration=500ms", "--warmup=0s"]
    report = json.loads(subprocess.check_output(command, env=environment()))
    assert report["errors"] == 0
    assert report["mean_batch_size"] > 1


def test_the_metrics_pass_promtool(start):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    subprocess.run(["promtool", "check", "metrics"], input=start().scrape(), text=True, check=True)


def test_a_sticky_error_ends_the_process_and_keeps_the_checkpoint(
    start_server, connect, simulated, tmp_path
):
    flags = "--device=cuda", f"--state-dir={tmp_path}"
    server = start_server(
        *flags, env=simulated | {"FAKE_CUDA_FAULTING": "EvaluateUnary<Primitive::kAbs>"}
    )
    client = connect(server.tcp)
    w = client.put("w", np.float32([1, 2]))
    client.checkpoint()
    p = fanfold.Program()
    p.assign(w, p.abs(p.sub(w, 5)))
    with refused(Code.UNAVAILABLE, "the GPU is lost"):
        client.run(p)
    assert server.wait() == 1
    assert "an illegal address" in server.log
    assert_same(connect(start_server(*flags, env=simulated).tcp).get("w"), np.float32([1, 2]))


def test_the_gpu_benchmark_scales_and_checks_a_workload(simulated, monkeypatch):
    from bench import gpu
    from bench.resize import enlarged

    for name, value in simulated.items():
        monkeypatch.setenv(name, value)
    listed = json.loads((ROOT / "tests/bench/kernels/workloads.json").read_text())
    small = next(w for w in listed if w["name"] == "grad_div_rows")
    for spec in small["inputs"]:
        spec["shape"][0] = 2
    workload = enlarged(small, 4)
    assert [spec["shape"] for spec in workload["inputs"]] == [[8, 1024], [8, 1], [8, 1024]]
    inputs = gpu.make_inputs(workload, "cpu")
    command = [BIN_DIR / "fanfold-kernel-bench"]
    outputs, figures = gpu.run_fanfold(command, workload, inputs, 0.001)
    assert figures["median_us"] > 0
    assert gpu.error(workload, inputs, outputs) < 1e-5
    outputs[1][3] += 1
    assert gpu.error(workload, inputs, outputs) > 1e-5


def test_the_gpu_benchmark_checks_row_kernels_products_and_sparse_updates(simulated, monkeypatch):
    from bench import gpu, gpu_workloads

    for name, value in simulated.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(gpu, "median_micros", lambda function, *inputs: function(*inputs) is None)
    small = gpu_workloads.row_kernels(4, 40)[1::2] + gpu_workloads.half_products(32)[1::2]
    for workload in small + gpu_workloads.sparse_updates(500, 8, 4):
        inputs = gpu.make_inputs(workload, "cpu")
        figures = gpu.checked_figures([BIN_DIR / "fanfold-kernel-bench"], workload, inputs, 0.001)
        assert figures["median_us"] > 0
        assert gpu.time_peers(workload, inputs, compiles=False)[1] == math.inf


def test_the_gpu_benchmark_goes_on_without_a_compiler(tmp_path):
    code = "from bench import gpu; print(gpu.why_nothing_compiles('cpu'))"
    env = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "compiler" in output("python", "-c", code, env=env | {"PYTHONPATH": str(ROOT / "tests")})


def test_the_packed_check_runs_with_nothing_of_the_checkout(simulated, tmp_path):
    archive, top = tmp_path / "check.tar.gz", tmp_path / "fanfold-gpu-check"
    output(ROOT / "scripts/gpu-check", "pack", archive, env={"FANFOLD_BIN_DIR": str(BIN_DIR)})
    output("tar", "-xf", archive, "-C", tmp_path)
    code = "import bench.gpu, pytorch.cuda_checks; bench.gpu.gpu_workloads.broadcasts()"
    output("python", "-P", "-c", code, env={"PYTHONPATH": f"{top}/client/python/src:{top}/tests"})
    env = environment() | simulated | {"FANFOLD_BIN_DIR": "", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([top / "scripts/gpu-check"], env=env, capture_output=True, text=True)
    assert run.returncode == 77 and "no card is visible" in run.stderr
