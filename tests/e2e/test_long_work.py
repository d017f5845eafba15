"""One client's long work, or its stalled connection, holds up no other client and no checkpoint."""

import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import hogs, raw
from harness.checks import Code, assert_same, refused
from harness.server import PATIENCE, wait_until

MIB = 1 << 20


def start_endless(server, client, program, inputs):
    idle = server.cpu_seconds()
    future = client.submit(program, inputs=inputs)
    wait_until(lambda: future.done() or server.cpu_seconds() > idle + 0.2)
    assert not future.done(), future.exception()
    return future


def test_checkpoints_and_other_names_go_on_beside_an_endless_step(start_server, connect, tmp_path):
    server = start_server(f"--state-dir={tmp_path}", "--checkpoint-interval=500ms")
    slipped, other = connect(server.tcp), connect(server.tcp, namespace="other")
    other.put("x", 0, timeout=PATIENCE)
    step = start_endless(server, slipped, *hogs.slipped_step(slipped))

    written = server.metric("fanfold_checkpoints_total")
    for i in range(1, 3):
        other.put("x", i, timeout=PATIENCE)
        wait_until(lambda i=i: server.metric("fanfold_checkpoints_total") >= written + i)
        assert other.get("x", timeout=PATIENCE) == i
    with other.join("job", world_size=1, min_workers=1, timeout=20) as job:
        job.init(np.ones(3, "f4"))
    other.put("x", 3, timeout=PATIENCE)
    other.checkpoint(timeout=PATIENCE)
    assert not step.done()
    server.kill()

    server = start_server(f"--state-dir={tmp_path}")
    assert connect(server.tcp, namespace="other").get("x") == 3
    assert not connect(server.tcp).get("w").any()


def test_a_checkpoint_that_waits_for_an_update_in_place_holds_no_name(
    start_server, connect, tmp_path
):
    # With the ballast there is no room for a second copy, so the step updates in place.
    server = start_server(f"--state-dir={tmp_path}", "--memory-limit=128MiB")
    slipped, other = connect(server.tcp), connect(server.tcp, namespace="other")
    other.put("ballast", np.zeros(115 * MIB, "i1"))
    step = start_endless(server, slipped, *hogs.slipped_step(slipped))
    with raw.channel(server.tcp) as channel:
        checkpoint = channel.unary_unary("/fanfold.v1.Runtime/Checkpoint").future(b"", PATIENCE)
        wait_until(lambda: server.metric("fanfold_queue_depth") == 1)
        for i in range(20):
            other.put("x", i, timeout=PATIENCE)
            assert other.get("x", timeout=PATIENCE) == i
        assert not checkpoint.done()
        step.cancel()
        assert pb.CheckpointResponse.FromString(checkpoint.result()).tensors >= 2


def test_a_checkpoint_passes_an_update_that_is_queued_behind_endless_work(
    start_server, connect, tmp_path
):
    server = start_server(f"--state-dir={tmp_path}", "--threads=2")
    hog = connect(server.tcp)
    for _ in range(2):
        start_endless(server, hog, hogs.endless_sum(), {"x": np.float32(1)})
    step, inputs = hogs.slipped_step(hog, 1 << 14)  # Well under a second, if it could start.
    hog.explain(step, inputs=inputs)  # Compiles it.
    queued = hog.submit(step, inputs=inputs)
    wait_until(lambda: server.metric("fanfold_queue_depth") == 1)
    assert connect(server.tcp).checkpoint(timeout=PATIENCE).tensors == 1
    assert not queued.done()


