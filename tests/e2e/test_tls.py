"""TLS and mutual TLS, from Python and both tools."""

import itertools
import socket
import ssl
import subprocess
import types

import numpy as np
import pytest

from harness import tools
from harness.certificates import Authority
from harness.checks import Code, assert_same, invalid, refused
from harness.rounds import MIB, together
from harness.server import PATIENCE, Server, refusal

BOM = b"\xef\xbb\xbf"
SAVED = {
    "CRLF": lambda pem: pem.replace(b"\n", b"\r\n"),
    "BOM and CRLF": lambda pem: BOM + pem.replace(b"\n", b"\r\n"),
    "no last newline": bytes.rstrip,
    "notes and blank lines": lambda pem: b"Bag Attributes\n  friendlyName: x\n\n" + pem + b"\n\n",
}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ours, theirs = Authority(folder, "ours"), Authority(folder, "theirs")
    return types.SimpleNamespace(
        authority=ours,
        ca=ours.cert,
        other_ca=theirs.cert,
        server=ours.issue("server"),
        client=ours.issue("client"),
        stranger=theirs.issue("stranger"),
    )


def serving_as(identity):
    return [f"--tls-cert={identity.cert}", f"--tls-key={identity.key}"]


def presenting(identity):
    return {"tls_cert": identity.cert, "tls_key": identity.key}


@pytest.fixture(scope="module")
def servers(pki, new_unix_target):
    flags = {"tls": [], "mutual": [f"--tls-client-ca={pki.ca}"]}
    servers = {
        name: Server(*serving_as(pki.server), *more, listen=["127.0.0.1:0", new_unix_target()])
        for name, more in flags.items()
    }
    yield servers
    assert [server.stop() for server in servers.values()] == [0, 0]


def assert_all_are_served(connect, target, **settings):
    clients, x = [connect(target, **settings) for _ in range(2)], np.ones(MIB, "f4")
    assert_same(clients[0].run("neg", x), -x)
    jobs = [client.join("job", rank=rank, world_size=2) for rank, client in enumerate(clients)]
    assert_same(together(jobs, lambda job: job.all_reduce(x))[1], 2 * x)
    together(jobs, lambda job: job.leave())
    for done in tools.run_each(target, *tools.flags(settings)):
        assert done.returncode == 0, done.stderr


def assert_all_are_refused(connect, target, words, **settings):
    with refused(Code.UNAVAILABLE, target) as caught:
        connect(target, **settings)
    messages = [caught.value.message]
    for done in tools.run_each(target, *tools.flags(settings)):
        assert done.returncode > 0
        messages.append(done.stderr.splitlines()[-1])
    for message in messages:
        assert any(word in message for word in words), message


def test_tls(servers, pki, connect):
    assert_all_are_served(connect, servers["tls"].tcp, tls_ca=pki.ca)


def test_mutual_tls(servers, pki, connect):
    assert_all_are_served(connect, servers["mutual"].tcp, tls_ca=pki.ca, **presenting(pki.client))


def test_a_unix_socket_stays_plain_whatever_the_settings(servers, pki, connect):
    assert_all_are_served(connect, servers["mutual"].unix, tls_ca=pki.other_ca)


def test_the_tools_read_the_environment(servers, pki):
    settings = {
        "FANFOLD_TLS_CA": str(pki.ca),
        "FANFOLD_TLS_CLIENT_CERT": str(pki.client.cert),
        "FANFOLD_TLS_CLIENT_KEY": str(pki.client.key),
    }
    for done in tools.run_each(servers["mutual"].tcp, **settings):
        assert done.returncode == 0, done.stderr


def test_a_client_without_tls_is_told_of_it(servers, connect):
    assert_all_are_refused(connect, servers["tls"].tcp, ["TLS"])


def test_a_client_with_tls_never_falls_back_to_plain(server, pki, connect):
    assert_all_are_refused(connect, server.tcp, ["TLS", "handshake"], tls_ca=pki.ca)


def test_a_server_from_another_authority_is_not_trusted(servers, pki, connect):
    assert_all_are_refused(connect, servers["tls"].tcp, ["certificate"], tls_ca=pki.other_ca)


def test_mutual_tls_refuses_no_certificate_and_a_strangers(servers, pki, connect):
    for identity in ({}, presenting(pki.stranger)):
        target = servers["mutual"].tcp
        assert_all_are_refused(connect, target, ["certificate"], tls_ca=pki.ca, **identity)


