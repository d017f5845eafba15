"""pip installs the package from a path, a git URL, a wheel and a source distribution."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from harness.server import ROOT, environment

pytestmark = pytest.mark.install

OLDEST_PROTOBUF = "protobuf==3.20.3"

USE = """
import sys, numpy as np, fanfold
assert fanfold.__file__.startswith(sys.argv[1]), fanfold.__file__
x = np.arange(1 << 20, dtype="f4")
for target in sys.argv[2:]:
    client = fanfold.connect(target)
    assert np.array_equal(client.run("add", x, 1), x + 1)
    assert client.grad("mul", x[:3], x[2], upstream=1)[1] == 3
    assert "add" in client.info().ops
"""


def run(*command, cwd=None, **settings):
    # Any attempt to compile fails.
    env = environment(CC="false", CXX="false", **settings)
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def pip(*args):
    run(sys.executable, "-m", "pip", *args)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the parts of the working tree that the package is built from."""
    root = tmp_path_factory.mktemp("checkout")
    built = shutil.ignore_patterns("*.binpb", "__pycache__")
    for part in ("client/python", "proto/fanfold"):
        shutil.copytree(ROOT / part, root / part, ignore=built)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Import"]):
        run("git", *step, cwd=root)
    return root


def assert_works(site, server):
    run(sys.executable, "-c", USE, site, server.tcp, server.unix, PYTHONPATH=str(site))


def test_from_a_path_into_an_empty_environment(checkout, server, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    python = tmp_path / "bin" / "python"
    pip("--python", python, "install", "--no-compile", checkout / "client" / "python")
    run(python, "-I", "-c", USE, tmp_path, server.tcp, server.unix)


def test_from_a_git_url_beside_the_oldest_protobuf(checkout, server, tmp_path):
    url = f"git+{checkout.as_uri()}#subdirectory=client/python"
    pip("install", "--no-build-isolation", "--no-deps", "--target", tmp_path, url, OLDEST_PROTOBUF)
    assert_works(tmp_path, server)


def test_from_a_wheel_made_from_the_source_distribution(checkout, server, tmp_path):
    package = checkout / "client" / "python"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, package)
    (wheel,) = tmp_path.glob("fanfold-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "fanfold/py.typed" in archive.namelist()
    pip("install", "--no-index", "--no-deps", "--target", tmp_path / "site", wheel)
    assert_works(tmp_path / "site", server)
