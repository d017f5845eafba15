import csv
import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import tools
from harness.server import PATIENCE


@pytest.fixture
def load(server):
    def run(line, target=server.tcp, status=0):
        timing = [] if "--duration" in line else ["--duration", "100ms"]
        words = ["--warmup", "0", *timing, *line.split()]
        done = tools.run("fanfold-load", *words, FANFOLD_TARGET=target)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def proxy(server):
    """Starts a go-between for `server` that passes requests and replies through functions."""
    channel = grpc.insecure_channel(server.tcp)
    proxies = []

    def start(on_request=lambda message: message, on_response=lambda message: message):
        def stream(requests, _context):
            call = channel.stream_stream("/fanfold.v1.Runtime/Stream")
            for message in call(map(on_request, requests)):
                yield (
                    on_response(message)
                    if pb.StreamResponse.FromString(message).replies
                    else message
                )

        def info(request, _context):
            return channel.unary_unary("/fanfold.v1.Runtime/Info")(request)

        methods = {
            "Stream": grpc.stream_stream_rpc_method_handler(stream),
            "Info": grpc.unary_unary_rpc_method_handler(info),
        }
        handler = grpc.method_handlers_generic_handler("fanfold.v1.Runtime", methods)
        proxies.append(grpc.server(ThreadPoolExecutor(2), [handler]))
        port = proxies[-1].add_insecure_port("127.0.0.1:0")
        proxies[-1].start()
        return f"127.0.0.1:{port}"

    yield start
    for each in proxies:
        each.stop(0).wait()
    channel.close()


def test_the_figures_agree_with_each_other_and_with_the_server(load, start_server):
    server = start_server()
    report = json.loads(load("--workload small --concurrency 16 --json", server.tcp).stdout)
    assert report["errors"] == 0
    assert report["requests"] == server.metric("fanfold_batch_size_sum")
    batches = server.metric("fanfold_batch_size_count")
    assert report["mean_batch_size"] == pytest.approx(report["requests"] / batches, abs=0.01)
    rate = report["requests_per_second"]
    assert rate == pytest.approx(report["requests"] / report["seconds"], rel=0.01)
    assert report["gigabytes_per_second"] == pytest.approx(rate * 544e-9, abs=0.001)
    latencies = [report[f"{name}_us"] for name in ["p50", "p90", "p99", "p999", "max"]]
    assert latencies == sorted(latencies)
    assert 0 < rate * report["mean_us"] / 1e6 <= 16.1


@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("--workload medium --concurrency 8 --connections 2", "tcp"),
        ("--workload large", "tcp"),
        ("--workload transfer --shared-buffers", "unix"),
        ("--workload reduce --no-shared-memory", "unix"),
        ("--workload backward", "unix"),
        ("--op mean --input 40,50 --dtype bfloat16 --attr axes=0 --attr keepdims=true", "tcp"),
        ("--op where --input bool:8 --input 4,8 --input 1 --grad", "unix"),
        ("--op floor_div --input int32:9 --input int32:9 --rate 500 --poisson", "tcp"),
    ],
)
def test_workloads_verify(load, server, line, transport):
    report = json.loads(load(f"{line} --json", getattr(server, transport)).stdout)
    assert report["requests"] > 0
    assert report["errors"] == 0


def test_sweeps_as_csv_and_as_a_table(load):
    sweep = "--duration 50ms --concurrency 1:5,10:20:10"
    rows = list(csv.DictReader(load(f"{sweep} --csv").stdout.splitlines()))
    assert [row["concurrency"] for row in rows] == ["1", "2", "4", "10", "20"]
    heading, *lines = load("--rate 100,200").stdout.splitlines()
    assert "p99.9" in heading
    assert [line.split()[:2] for line in lines] == [["small", "100.0"], ["small", "200.0"]]


