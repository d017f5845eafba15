"""The training examples in client/examples."""

import re
import subprocess
import sys

import pytest

from harness.server import ROOT, environment

EXAMPLES = ROOT / "client" / "examples"


def output_of(*arguments, target):
    command = [sys.executable, *map(str, arguments)]
    env = environment(FANFOLD_TARGET=target)
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy_in(output):
    return float(re.findall(r"test accuracy (\S+)", output)[-1])


def test_ddp_learns_and_int8_costs_less_than_half_a_point(server):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "ddp.py", "--epochs=1"]
    plain, int8 = (
        accuracy_in(output_of(*torchrun, "--nproc-per-node=2", *script, *flags, target=server.unix))
        for flags in ([], ["--compress=int8"])
    )
    assert plain > 0.8 and abs(int8 - plain) < 0.005


@pytest.mark.parametrize("flags", [[], ["--compress=int4"]], ids=["plain", "int4"])
def test_local_sgd_learns_through_a_kill_and_leaves_nothing_behind(start_server, connect, flags):
    server = start_server()
    output = output_of(EXAMPLES / "local_sgd.py", "--steps=8", *flags, target=server.tcp)
    assert "rank 3 is killed at step 2" in output
    assert "step 3 from ranks [0, 1, 2]\n" in output
    assert "step 8 from ranks [0, 1, 2, 3]\n" in output
    assert accuracy_in(output) > 0.75
    assert connect(server.tcp).list() == []
