"""What works with no Fanfold client: health checks, grpcurl and Prometheus."""

import json
import subprocess

import numpy as np

from harness import raw
from harness.checks import invalid
from harness.server import PATIENCE, wait_until


def grpcurl(*args):
    return subprocess.check_output(["grpcurl", "-plaintext", *args], text=True, timeout=PATIENCE)


def test_health_says_serving(server):
    for target in server.targets:
        assert raw.unary(target, "/grpc.health.v1.Health/Check", b"") == b"\x08\x01"
    assert json.loads(grpcurl(server.tcp, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_reflection_lists_the_service(server):
    assert {"fanfold.v1.Runtime", "grpc.health.v1.Health"} <= set(
        grpcurl(server.tcp, "list").split()
    )
    assert "fanfold.v1.Runtime.Stream" in grpcurl(server.tcp, "list", "fanfold.v1.Runtime")


def test_a_typed_add_is_answered_in_typed_lists(server):
    request = {
        "program": {
            "nodes": [{"op": "add", "inputs": ["a", "b"], "outputs": ["y"]}],
            "outputs": ["y"],
        },
        "inputs": [
            {"name": "a", "dtype": "float32", "shape": [2, 2], "floats": [1, 2, 3, 4]},
            {"name": "b", "shape": [2], "floats": [10, 20]},
        ],
    }
    response = grpcurl("-d", json.dumps(request), server.tcp, "fanfold.v1.Runtime/Run")
    (y,) = json.loads(response)["outputs"]
    assert (y["dtype"], y["shape"], y["floats"]) == ("float32", ["2", "2"], [11, 22, 13, 24])


def test_metrics_count_what_happened_and_pass_promtool(start_server, connect):
    server = start_server()
    client = connect(server.tcp, namespace="private")
    before = server.metric("fanfold_requests_total", code="OK")
    client.put('private"\n', np.zeros(8 << 20, "u1"))
    for _ in range(3):
        client.run("neg", np.float32([1]))
    with invalid():
        client.run("private_op", 1)

    wait_until(lambda: server.metric("fanfold_requests_total", code="OK") == before + 4)
    wait_until(lambda: server.metric("fanfold_requests_total", code="INVALID_ARGUMENT") == 1)
    assert server.metric("fanfold_batch_size_count") == 3
    assert server.metric("fanfold_queue_seconds_count") >= 3
    assert server.metric("fanfold_request_seconds_sum") > 0
    assert server.metric("fanfold_memory_bytes", device="cpu") >= 8 << 20

    text = server.scrape()
    assert "private" not in text and "\nfanfold_queue_depth 0" in text
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert check.returncode == 0, check.stdout + check.stderr