@pytest.mark.parametrize("work", ["sum", "step", "compiles"])
def test_sigterm_ends_endless_work_with_a_checkpoint(start_server, connect, tmp_path, work):
    server = start_server(f"--state-dir={tmp_path}", "--drain-timeout=200ms")
    client = connect(server.tcp)
    client.put("kept", 7)
    if work == "sum":
        start_endless(server, client, hogs.endless_sum(), {"x": np.float32(1)})
    elif work == "step":
        start_endless(server, client, *hogs.slipped_step(client))
    else:
        program = hogs.high_order_gradient(10)
        futures = [client.submit(program, inputs={"x": np.ones(n, "f4")}) for n in range(2, 400)]
        wait_until(lambda: server.metric("fanfold_queue_depth") > len(futures) // 2)
    assert server.stop() == 0
    assert connect(start_server(f"--state-dir={tmp_path}").tcp).get("kept") == 7


def test_sigterm_does_not_wait_for_stalled_connections(start_server, connect, tmp_path):
    server = start_server(f"--state-dir={tmp_path}", "--drain-timeout=200ms", "--keepalive=1h")
    connect(server.tcp).put("w", np.ones(15 * MIB, "i1"))
    request = pb.GetRequest(name="w").SerializeToString()
    with hogs.idle_connections(server.tcp, 1), hogs.frozen_call(server.tcp, "Get", request):
        wait_until(lambda: server.metric("fanfold_requests_total", method="Get") == 1)
        assert server.stop() == 0
    assert "with a checkpoint" in server.log


def test_a_large_request_starts_beside_another_clients_endless_ones(start_server, connect):
    server = start_server("--threads=2")
    hog, bystander = connect(server.tcp), connect(server.tcp)
    endless = [
        start_endless(server, hog, hogs.endless_sum(), {"x": np.float32(1)}) for _ in range(2)
    ]
    column = np.ones((1 << 14, 1), "f4")
    p = fanfold.Program()
    p.output(y=p.sum(p.input("a") * p.input("b")))
    assert bystander.run(p, inputs={"a": column, "b": column.T}, timeout=PATIENCE)["y"] == 1 << 28
    assert all(future.cancel() for future in endless)


def compiled(server):
    return server.metric("fanfold_requests_total", method="Run")


def test_abandoned_compiles_stop_and_stay_within_the_budget(start_server, connect):
    server = start_server("--memory-limit=64MiB")
    hog, bystander = connect(server.tcp), connect(server.tcp)
    program = hogs.high_order_gradient(10)
    futures = [hog.submit(program, inputs={"x": np.ones(n, "f4")}) for n in range(2, 8)]
    wait_until(lambda: server.metric("fanfold_queue_depth") + compiled(server) == len(futures))
    for future in futures:
        future.cancel()
    assert_same(bystander.run("neg", np.ones(11, "f4")), -np.ones(11, "f4"))
    wait_until(lambda: compiled(server) == len(futures) + 1)
    assert server.metric("fanfold_requests_total", method="Run", code="OK") == 1

    with refused(Code.RESOURCE_EXHAUSTED, "compiling", "--memory-limit"):
        hog.run(program, inputs={"x": np.ones(9, "f4")})
    wait_until(lambda: server.metric("fanfold_memory_bytes") == 0)
    server.assert_peak_under((64 + 150) * MIB)


def test_a_compile_stops_at_its_deadline(start_server, connect):
    server = start_server()
    client, program = connect(server.tcp), hogs.high_order_gradient(10)
    for tries in (1, 2):
        with refused(Code.DEADLINE_EXCEEDED):
            client.run(program, inputs={"x": np.ones(3, "f4")}, timeout=0.1)
        wait_until(lambda tries=tries: compiled(server) == tries)
    assert server.metric("fanfold_plan_cache_lookups_total", result="hit") == 0


def test_other_clients_compile_ahead_of_a_backlog(start_server, connect):
    server = start_server()
    hog, bystander = connect(server.tcp), connect(server.tcp)
    program = hogs.high_order_gradient(8)
    backlog = [hog.submit(program, inputs={"x": np.ones(n, "f4")}) for n in range(2, 42)]
    wait_until(lambda: server.metric("fanfold_queue_depth") + compiled(server) == len(backlog))
    assert_same(bystander.run("neg", np.ones(11, "f4")), -np.ones(11, "f4"))
    assert bystander.run(program, inputs={"x": np.ones(99, "f4")})["y"].shape == (99,)
    assert sum(future.cancel() for future in backlog) > len(backlog) // 2


def test_a_server_whose_memory_is_full_still_compiles_small_programs(start_server, connect):
    client = connect(start_server("--memory-limit=16MiB").tcp)
    client.put("ballast", np.zeros(16 * MIB - 256 * 1024, "i1"))
    assert client.run(hogs.high_order_gradient(2), inputs={"x": np.ones(3, "f4")})["y"].shape == (
        3,
    )
