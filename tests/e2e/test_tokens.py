"""Bearer tokens, from Python, both tools and the bare protocol."""

import contextlib
import subprocess

import grpc
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import raw, tools
from harness.checks import Code, refused
from harness.rounds import together
from harness.server import PATIENCE, refusal

TOKEN, NEXT, WRONG = "k3Jq+9/xT0ken-current=", "r0tated.Next_token", "a-Wr0ng-guess"
SAVED = {
    "no newline": TOKEN.encode(),
    "CRLF": f"{TOKEN}\r\n{NEXT}\r\n".encode(),
    "BOM": f"{TOKEN}\r\n".encode("utf-8-sig"),
    "spaces and blank lines": f"\n  \n {TOKEN}\t \n\n".encode(),
}
UNUSABLE = {
    "empty": b"",
    "over 1 MiB": f"{TOKEN}\n".encode() * 50_000,
    "blank": b"\r\n \n",
    "UTF-16": f"{TOKEN}\r\n".encode("utf-16"),
    "not ASCII": f"“{TOKEN}”\n".encode(),
}


@pytest.fixture
def token_file(tmp_path):
    def write(content):
        path = tmp_path / f"token {len(list(tmp_path.iterdir()))}"
        path.write_bytes(content)
        return f"--token-file={path}"

    return write


@pytest.fixture
def guarded(start_server, token_file):
    """A server that takes TOKEN and NEXT, and must show no token that it has seen."""
    server = start_server(token_file(f"{TOKEN}\n{NEXT}\n".encode()))
    yield server
    shown = server.scrape()
    assert server.stop() == 0
    assert not [token for token in (TOKEN, NEXT, WRONG) if token[:8] in shown + server.log]


def status_of(target, path, *values):
    """Of a call that sends one empty message, with these values of `authorization`."""
    metadata = [("authorization", value) for value in values]
    with raw.channel(target) as channel:
        call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=PATIENCE)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code()


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_either_token_is_served(guarded, connect, token_file, transport):
    target = getattr(guarded, transport)
    clients = [connect(target, token=token) for token in (TOKEN, NEXT)]
    assert clients[0].run("neg", np.ones(1 << 20, "f4"))[-1] == -1
    jobs = [client.join("job", rank=rank, world_size=2) for rank, client in enumerate(clients)]
    assert together(jobs, lambda job: job.all_reduce(np.ones(1)).item()) == [2, 2]
    for done in tools.run_each(target, token_file(NEXT.encode())):
        assert done.returncode == 0, done.stderr
    assert guarded.metric("fanfold_refusals_total", reason="token") == 0


@pytest.mark.parametrize("transport", ["tcp", "unix"])
@pytest.mark.parametrize("token", [None, WRONG])
def test_no_token_and_a_wrong_one_are_refused(guarded, connect, token_file, transport, token):
    target = getattr(guarded, transport)
    with refused(Code.UNAUTHENTICATED, "token") as caught:
        connect(target, token=token)
    assert WRONG not in str(caught.value)
    for done in tools.run_each(target, *([token_file(token.encode())] if token else [])):
        assert done.returncode > 0 and "UNAUTHENTICATED" in done.stderr
        assert WRONG not in done.stdout + done.stderr
    assert guarded.metric("fanfold_refusals_total", reason="token") >= 4


def test_every_method_of_both_services_needs_it(guarded):
    files = {pb.RunRequest.DESCRIPTOR.file, pb.JoinRequest.DESCRIPTOR.file}
    services = [service for file in files for service in file.services_by_name.values()]
    paths = [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]
    assert {"/fanfold.v1.Runtime/Stream", "/fanfold.v1.Rounds/AbortJob"} < set(paths)
    for path in paths:
        assert status_of(guarded.tcp, path) == Code.UNAUTHENTICATED, path
        assert status_of(guarded.tcp, path, f"Bearer {TOKEN}") != Code.UNAUTHENTICATED, path


def test_only_a_whole_token_passes(guarded):
    def info(value):
        return status_of(guarded.tcp, "/fanfold.v1.Runtime/Info", value)

    for token in ("", TOKEN[:-1], TOKEN[1:], TOKEN + "x", TOKEN.lower(), TOKEN + NEXT):
        assert info(f"Bearer {token}") == Code.UNAUTHENTICATED, token
    assert info(TOKEN) == info(f"Basic {TOKEN}") == Code.UNAUTHENTICATED
    assert info(f"Bearer {TOKEN}") == info(f"bearer {NEXT}") == Code.OK


def test_health_and_reflection_need_none(guarded):
    assert tools.run("fanfold", "health", f"--target={guarded.tcp}").returncode == 0
    command = ["grpcurl", "-plaintext", guarded.tcp, "list"]
    assert "fanfold.v1.Rounds" in subprocess.check_output(command, text=True, timeout=PATIENCE)


def test_a_client_does_not_show_its_token(guarded, connect):
    client = connect(guarded.tcp, token=TOKEN)
    assert TOKEN not in repr(client) + repr(client.join("job", rank=0, world_size=1))


@pytest.mark.parametrize("way", SAVED)
def test_token_files_as_people_save_them(start_server, connect, token_file, way):
    flag = token_file(SAVED[way])
    server = start_server(flag)
    assert status_of(server.tcp, "/fanfold.v1.Runtime/Info", f"Bearer {TOKEN}") == Code.OK
    assert status_of(server.tcp, "/fanfold.v1.Runtime/Info", "Bearer ") == Code.UNAUTHENTICATED
    for done in tools.run_each(server.tcp, FANFOLD_TOKEN_FILE=flag.partition("=")[2]):
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("text", [f"{TOKEN}\n", f"\ufeff{TOKEN}\r\n"], ids=["newline", "BOM"])
def test_python_takes_a_token_as_it_was_read_from_a_file(guarded, connect, text):
    assert connect(guarded.tcp, token=text).list() == []


@pytest.mark.parametrize("way", [*UNUSABLE, "missing"])
def test_an_unusable_token_file_is_named_and_not_shown(server, token_file, tmp_path, way):
    flag = token_file(UNUSABLE[way]) if way in UNUSABLE else f"--token-file={tmp_path}/missing"
    log = refusal(flag)
    assert "--token-file" in log and TOKEN[:8] not in log
    for done in tools.run_each(server.tcp, flag):
        assert done.returncode > 0 and TOKEN[:8] not in done.stderr
        assert "--token-file" in done.stderr or str(tmp_path) in done.stderr
