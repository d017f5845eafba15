"""Both clients and the tools against targets.json, and behind an HTTP proxy on loopback.

A name under .invalid is only ever sent to that proxy, so nothing resolves it.
"""

import base64
import contextlib
import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

import fanfold
from harness import tools
from harness.certificates import Authority
from harness.commands import output
from harness.rounds import together

CASES = json.loads(Path(__file__).with_name("targets.json").read_text())
BRIEFLY = ["--warmup=0s", "--duration=1ms"]


@pytest.fixture(autouse=True)
def no_proxy_of_the_developers(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_proxy")]:
        monkeypatch.delenv(name)


def in_python(target, **options):
    try:
        with fanfold.connect(target, **options) as client:
            assert client.run("add", 1, 2) == 3
    except fanfold.Error as error:
        return str(error)
    return None


def in_a_tool(*command):
    def attempt(target, timeout=None, **options):
        flags = tools.flags(options) + ([f"--timeout={timeout}s"] if timeout else [])
        done = tools.run(*command, f"--target={target}", *flags)
        assert done.returncode in (0, 1), done.stderr
        return done.stderr if done.returncode else None

    return attempt


ATTEMPTS = {
    "python": in_python,
    "fanfold": in_a_tool("fanfold", "run", "add", "1", "2"),
    "fanfold-load": in_a_tool("fanfold-load", *BRIEFLY),
}


@pytest.fixture(params=ATTEMPTS)
def failure(request):
    """Makes a call to a target, and gives the text of the failure, or None."""
    return ATTEMPTS[request.param]


def port_of(server):
    return server.tcp.rpartition(":")[2]


def spelled(case, server):
    return case.replace("PORT", port_of(server)).replace("PATH", server.unix.removeprefix("unix:"))


class Proxy:
    """Answers CONNECT with `status`, and on 200 joins the caller to one server, whatever it asked.

    With no status it stays silent.
    """

    def __init__(self, server):
        self.status, self.requests = 200, []
        self._server = ("127.0.0.1", int(port_of(server)))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=[caller], daemon=True).start()

    def _serve(self, caller):
        with caller, contextlib.suppress(OSError):
            request = b""
            while not request.endswith(b"\r\n\r\n") and (more := caller.recv(4096)):
                request += more
            self.requests.append(request.decode())
            if self.status:
                caller.sendall(f"HTTP/1.0 {self.status} Status\r\n\r\n".encode())
            if self.status != 200:
                caller.recv(1)
                return
            with socket.create_connection(self._server) as server:
                threading.Thread(target=self._pump, args=[server, caller], daemon=True).start()
                self._pump(caller, server)

    @staticmethod
    def _pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def proxy(server):
    proxy = Proxy(server)
    with proxy.listener:
        yield proxy
        proxy.listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("case", CASES["plain"])
def test_a_spelling_connects_and_not_through_the_proxy(failure, server, proxy, monkeypatch, case):
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
    assert failure(spelled(case, server)) is None
    assert proxy.requests == []


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_rounds_on_loopback_avoid_each_proxy(server, proxy, monkeypatch, join, variable):
    proxy.status = 403
    monkeypatch.setenv(variable, f"http://{proxy.address}")
    assert [done.stderr for done in tools.run_each(server.tcp) if done.returncode] == []
    (job,) = join([server.tcp])
    assert job.all_reduce(2.0) == 2
    assert proxy.requests == []


@pytest.mark.parametrize("case", CASES["refused"])
def test_a_mistake_is_named(failure, server, case):
    message = failure(spelled(case, server))
    assert "INVALID_ARGUMENT" in message and CASES["refused"][case] in message
    assert "secret" not in message


@pytest.mark.parametrize("case", CASES["tls"])
def test_a_scheme_that_asks_for_tls_never_connects_in_the_clear(failure, server, case):
    message = failure(spelled(case, server))
    assert "UNAVAILABLE" in message and "TLS" in message


def test_tls_by_scheme_or_by_option(failure, start_server, tmp_path):
    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue("server")
    server = start_server("--tls-cert", cert, "--tls-key", key)
    for case in [*CASES["tls"], "http://localhost:PORT"]:
        assert failure(spelled(case, server), tls_ca=authority.cert) is None
    assert "UNAVAILABLE" in failure(f"grpcs://{server.tcp}")


def test_the_scheme_alone_trusts_the_systems_authorities(start_server, tmp_path):
    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue("server")
    target = "grpcs://" + start_server("--tls-cert", cert, "--tls-key", key).tcp
    roots = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(authority.cert)}
    assert [done.stderr for done in tools.run_each(target, **roots) if done.returncode] == []
    use = f"import fanfold; fanfold.connect({target!r}).join('j', rank=0, world_size=1).barrier()"
    output(sys.executable, "-c", use, env=roots)


def test_ranks_that_spell_their_servers_differently_agree(server, start_server, join):
    other = start_server()
    jobs = join([f"{server.tcp},{other.tcp}", f"grpc://{server.tcp}/, http://{other.tcp}"])
    assert together(jobs, lambda job: job.all_reduce(1.0)) == [2, 2]


def test_a_socket_path_is_taken_literally(failure, server, new_unix_target):
    target = new_unix_target() + "%41?#"
    os.symlink(server.unix.removeprefix("unix:"), target.removeprefix("unix:"))
    assert failure(target) is None


@pytest.mark.parametrize(
    ("target", "asked"),
    [("grpc://reducer.invalid:7", "reducer.invalid:7"), ("http://r.invalid/", "r.invalid:80")],
)
def test_another_host_goes_through_the_proxy(failure, proxy, monkeypatch, target, asked):
    monkeypatch.setenv("https_proxy", f"http://me:se%40cret@{proxy.address}/")
    assert failure(target) is None
    assert proxy.requests[0].startswith(f"CONNECT {asked} ")
    assert f"Basic {base64.b64encode(b'me:se@cret').decode()}\r\n" in proxy.requests[0]


@pytest.mark.parametrize("state", ["refusing", "silent", "down"])
def test_a_failure_names_the_proxy_and_not_its_password(failure, proxy, monkeypatch, capfd, state):
    proxy.status = 407 if state == "refusing" else None
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}" if state == "down" else proxy.address
        monkeypatch.setenv("http_proxy", f"http://me:secret@{address}")
        message = failure("reducer.invalid:7", timeout=0.3)
    assert f"the proxy http://{address} from $http_proxy" in message
    assert "TLS" not in message
    assert "secret" not in message + capfd.readouterr().err


@pytest.mark.parametrize("case", CASES["proxies"], ids=str)
def test_which_proxy_python_takes(monkeypatch, case):
    from fanfold._transport.address import parse_address
    from fanfold._transport.proxy import proxy_for

    for name, value in case["set"].items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(parse_address(case["target"]).host)
    assert proxy.url == case["proxy"]
    assert case.get("note", case["proxy"]) in proxy.note
    assert "cret" not in repr(proxy)
