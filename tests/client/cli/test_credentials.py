import pytest

from harness import tools
from harness.certificates import Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "ca")


def test_health_works_in_the_environment_of_a_secured_server(start_server, authority, tmp_path):
    identity = authority.issue("server", "DNS:reducer.test")
    (tmp_path / "token").write_text("secret\n")
    settings = {
        "FANFOLD_TLS_CERT": str(identity.cert),
        "FANFOLD_TLS_KEY": str(identity.key),
        "FANFOLD_TOKEN_FILE": str(tmp_path / "token"),
    }
    server = start_server(env=settings)
    (tmp_path / "token").unlink()
    over_tls = [f"--target={server.tcp}", f"--tls-ca={authority.cert}"]
    for flags in ([f"--target={server.unix}"], [*over_tls, "--tls-server-name=reducer.test"]):
        assert tools.run("fanfold", "health", *flags, **settings).stdout == "SERVING\n"
    assert tools.run("fanfold", "health", *over_tls, **settings).returncode == 1


def test_a_file_that_cannot_be_used_is_named(fanfold_command, authority, tmp_path):
    cert, key = authority.issue("client")
    locked = tmp_path / "locked.key"
    locked.write_text(key.read_text().replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY"))
    for flags, cause in [
        (["--tls-ca", "absent.pem"], 'CA file: cannot read "absent.pem": No such file'),
        (["--tls-ca", "."], "Is a directory"),
        (["--tls-ca", key], "holds no CERTIFICATE"),
        (["--tls-cert", cert], "together"),
        (["--tls-cert", cert, "--tls-key", cert], "holds no PRIVATE KEY"),
        (["--tls-cert", cert, "--tls-key", locked], "passphrase"),
        (["--tls-cert", cert, f"--tls-key={key.read_text()}"], "must be a path"),
    ]:
        message = fanfold_command("info", *flags, status=1).stderr
        assert cause in message
        assert key.read_text().splitlines()[1] not in message
