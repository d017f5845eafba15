"""Tokens that are limited to a namespace and a role."""

import grpc
import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import raw, tools
from harness.checks import Code, refused
from harness.server import PATIENCE, refusal

LINES = "root\r\nteam-admin namespace=team\n\tteam-worker  role=worker\tnamespace=team \r\n"

ADMIN_CALLS = {
    "put": lambda client: client.put("job/weights/", np.ones(1 << 18)),
    "delete": lambda client: client.delete("job/weights/"),
    "run": lambda client: client.run("add", 1, 2),
    "abort": lambda client: client.abort("job", remove_weights=True),
    "checkpoint": lambda client: client.checkpoint(),
}
WORKER_CALLS = {
    "get": lambda client: client.get("job/step"),
    "list": lambda client: client.list(),
    "jobs": lambda client: client.jobs(idle=True),
    "join": lambda client: client.join("job", world_size=2, min_workers=1),
}


@pytest.fixture
def guarded(start_server, connect, tmp_path):
    """A server that has a job in each of three namespaces."""
    (tmp_path / "tokens").write_text(LINES)
    server = start_server(f"--token-file={tmp_path / 'tokens'}", f"--state-dir={tmp_path}")
    for namespace in ("", "team", "other"):
        client = connect(server.tcp, token="root", namespace=namespace)
        with client.join("job", world_size=2, min_workers=1) as job:
            job.init(np.zeros(2))
    return server


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_worker_may_train_and_look_and_nothing_else(guarded, connect, transport):
    client = connect(getattr(guarded, transport), token="team-worker", namespace="team")
    for call in ADMIN_CALLS.values():
        with refused(Code.PERMISSION_DENIED):
            call(client)
    assert guarded.metric("fanfold_refusals_total") == len(ADMIN_CALLS)
    job = WORKER_CALLS["join"](client)
    assert job.step(np.ones(2), key=0, update=fanfold.SGD(lr=1))[1].tolist() == [-1, -1]
    assert client.get("job/step") == 1 and client.jobs()[0].steps == {"": 1}
    with client.join("strict", rank=0, world_size=1) as strict:
        assert strict.all_reduce(np.ones(1 << 18)).all()


def test_a_workers_init_replaces_nothing(guarded, connect):
    admin = connect(guarded.tcp, token="team-admin", namespace="team")
    admin.put("base/weights/w", 1.0)
    worker = connect(guarded.tcp, token="team-worker", namespace="team")
    with refused(Code.PERMISSION_DENIED, '"base/"'):
        worker.join("base", world_size=1, min_workers=1).init({"w": np.zeros(1)})
    assert admin.get("base/weights/w") == 1
    worker.join("new", world_size=1, min_workers=1).init({"w": np.zeros(1)})


@pytest.mark.parametrize("token", ["team-worker", "team-admin"])
@pytest.mark.parametrize("namespace", ["", "other", "team/", "Team"])
def test_no_other_namespace_can_be_seen_or_changed(guarded, connect, token, namespace):
    client = connect(guarded.tcp, token=token, namespace=namespace)
    for call in (ADMIN_CALLS | WORKER_CALLS).values():
        with refused(Code.PERMISSION_DENIED, "namespace"):
            call(client)
    assert len(connect(guarded.tcp, token="root", namespace="other").list()) == 2


def test_an_admin_of_a_namespace_may_do_all_there_but_write_a_checkpoint(guarded, connect):
    client = connect(guarded.tcp, token="team-admin", namespace="team")
    for name in ("put", "run", "delete", "abort"):
        ADMIN_CALLS[name](client)
    assert client.list() == []
    with refused(Code.PERMISSION_DENIED, "checkpoint"):
        client.checkpoint()


@pytest.mark.parametrize(
    ("method", "request_message"),
    [
        ("Put", pb.PutRequest(name_space="team", tensor=pb.Tensor(name="x", floats=[1]))),
        ("Delete", pb.DeleteRequest(name_space="team", name="job/step")),
        ("Run", pb.RunRequest(name_space="team")),
        ("Get", pb.GetRequest(name_space="other", name="job/step")),
        ("List", pb.ListRequest(name_space="other")),
    ],
)
def test_the_unary_methods_are_guarded_too(guarded, method, request_message):
    with raw.channel(guarded.tcp) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/fanfold.v1.Runtime/{method}")(
            request_message.SerializeToString(),
            timeout=PATIENCE,
            metadata=[("authorization", "Bearer team-worker")],
        )
    assert caught.value.code() == Code.PERMISSION_DENIED


def test_a_client_may_be_given_the_servers_line(guarded, tmp_path, monkeypatch):
    (path := tmp_path / "mine").write_text(
        "#\n# ours\n#old role=worker\nteam-worker namespace=team role=worker\n"
    )
    words = f"--target={guarded.tcp}", "--namespace=team", f"--token-file={path}"
    assert 'job "job"' in tools.run("fanfold", "jobs", *words).stdout
    assert "PERMISSION_DENIED" in tools.run("fanfold", "rm", "job/step", *words).stderr
    monkeypatch.setenv("FANFOLD_TOKEN_FILE", str(path))
    monkeypatch.setenv("FANFOLD_TARGET", guarded.tcp)
    with fanfold.connect(namespace="team") as client:
        assert client.get("job/step") == 0


def test_a_comment_is_no_token_and_a_doubtful_one_is_reported(start_server, connect, tmp_path):
    (tmp_path / "tokens").write_text("#\n# gone\n#gone role=worker\n#s3cret\n")
    server = start_server(f"--token-file={tmp_path / 'tokens'}")
    for token in ("#", "gone", "#gone"):
        with refused(Code.UNAUTHENTICATED):
            connect(server.tcp, token=token)
    assert connect(server.tcp, token="#s3cret").list() == []
    assert "token 1 in" in server.log and "starts with #" in server.log


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("s3cret role=wroker", "role= must be worker or admin"),
        ("s3cret namspace=team", "only namespace=NAME and role=ROLE"),
        ("s3cret namespace = team", "no spaces"),
        ('s3cret namespace="team"', "no quotes"),
        ("s3cret role=worker role=admin", "twice"),
        ("role=worker s3cret=", "must start with the token"),
        ("s3cret,role=worker", "a space before each setting"),
        ("#s3cret\nother role=worker", "for a comment, put a space"),
        ("# s3cret", "holds no token"),
        ("s3cret\ns3cret role=worker", "repeats an earlier one"),
    ],
)
def test_a_line_that_could_grant_more_than_was_meant_stops_the_start(tmp_path, line, words):
    (tmp_path / "tokens").write_text(line)
    log = refusal(f"--token-file={tmp_path / 'tokens'}")
    assert words in log and "s3cret" not in log
