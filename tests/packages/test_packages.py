"""The .deb of the build under test, unpacked outside the checkout, and the wheel's metadata.

scripts/check-deploy installs the .deb for real, and tests/client/python/test_install.py the wheel.
"""

import email
import re
import shutil
import sys
import zipfile

import pytest

import fanfold
from harness.commands import output
from harness.server import BIN_DIR, ROOT

LICENSE = (ROOT / "LICENSE").read_text()


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    output("cpack", "--config", BIN_DIR.parent / "CPackConfig.cmake", "-B", folder)
    (path,) = folder.glob("fanfold_*.deb")
    return path


@pytest.fixture(scope="module")
def prefix(deb):
    output("dpkg-deb", "--extract", deb, deb.parent / "root")
    return deb.parent / "root/usr"


def test_a_cmake_project_runs_the_backward_pass(prefix, server, tmp_path):
    shutil.copy(ROOT / "tests/packages/installed/CMakeLists.txt", tmp_path)
    shutil.copy(ROOT / "client/examples/backward.cc", tmp_path)
    output("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    rules = (tmp_path / "build/build.ninja").read_text()
    assert f"{prefix}/include" in rules
    others = re.sub(rf"{re.escape(str(prefix))}\S*", "", rules)
    assert f"{ROOT}/" not in others and f"{BIN_DIR.parent}/" not in others
    output("cmake", "--build", "build", cwd=tmp_path)
    assert "correct" in output(tmp_path / "build/backward", server.unix)


def test_the_deb_needs_the_libraries_of_its_programs_and_no_more(deb):
    depends = output("dpkg-deb", "--field", deb, "Depends")
    assert "libgrpc++" in depends and "libtbb" in depends and "libzip" in depends
    assert not re.search("-dev|cuda|cublas|nvidia", depends)


def test_the_deb_holds_the_protocol_and_the_licence(prefix):
    assert (prefix / "share/doc/fanfold/copyright").read_text() == LICENSE
    protos = sorted(path.name for path in (prefix / "share/fanfold/proto/fanfold/v1").iterdir())
    assert protos == sorted(path.name for path in (ROOT / "proto/fanfold/v1").iterdir())


def test_everything_has_one_version(deb, prefix, client):
    version = fanfold.__version__
    assert output("dpkg-deb", "--field", deb, "Version").strip() == client.info().version == version
    for program in "fanfold", "fanfold-load", "fanfold-server":
        assert output(prefix / "bin" / program, "--version").split()[-1] == version
    for path in (ROOT / "deploy/kubernetes").rglob("kustomization.yaml"):
        assert f"newTag: {version}\n" in path.read_text()


def test_the_wheel_holds_the_licence(tmp_path):
    for part in "client/python", "proto/fanfold":
        shutil.copytree(ROOT / part, tmp_path / part)
    output(
        sys.executable, "-m", "build", "--no-isolation", "-o", ".", "client/python", cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("*.whl")
    info = zipfile.Path(wheel, f"fanfold-{fanfold.__version__}.dist-info/")
    assert (info / "licenses/LICENSE").read_text() == LICENSE
    metadata = email.message_from_string((info / "METADATA").read_text())
    assert metadata["License-Expression"] == "Apache-2.0"