def test_one_wrong_bit_fails_the_run(load, proxy):
    spoiled = threading.Event()

    def spoil_once(message):
        if spoiled.is_set():
            return message
        spoiled.set()
        first = message.index(b"\x3a\x80\x02") + 3  # Tensor.raw, of 256 bytes.
        return message[:first] + bytes([message[first] ^ 1]) + message[first + 1 :]

    done = load("--json", proxy(on_response=spoil_once), status=1)
    assert "1 results were wrong" in done.stderr
    report = json.loads(done.stdout)
    assert (report["wrong"], report["errors"]) == (1, 1)


@pytest.mark.parametrize("flag", ["", "--no-packing"])
@pytest.mark.serial
def test_calls_share_messages_unless_told_not_to(load, proxy, flag):
    counts = []

    def count(message):
        counts.append(message.count(b"\x0a\x03add"))
        return message

    load(f"--concurrency 16 {flag}", proxy(on_request=count))
    assert (max(counts) == 1) == bool(flag)


@pytest.mark.serial
def test_a_rate_counts_the_wait_behind_a_stalled_server(load, proxy):
    stalls = [0.3]

    def stall_once(message):
        if stalls:
            time.sleep(stalls.pop())
        return message

    line = "--rate 200 --max-outstanding 1 --duration 400ms --json"
    report = json.loads(load(line, proxy(on_response=stall_once)).stdout)
    # Only one request was in flight during the stall, but three in four were due in it.
    assert report["p90_us"] > 200_000
    assert report["requests"] + report["unsent"] == 80


@pytest.mark.serial
def test_refusals_are_counted_and_are_not_failures(load, start_server):
    server = start_server("--memory-limit", "16MiB")
    done = load("--workload medium --concurrency 400 --duration 300ms --json", server.tcp)
    report = json.loads(done.stdout)
    assert report["errors"] == report["refused"] > 0
    assert "--memory-limit" in done.stderr


def test_the_run_ends_with_its_server(bin_dir, start_server):
    server = start_server()
    line = f"--target {server.tcp} --warmup 0 --duration 200ms --concurrency {'4,' * 200}4 --json"
    command = [bin_dir / "fanfold-load", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        server.stop(signal.SIGKILL)
        rest, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1
    assert b"UNAVAILABLE" in errors
    assert len(rest.splitlines()) < 100


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("--workload huge", 1, "the workloads are small"),
        ("--op add --input 2 --input 3", 1, "[3]"),
        ("--op neg --input 1000000,1000000,1000", 1, "--memory-limit"),
        ("--op neg --input float8:1", 1, "float8"),
        ("--shared-buffers", 1, "unix:"),
        ("--concurrency 0", 2, "above 0"),
        ("--concurrency 1.5", 2, "whole"),
        ("--concurrency 8:1", 2, "upward"),
        ("--rate 1:100000:1", 2, "at most 1000"),
        ("--rate 5 --concurrency 5", 2, "excludes"),
        ("--duration 5", 2, "duration"),
    ],
)
def test_a_mistake_is_named(load, line, status, cause):
    assert cause in load(line, status=status).stderr


@pytest.mark.parametrize("updates", [False, True])
def test_a_saved_program_runs_on_its_resident_tensors(load, server, client, tmp_path, updates):
    w = client.put_zeros("w", 50_000)
    p = fanfold.Program()
    g = p.input("g") * 2
    p.output(y=p.sum(p.apply_sgd(w, g, lr=p.input("lr")) if updates else w + g))
    inputs = {"g": np.full(100_000, -1, "f4")[::2]}
    p.save(tmp_path / "step.pb", inputs | {"lr": 0.5} if updates else inputs)
    for flags in ("", "--shared-buffers"):
        row = json.loads(load(f"--program {tmp_path}/step.pb --json {flags}", server.unix).stdout)
        assert row["workload"] == "step"
    assert (client.get(w) >= 4).all() if updates else not client.get(w).any()


def test_a_file_that_is_no_saved_program_is_named(load, tmp_path):
    (tmp_path / "text").write_text("not a program")
    assert "is not a saved program" in load(f"--program {tmp_path}/text", status=1).stderr
    assert "No such file" in load(f"--program {tmp_path}/missing", status=1).stderr
