"""Public objects survive pickling, also from one release of the client to another."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.server import PATIENCE, ROOT, environment

SCRIPT = Path(__file__).with_name("pickled_objects.py")
(WHEEL,) = (ROOT / "tests/released/dae1ff7").glob("*.whl")


def run(action, server, folder, released=False):
    env = environment(PYTHONPATH=str(WHEEL)) if released else environment()
    command = [sys.executable, SCRIPT, action, server.tcp, folder]
    imported = subprocess.check_output(command, env=env, text=True, timeout=PATIENCE)
    assert imported.startswith(str(WHEEL)) == released


@pytest.mark.parametrize("writer", ["released", "current"])
def test_both_releases_load_what_either_has_pickled(server, tmp_path, writer):
    run("dump", server, tmp_path, released=writer == "released")
    for released in (True, False):
        run("load", server, tmp_path, released)


def test_only_the_parts_of_a_program_are_pickled_under_private_names(server, tmp_path):
    run("dump", server, tmp_path)
    modules = {
        path.stem: set(re.findall(rb"fanfold\._[a-z_.]+", path.read_bytes()))
        for path in tmp_path.glob("*.pickle")
    }
    parts = {b"fanfold._program", b"fanfold._operands"}
    private = {name: found for name, found in modules.items() if found}
    assert private == {"program": parts, "used_program": parts, "value": parts}
