"""Starting and stopping the server: flags, addresses and signals."""

import os
import signal
import socket
import stat
import subprocess

import numpy as np
import pytest

from harness import raw
from harness.server import PATIENCE, StartError, environment, refusal, wait_until


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_while_clients_idle(start_server, connect, signum):
    server = start_server("--drain-timeout=1h")
    clients = [connect(target) for target in server.targets]
    assert [client.run("neg", np.ones(1 << 18, "f4"))[0] for client in clients] == [-1, -1]
    assert server.stop(signum) == 0
    path = server.unix.removeprefix("unix:")
    assert not os.path.exists(path) and not os.path.exists(path + ".shm")


def test_sighup_loses_nothing(start_server, connect):
    server = start_server()
    client = connect(server.tcp)
    client.put("w", np.ones(1))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "ignoring SIGHUP" in server.log)
    assert client.get("w").tolist() == [1]


@pytest.mark.parametrize("variable", ["FANFOLD_TOKEN_FILE", "FANFOLD_TLS_CLIENT_CA"])
def test_an_empty_variable_does_not_turn_a_protection_off(start_server, variable):
    with pytest.raises(StartError, match=f"{variable} is empty"):
        start_server(env={variable: ""})


def test_an_accepted_request_is_answered_before_the_exit(start_server):
    server = start_server()
    with raw.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(2))
        stream.assert_open()
        before = server.log
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.log != before)
        stream.send(chunk_tag=1, chunk=b"\x01\x02")
        assert raw.to_array(stream.expect(1).run.outputs[0]).tolist() == [-1, -2]
    assert server.wait() == 0


def test_an_upload_that_never_ends_delays_the_exit_only_by_the_drain_timeout(start_server):
    server = start_server("--drain-timeout=100ms")
    with raw.Stream(server.tcp) as stream:
        stream.call(1, raw.chunked_request(2))
        stream.assert_open()
        assert server.stop() == 0


def test_flags_may_come_from_the_environment_and_the_command_line_wins(
    start_server, connect, new_unix_target
):
    unix = new_unix_target()
    env = {
        "FANFOLD_LISTEN": f"127.0.0.1:0,{unix}",
        "FANFOLD_METRICS_LISTEN": "127.0.0.1:0",
        "FANFOLD_THREADS": "3",
        "FANFOLD_MEMORY_LIMIT": "1.5GiB",
        "FANFOLD_MAX_BATCH_SIZE": "5",
        "FANFOLD_MAX_QUEUE_SIZE": "not even a number",
    }
    server = start_server("--max-queue-size=7", listen=[], metrics=None, env=env)
    assert server.unix == unix and not server.metrics_address.endswith(":9464")
    info = connect(server.tcp).info()
    assert (info.threads, info.limits.memory_limit_bytes) == (3, 3 << 29)
    assert (info.limits.max_batch_size, info.limits.max_queue_size) == (5, 7)


@pytest.mark.parametrize(
    "flag",
    [
        "--no-such-flag=1",
        "--threads=0",
        "--threads=two",
        "--memory-limit=-1",
        "--memory-limit=2 potatoes",
        "--memory-limit=99999999999999TiB",
        "--max-batch-size=0",
        "--max-batch-delay=soon",
        "--max-queue-size=-1",
        "--device=abacus",
        "--checkpoint-interval=1s",
    ],
)
def test_a_bad_flag_is_named(flag):
    assert flag.partition("=")[0] in refusal(flag)


def test_a_bad_environment_variable_is_named():
    assert "threads" in refusal(env={"FANFOLD_THREADS": "two"}).lower()


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "127.0.0.1:port", "unix:/no/such/place"])
def test_a_bad_address_is_named(address):
    assert address.removeprefix("unix:") in refusal(listen=[address])


def test_an_address_in_use_is_named_and_its_owner_goes_on(start_server, connect):
    first = start_server()
    for target in first.targets:
        assert target.removeprefix("unix:") in refusal(listen=[target])
        raw.assert_serving(target)
    assert first.metrics_address in refusal(metrics=first.metrics_address)
    assert connect(first.unix).shared_empty(1).shape == (1,)

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        assert address in refusal(listen=[address])


def test_a_file_in_the_place_of_the_socket_is_kept(new_unix_target):
    path = new_unix_target().removeprefix("unix:")
    with open(path, "w") as file:
        file.write("precious")
    assert path in refusal(listen=[f"unix:{path}"])
    assert stat.S_ISREG(os.stat(path).st_mode)


def test_help_lists_the_flags(bin_dir):
    command = [bin_dir / "fanfold-server", "--help"]
    text = subprocess.check_output(command, text=True, env=environment(), timeout=PATIENCE)
    for flag in ("listen", "device", "threads", "memory-limit", "max-batch-size", "state-dir"):
        assert f"--{flag}" in text
