"""The samples in the README and the server's pages run as written, on a server of the test's."""

import json
import os
import re
import shlex
import subprocess

import numpy as np

from harness.server import PATIENCE, ROOT, environment


def sample(page, language, word, server):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    return block.replace("127.0.0.1:50051", server.tcp)


def grpcurl_outputs(page, server):
    command = sample(page, "sh", "grpcurl", server)
    reply = json.loads(subprocess.check_output(["bash", "-c", command], timeout=PATIENCE))
    return [output["floats"] for output in reply["outputs"]]


def run_python(page, server, word="connect"):
    names = {}
    exec(sample(page, "python", word, server), names)
    return names


def test_the_grpcurl_lines(server):
    assert grpcurl_outputs("README.md", server) == [[11, 22, 13, 24]]
    assert grpcurl_outputs("docs/protocol.md", server) == [[10, 20, 10, 20], [4, 6]]


def test_the_readme_in_python(server):
    names = run_python("README.md", server, "client.grad")
    with names["client"]:
        assert (names["ds"] == 512).all()


def test_training_a_resident_tensor(server):
    with run_python("docs/resident-tensors.md", server)["client"] as client:
        np.testing.assert_allclose(client.get("w"), [1, 2, 3], rtol=1e-5)


def test_setting_up_tls_and_a_token(server, start_server, bin_dir, tmp_path):
    def shell(script, **settings):
        env = environment(PATH=f"{bin_dir}:{os.environ['PATH']}", **settings)
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env, text=True)

    files, serve, call = (
        sample("docs/security.md", "sh", word, server) for word in ("openssl", "--listen", "export")
    )
    shell(files)
    _program, _listen, _address, *flags = shlex.split(serve.replace("\\\n", ""))
    secured = start_server(*flags, prefix=["env", f"--chdir={tmp_path}"])
    call = call.replace("reducer.example:50051", secured.tcp)
    assert "rounds" in shell(call, FANFOLD_TLS_SERVER_NAME="reducer.example")


def test_the_worked_op_is_the_code_of_the_files_that_it_names():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Adding an op")[2]
    steps = re.findall(r"\*\*\d\..*?`(\S+/\S+)`(.*?)(?=\*\*\d\.)", section, re.DOTALL)
    quoted = [
        (path, block)
        for path, text in steps
        for block in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)
    ]
    assert len(quoted) == 4
    for path, block in quoted:
        assert "".join(block.split()) in "".join((ROOT / path).read_text().split()), path