def test_the_servers_name_is_checked_and_may_be_given(start_server, pki, connect):
    server = start_server(*serving_as(pki.authority.issue("named", "DNS:reducer.test")))
    assert_all_are_refused(connect, server.tcp, ["name"], tls_ca=pki.ca)
    assert_all_are_served(connect, server.tcp, tls_ca=pki.ca, tls_server_name="reducer.test")


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_another_tls_library_gets_http2_and_nothing_below_1_2(servers, pki):
    def handshake(highest):
        context = ssl.create_default_context(cafile=pki.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        context.set_ciphers("DEFAULT:@SECLEVEL=0")
        context.minimum_version, context.maximum_version = ssl.TLSVersion.TLSv1, highest
        host, port = servers["tls"].tcp.split(":")
        with (
            socket.create_connection((host, port), PATIENCE) as plain,
            context.wrap_socket(plain, server_hostname=host) as secured,
        ):
            return secured.version(), secured.selected_alpn_protocol()

    assert handshake(ssl.TLSVersion.TLSv1_3) == ("TLSv1.3", "h2")
    with pytest.raises(OSError):
        handshake(ssl.TLSVersion.TLSv1_1)


@pytest.mark.parametrize("way", SAVED)
def test_pem_files_as_people_save_them(start_server, pki, connect, tmp_path, way):
    def saved(*paths):
        copy = tmp_path / f"my {paths[-1].name}"
        copy.write_bytes(SAVED[way](b"".join(path.read_bytes() for path in paths)))
        return copy

    own, bundle = pki.server._make(map(saved, pki.server)), saved(pki.ca)
    server = start_server(*serving_as(own), f"--tls-client-ca={bundle}")
    both = saved(pki.client.key, pki.client.cert)
    assert_all_are_served(connect, server.tcp, tls_ca=bundle, tls_cert=both, tls_key=both)


@pytest.fixture(scope="module")
def bad(pki):
    """Files that are not what a flag needs."""
    folder = pki.ca.parent
    files = {name: folder / name for name in ("missing", "empty", "der", "encrypted", "expired")}
    files["empty"].touch()
    files["der"].write_bytes(ssl.PEM_cert_to_DER_cert(pki.server.cert.read_text()))
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:secret", "-in", pki.server.key]
    subprocess.run([*encrypt, "-out", files["encrypted"]], check=True)
    expire = ["openssl", "x509", "-days", "0", "-in", pki.server.cert, "-signkey", pki.server.key]
    subprocess.run([*expire, "-out", files["expired"]], check=True)
    return files | {"folder": folder, "a key": pki.client.key, "a certificate": pki.server.cert}


@pytest.mark.parametrize(
    ("flag", "file"),
    [
        *itertools.product(["cert", "client-ca"], ["missing", "empty", "folder", "der", "a key"]),
        *itertools.product(["key"], ["missing", "empty", "encrypted", "a certificate", "a key"]),
        ("cert", "expired"),
    ],
)
def test_a_bad_file_stops_the_start_and_its_flag_is_named(pki, bad, flag, file):
    log = refusal(*serving_as(pki.server), f"--tls-{flag}={bad[file]}")
    assert f"--tls-{flag}" in log
    assert pki.client.key.read_text().splitlines()[1] not in log


def test_half_a_setup_stops_the_start(pki):
    cert, key = serving_as(pki.server)
    assert "--tls-key" in refusal(cert)
    assert "--tls-cert" in refusal(key)
    assert "--tls-cert" in refusal(f"--tls-client-ca={pki.ca}")


@pytest.mark.parametrize("file", ["missing", "empty", "der"])
def test_a_clients_bad_file_is_named(servers, bad, connect, file):
    target = servers["tls"].tcp
    with invalid(str(bad[file])):
        connect(target, tls_ca=bad[file])
    for done in tools.run_each(target, f"--tls-ca={bad[file]}"):
        assert done.returncode > 0 and str(bad[file]) in done.stderr


def test_a_clients_certificate_needs_its_key(servers, pki, connect):
    target, settings = servers["mutual"].tcp, {"tls_ca": pki.ca, "tls_cert": pki.client.cert}
    with invalid("tls_key"):
        connect(target, **settings)
    for done in tools.run_each(target, *tools.flags(settings)):
        assert done.returncode > 0 and "key" in done.stderr
