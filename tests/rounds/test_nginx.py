"""Jobs behind a real nginx, set up as docs/operating.md says."""

import re
import socket
import subprocess
import time

import numpy as np
import pytest

import fanfold
from harness import compression, tools, tour
from harness.certificates import Authority
from harness.checks import Code, assert_same, refused
from harness.relay import Relay
from harness.rounds import MIB, noise
from harness.server import PATIENCE, ROOT, wait_until
from harness.workers import COMMANDS, filled

# Nothing is written outside the test's folder.
CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; fastcgi_temp_path .; proxy_temp_path .; scgi_temp_path .;
  uwsgi_temp_path .;
  {server}
}}
"""
PAIR = {"world_size": 2, "min_workers": 2}


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def nginx(tmp_path, new_port):
    """Starts one before an upstream, and returns its target. Keywords override directives.

    With `identity`, clients need TLS. With `upstream_ca`, nginx uses TLS to reach the server too.
    """
    processes = []

    def start(upstream, identity=None, upstream_ca=None, **directives):
        (block,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.S)
        port = new_port()
        directives["grpc_pass"] = f"grpc://{upstream}"
        if upstream_ca:
            directives["grpc_pass"] = (
                f"grpcs://{upstream}; grpc_ssl_verify on; grpc_ssl_name localhost;"
                f"grpc_ssl_trusted_certificate {upstream_ca}"
            )
        for name, value in directives.items():
            block, count = re.subn(rf"\b{name} [^;]+;", f"{name} {value};", block)
            assert count == 1, name
        listen = f"listen 127.0.0.1:{port}"
        if identity:
            listen = (
                f"ssl_certificate {identity.cert}; ssl_certificate_key {identity.key}; {listen} ssl"
            )
        block, count = re.subn(r"\blisten \S+", listen, block)
        assert count == 1
        (tmp_path / "nginx.conf").write_text(CONFIGURATION.format(server=block))
        processes.append(subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf"]))
        wait_until(lambda: processes[-1].poll() is not None or accepts(port))
        assert processes[-1].poll() is None
        return f"127.0.0.1:{port}"

    yield start
    for process in processes:
        process.kill()
        process.wait(PATIENCE)


@pytest.mark.parametrize("limit", ["grpc_read_timeout", "client_body_timeout"])
@pytest.mark.serial
def test_a_stream_that_is_reset_while_idle_is_a_lost_link(
    start_server, nginx, new_worker, language, limit
):
    server = start_server()
    near = new_worker(language).join(server.tcp, "job", **PAIR)
    far = new_worker(language).join(nginx(server.tcp, **{limit: "300ms"}), "job", **PAIR)

    def wait_for_resets(count):
        wait_until(lambda: server.log.count("was lost") >= count)

    wait_for_resets(1)
    far.begin("all_reduce", tensors={"x": filled(10)}, key=0)
    wait_for_resets(2)
    assert near.call("all_reduce", tensors={"x": filled(1)}, key=0) == far.result() == {"x": 11}


@pytest.fixture(params=["plain", "TLS to nginx", "TLS throughout"])
def proxied(request, start_server, nginx, tmp_path):
    """A server, the target of its proxy, and the authority that clients must trust there."""
    if request.param == "plain":
        server = start_server()
        return server, nginx(server.tcp), None
    authority = Authority(tmp_path, "ca")
    identity = authority.issue("server")
    if request.param == "TLS to nginx":
        server = start_server()
        return server, nginx(server.tcp, identity), authority.cert
    server = start_server(f"--tls-cert={identity.cert}", f"--tls-key={identity.key}")
    return server, nginx(server.tcp, identity, authority.cert), authority.cert


def test_the_manuals_settings_carry_everything_in_chunks(proxied, new_worker):
    server, target, tls_ca = proxied
    tour.everything([new_worker(language) for language in COMMANDS], [target] * 2, tls_ca)
    assert server.moved_bytes()["lane"] == 0 and "was lost" not in server.log


@pytest.mark.parametrize(
    ("how", "terms", "options"), [("int8", {}, {}), ("int4", {"min_workers": 2}, {"key": 0})]
)
def test_compressed_rounds_pass_the_proxy(proxied, new_worker, how, terms, options):
    server, target, tls_ca = proxied
    workers, period, repeats = [new_worker(language) for language in COMMANDS], 768, 3001
    parts = [noise(period, "f4", rank) for rank in range(2)]  # Of whole blocks.
    tour.join(workers, [target] * 2, tls_ca, **terms)
    for worker, part in zip(workers, parts, strict=True):
        tensors = {"x": filled(part, repeats, "f4")}
        worker.begin("all_reduce", tensors=tensors, compress=how, period=period, **options)
    for worker in workers:
        assert_same(worker.result()["x"], compression.all_reduce(how, parts))
    assert server.moved_bytes()["grpc"] < 1.05 * 4 * compression.encoded_size(how, period * repeats)


@pytest.mark.serial
def test_a_worker_does_not_wait_for_lanes_that_the_proxy_refuses(proxied, new_worker, language):
    _, target, tls_ca = proxied
    worker = new_worker(language)
    worker.call("leave")  # Its process has started once this returns.
    start = time.monotonic()
    tour.join([worker], [target], tls_ca)
    worker.call("put", tensors={"x": filled(1, MIB // 8)})
    assert time.monotonic() - start < 1  # A lane that got no answer would cost 2 s.


@pytest.mark.serial
def test_a_client_goes_on_after_its_idle_stream_was_reset(start_server, nginx, connect):
    server = start_server()
    client = connect(nginx(server.tcp, grpc_read_timeout="300ms"))
    client.put("x", np.ones(1))
    with client.join("job", world_size=1, min_workers=1):  # Its stream is the younger one.
        wait_until(lambda: "was lost" in server.log)
    assert client.get("x") == 1


@pytest.mark.serial
def test_a_request_whose_stream_is_reset_has_lost_its_link(start_server, nginx, connect):
    server = start_server("--max-batch-delay=1h")  # No program is ever run.
    target = nginx(server.tcp, client_body_timeout="500ms")
    client = connect(target)
    x = client.put("x", 1)
    with refused(Code.UNAVAILABLE):
        client.run("neg", x, timeout=PATIENCE)
    assert "UNAVAILABLE" in tools.run("fanfold", "run", "neg", "1", f"--target={target}").stderr


def test_a_worker_rides_out_a_restart_behind_the_proxy(start_server, nginx, new_worker, language):
    server = start_server()
    with Relay(server.tcp) as relay:
        worker = new_worker(language).join(nginx(relay.target), "job", world_size=1, min_workers=1)
        relay.upstream = None
        server.kill()
        worker.begin("all_reduce", tensors={"x": filled(1)}, key=0)
        relay.upstream = start_server().tcp
        assert worker.result() == {"x": 1}


@pytest.mark.serial
def test_a_call_that_the_proxy_cuts_every_time_says_so(
    server, nginx, new_worker, language, job_name
):
    target = nginx(server.tcp, client_max_body_size="64k")
    worker = new_worker(language).join(target, job_name, world_size=1, min_workers=1, timeout=1)
    with pytest.raises(fanfold.Error, match="the call had been cut off"):
        worker.call("all_reduce", tensors={"x": filled(1, MIB)}, key=0)
