"""What `fanfold` draws on a terminal, and leaves out elsewhere."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess

import numpy as np
import pytest

import fanfold
from harness.relay import Relay
from harness.server import BIN_DIR, PATIENCE, environment


@contextlib.contextmanager
def on_terminal(*words):
    """The running tool, and a function that reads its screen until that matches a pattern."""
    ours, theirs = pty.openpty()
    command = [BIN_DIR / "fanfold", *words]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment()) as tool:

        def read_until(pattern):
            text = ""
            while not (found := re.search(pattern, text)):
                assert select.select([ours], [], [], PATIENCE)[0], text
                text += os.read(ours, 1).decode()
            return found

        try:
            yield tool, read_until
        finally:
            tool.kill()
            os.close(ours)
            os.close(theirs)


def test_watch_redraws_and_outlasts_a_server(start_server, connect):
    server = start_server()
    with on_terminal("jobs", "--watch", f"--target={server.tcp}") as (_, read_until):
        read_until("\x1b\\[H\x1b\\[Jno jobs")
        job = connect(server.tcp).join("job", world_size=1, min_workers=1)
        job.init(1.0)
        job.step(1.0, key=0, update=fanfold.SGD())
        read_until("step 1\r\n")
        server.kill()
        read_until("UNAVAILABLE")
        start_server(listen=[server.tcp])
        read_until("no jobs|elastic")


def test_watch_gives_a_pipe_one_line_of_json_after_another(server, job_name):
    command = [BIN_DIR / "fanfold", "jobs", "--watch", "--json", f"--target={server.tcp}"]
    env = environment(FANFOLD_NAMESPACE=job_name)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as tool:
        assert [json.loads(tool.stdout.readline()) for _ in range(2)] == [[], []]
        tool.stdout.close()
        tool.wait(PATIENCE)


@pytest.mark.parametrize(
    "words", [["put", "x"], ["put", "--all"], ["run", "sum"], ["grad", "sum"]], ids=str
)
def test_a_long_upload_shows_its_progress(start_server, tmp_path, words):
    np.savez(tmp_path / "x.npz", x=np.ones(16 << 20, "f4"))
    with Relay(start_server("--lanes=off").tcp) as relay:
        relay.after(8 << 20, relay.silence)
        with on_terminal(*words, tmp_path / "x.npz", f"--target={relay.target}") as (tool, read):
            assert 0 < int(read(r"sent [\d.]+ MiB of 64 MiB \((\d+)%\)")[1]) < 100
            relay.resume()
            read("\r\x1b\\[K(DTYPE|float32)")
            assert tool.wait(PATIENCE) == 0
