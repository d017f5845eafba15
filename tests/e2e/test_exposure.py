"""What a server lays open unless it is told otherwise: ports, sockets, files and its log."""

import datetime
import json
import os
import stat

import pytest

from harness import tools
from harness.certificates import Authority
from harness.checks import invalid
from harness.server import refusal

PERMISSIVE = ["sh", "-c", 'umask 0; exec "$@"', "sh"]


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_beyond_loopback_is_refused_without_tls_even_with_a_token(network, tmp_path):
    host = network.add_host()
    (tmp_path / "token").write_text("secret")
    for address in ("0.0.0.0:0", "[::]:0", f"{host.address}:0", f"127.0.0.1:0,{host.address}:0"):
        log = refusal(f"--token-file={tmp_path}/token", listen=[address], prefix=host.prefix)
        assert "--insecure" in log and "--tls-cert" in log


@pytest.mark.parametrize("secure", [True, False], ids=["tls", "insecure"])
def test_another_host_is_served_with_tls_or_when_asked(network, start_server, tmp_path, secure):
    near, far = network.add_host(), network.add_host()
    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue("server", f"IP:{far.address}")
    flags = [f"--tls-cert={cert}", f"--tls-key={key}"] if secure else ["--insecure"]
    start_server(*flags, listen=["0.0.0.0:50051"], prefix=far.prefix)
    trust = [f"--tls-ca={authority.cert}"] * secure
    for done in tools.run_each(f"{far.address}:50051", *trust, prefix=near.prefix):
        assert done.returncode == 0, done.stderr


def test_by_default_it_listens_only_on_loopback(network, start_server):
    server = start_server(listen=[], metrics=None, prefix=network.add_host().prefix)
    with open(f"/proc/{server.process.pid}/net/tcp") as v4, open(f"{v4.name}6") as v6:
        sockets = [line.split() for line in [*v4, *v6]]
    listening = {fields[1] for fields in sockets if fields[3] == "0A"}
    assert {address[-13:] for address in listening} == {f"0100007F:{p:04X}" for p in (50051, 9464)}


@pytest.mark.parametrize(("flags", "mode"), [([], 0o600), (["--socket-mode=660"], 0o660)])
def test_sockets_and_state_are_private_under_any_umask(
    start_server, connect, tmp_path, flags, mode
):
    state = tmp_path / "new" / "state"
    server = start_server(f"--state-dir={state}", *flags, prefix=PERMISSIVE)
    client = connect(server.unix)
    client.put("w", 1)
    client.checkpoint()
    path = server.unix.removeprefix("unix:")
    assert (mode_of(path), mode_of(f"{path}.shm")) == (mode, mode)
    assert {mode_of(file) for file in state.iterdir()} == {0o600}
    assert mode_of(state) == 0o700


@pytest.mark.parametrize(
    "flag",
    [
        "--socket-mode=rw",
        "--socket-mode=999",
        "--socket-mode=7777",
        "--log-format=xml",
        "--keepalive=0s",
        "--keepalive=30",
        "--keepalive=-1s",
        "--drain-timeout=1,5s",
        "--memory-limit=2G",
        "--state-dir=/dev/null/state",
    ],
)
def test_a_bad_setting_is_named(flag):
    assert flag.partition("=")[0] in refusal(flag)


def test_an_unwritable_state_directory_is_named(tmp_path):
    tmp_path.chmod(0o500)
    as_any_user = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    log = refusal(f"--state-dir={tmp_path}", prefix=as_any_user)
    assert "--state-dir" in log and str(tmp_path) in log


FORGED = 'job"}\n{"level":"error","message":"forged"}\n\x1b[2J'


def fail_a_job(server, connect):
    client = connect(server.tcp, namespace=FORGED)
    job = client.join(FORGED, rank=0, world_size=1)
    with invalid():
        job.all_reduce({FORGED: [1.0]}, op=FORGED)
    with client.join(FORGED, rank=0, world_size=2):
        client.abort(FORGED)
    assert server.stop() == 0


def test_json_logs_hold_one_object_a_line(start_server, connect, tmp_path):
    odd = tmp_path / os.fsdecode(b'state "\\\n\xff')
    server = start_server("--log-format=json", f"--state-dir={odd}")
    connect(server.tcp).put("w", 1)
    fail_a_job(server, connect)
    restarted = start_server("--log-format=json", f"--state-dir={odd}")
    for entry in map(json.loads, (server.log + restarted.log).splitlines()):
        assert set(entry) == {"time", "level", "message"} and entry["message"] != "forged"
        time = datetime.datetime.fromisoformat(entry["time"])
        assert abs(datetime.datetime.now(datetime.timezone.utc) - time).total_seconds() < 600


def test_grpcs_own_complaints_and_a_failed_start_are_json_too(server):
    lines = refusal("--log-format=json", listen=[server.tcp]).splitlines()
    assert [entry["level"] for entry in map(json.loads, lines)][-1] == "error"


def test_a_jobs_name_cannot_forge_a_line_of_the_text_log(start_server, connect):
    server = start_server()
    fail_a_job(server, connect)
    assert "forged" in server.log and "\x1b" not in server.log
    assert not [line for line in server.log.splitlines() if line.startswith("{")]
