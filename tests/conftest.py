"""Fixtures that start real servers from FANFOLD_BIN_DIR, which is build/bin by default."""

import contextlib
import itertools
import tempfile
import uuid
from pathlib import Path

import pytest

from harness.network import Network, NotPermitted
from harness.server import BIN_DIR, PATIENCE, Server, reserved_port

pytest.register_assert_rewrite(
    "harness.checks", "harness.raw", "harness.raw_rounds", "harness.rounds"
)


def pytest_addoption(parser):
    parser.addoption(
        "--kills", type=int, default=5, help="how often to kill the server during checkpoints"
    )
    parser.addoption("--fault-seed", type=int, default=0, help="for the elastic fault test")


@pytest.fixture(scope="session")
def bin_dir():
    return BIN_DIR


@pytest.fixture(scope="session")
def new_unix_target():
    """Makes unused unix: targets. A path under tmp_path can be too long for a socket."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory(prefix="fanfold-") as directory:
        yield lambda: f"unix:{Path(directory, f'{next(numbers)}.sock')}"


@pytest.fixture
def new_port():
    """Makes loopback ports that belong to this test until it ends."""
    with contextlib.ExitStack() as ports:
        yield lambda: ports.enter_context(reserved_port())


@pytest.fixture
def start_server(new_port, new_unix_target):
    """Starts servers of the test's own, with Server's arguments, on TCP and unix: by default.

    The default port stays reserved after its server stops, so that a client which reconnects
    cannot reach the server of a test that runs in parallel.
    """
    servers = []

    def start(*flags, **options):
        options.setdefault("listen", [f"127.0.0.1:{new_port()}", new_unix_target()])
        servers.append(Server(*flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
        print(server.log)


@pytest.fixture(scope="session")
def server(new_unix_target):
    """A server with default flags, shared by a worker's tests that neither stop nor measure it."""
    server = Server(listen=["127.0.0.1:0", new_unix_target()])
    yield server
    assert server.stop() == 0, server.log


@pytest.fixture
def connect():
    """fanfold.connect, with the clients closed after the test."""
    import fanfold

    clients = []

    def connect(*args, **options):
        clients.append(fanfold.connect(*args, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(server, connect):
    """A TCP client of the common server, in a namespace of its own."""
    return connect(server.tcp, namespace=uuid.uuid4().hex)


@pytest.fixture(params=["tcp", "unix"])
def each_client(request, server, connect):
    """As `client`, once for each transport."""
    return connect(getattr(server, request.param), namespace=uuid.uuid4().hex)


@pytest.fixture
def job_name():
    return uuid.uuid4().hex


@pytest.fixture
def join(connect, job_name):
    """Joins job_name once for each target, as ranks from 0, each with a client of its own."""

    def join(targets, **options):
        options = {"world_size": len(targets), "timeout": PATIENCE} | options
        return [connect(t).join(job_name, rank=rank, **options) for rank, t in enumerate(targets)]

    return join


@pytest.fixture
def network():
    try:
        network = Network()
    except NotPermitted as error:
        pytest.skip(f"network namespaces are not permitted here: {error}")
    with network:
        yield network
