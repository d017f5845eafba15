"""Which way the command's large tensors travel, and what `fanfold info` says of that."""

import json

import numpy as np
import pytest

from harness.certificates import Authority
from harness.relay import Relay
from harness.server import wait_until


@pytest.fixture
def round_trip(fanfold_command, tmp_path):
    """Puts and gets a tensor. Returns what `info` says, and the server's name for the path."""

    def run(server, *flags):
        x = np.random.default_rng(0).random(1 << 20, "f4")
        np.save(tmp_path / "x.npy", x)
        fanfold_command("put", "x", "x.npy", *flags)
        fanfold_command("get", "x", "-o", "y.npy", *flags)
        assert np.load(tmp_path / "y.npy").tobytes() == x.tobytes()
        wait_until(lambda: server.moved_bytes().total() >= 2 * x.nbytes)
        ((path, size),) = server.moved_bytes().most_common(1)
        assert size == pytest.approx(2 * x.nbytes, rel=0.01)
        info = json.loads(fanfold_command("info", "--json", *flags).stdout)
        return info["path"], info["why_no_lanes"], path

    return run


def test_tcp_has_lanes(start_server, round_trip):
    server = start_server()
    assert round_trip(server, f"--target={server.tcp}") == ("lanes", "", "lane")


def test_lanes_show_the_client_certificate_and_check_the_given_name(
    start_server, round_trip, tmp_path
):
    authority = Authority(tmp_path, "ca")
    own, client = authority.issue("server", "DNS:reducer.test"), authority.issue("client")
    server = start_server(
        f"--tls-cert={own.cert}", f"--tls-key={own.key}", f"--tls-client-ca={authority.cert}"
    )
    flags = [f"--tls-ca={authority.cert}", f"--tls-cert={client.cert}", f"--tls-key={client.key}"]
    flags += [f"--target={server.tcp}", "--tls-server-name=reducer.test"]
    assert round_trip(server, *flags) == ("lanes", "", "lane")


def test_a_server_without_lanes_gets_chunks(start_server, round_trip, fanfold_command):
    server = start_server("--lanes=off")
    target = f"--target={server.tcp}"
    assert round_trip(server, target) == ("chunks", "the server offers none", "grpc")
    assert "chunks (no lanes: the server offers none)\n" in fanfold_command("info", target).stdout


def test_a_lane_that_cannot_be_dialled_leaves_chunks(start_server, round_trip):
    server = start_server()
    with Relay(server.tcp) as relay:
        relay.divert_lanes(None)
        path, why, taken = round_trip(server, f"--target={relay.target}")
    assert (path, taken) == ("chunks", "grpc")
    assert why.startswith("dialling one failed")


def test_a_unix_socket_shares_memory(server, fanfold_command):
    info = json.loads(fanfold_command("info", "--json", f"--target={server.unix}").stdout)
    assert info["path"] == "shared_memory"
