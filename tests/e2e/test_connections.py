"""Accepting connections: bursts past the descriptor limit, and RPCs that only wait."""

import resource
import socket
import threading

import grpc
import numpy as np
import pytest

from harness import hogs, raw
from harness.checks import Code
from harness.server import PATIENCE, wait_until

SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


def test_the_soft_descriptor_limit_is_raised_to_the_hard_one(start_server):
    server = start_server(prefix=["prlimit", "--nofile=1024:2048"])
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (2048, 2048)
    with hogs.idle_connections(server.tcp, 1030):
        raw.assert_serving(server.tcp)


def test_it_accepts_again_after_running_out_of_descriptors(start_server, connect, tmp_path):
    server = start_server(f"--state-dir={tmp_path}", prefix=["prlimit", "--nofile=1024"])
    bystander = connect(server.unix)
    bystander.put("w", np.ones(1 << 18, "f4"))
    for _ in range(2):
        with hogs.idle_connections(server.tcp, 1030):
            wait_until(lambda: server.count("fd") > 980)
            # Each of these needs a descriptor of the server's.
            raw.RegionSocket(server.unix).attach(1 << 20)
            bystander.put("w", bystander.shared_empty(1 << 22))
            assert bystander.checkpoint().tensors == 1
            assert server.metric("fanfold_resident_tensors") == 1
        for target in server.targets:
            raw.assert_serving(target)
        assert connect(server.unix).shared_empty(1).shape == (1,)
    assert server.log.count("ulimit -Hn") == 1


def test_a_client_that_arrives_during_a_burst_is_served_after_it(start_server):
    server = start_server(prefix=["prlimit", "--nofile=128"])
    with raw.channel(server.tcp) as channel:
        with hogs.idle_connections(server.tcp, 130):
            wait_until(lambda: "ulimit -Hn" in server.log)
            check = channel.unary_unary("/grpc.health.v1.Health/Check").future(b"", PATIENCE)
        assert check.result() == SERVING


def test_a_wildcard_address_serves_both_families(start_server, network):
    host = network.add_host()
    for address in ("0.0.0.0:7000", "[::]:7001"):
        server = start_server("--insecure", listen=[address], metrics="off", prefix=host.prefix)
        port = address.rpartition(":")[2]
        assert server.tcp == address
        for loopback in ("127.0.0.1", "::1"):
            assert host.can_connect(loopback, port), (address, loopback)


def test_a_name_is_served_at_each_of_its_addresses_on_one_port(start_server):
    server = start_server(listen=["localhost:0"])
    port = server.tcp.rpartition(":")[2]
    raw.assert_serving(f"{socket.gethostbyname('localhost')}:{port}")
    raw.assert_serving(server.tcp)


def test_health_watchers_need_no_token_and_no_thread_and_hear_of_the_drain(start_server, tmp_path):
    (tmp_path / "tokens").write_text("a-token-of-some-length\n")
    server = start_server(f"--token-file={tmp_path / 'tokens'}")
    threads = server.count("task")
    with raw.channel(server.tcp) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watchers = [watch(b"", PATIENCE) for _ in range(200)]
        assert {next(watcher) for watcher in watchers} == {SERVING}
        assert server.count("task") < threads + 10

        stranger = watch(b"\x0a\x05other", PATIENCE)
        assert next(stranger) == SERVICE_UNKNOWN
        assert server.stop() == 0
        assert {next(watcher) for watcher in watchers} == {NOT_SERVING}
        assert {watcher.code() for watcher in [*watchers, stranger]} == {Code.UNAVAILABLE}


def test_calls_past_a_connections_limit_wait_in_the_client(start_server):
    server = start_server()
    with raw.channel(server.tcp) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watchers = [watch(b"", PATIENCE) for _ in range(2048)]
        assert {next(watcher) for watcher in watchers} == {SERVING}
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check.future(b"", 0.3).code() == Code.DEADLINE_EXCEEDED
        raw.assert_serving(server.tcp)
        watchers[0].cancel()
        assert check(b"", PATIENCE) == SERVING


@pytest.mark.parametrize(
    ("request_bytes", "code"),
    [(b"\x0a\x05other", Code.NOT_FOUND), (b"\xff", Code.INVALID_ARGUMENT)],
)
def test_a_bad_health_check_is_refused(server, request_bytes, code):
    with pytest.raises(grpc.RpcError) as caught:
        raw.unary(server.tcp, "/grpc.health.v1.Health/Check", request_bytes)
    assert caught.value.code() == code


def test_idle_reflection_streams_take_few_threads(start_server):
    server = start_server()
    threads, ended = server.count("task"), threading.Event()
    with raw.channel(server.tcp) as channel:
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        try:
            calls = [reflect(iter(ended.wait, True)) for _ in range(60)]
            wait_until(lambda: sum(call.done() for call in calls) >= 40)
            assert server.count("task") < threads + 30
            raw.assert_serving(server.tcp)
        finally:
            ended.set()
