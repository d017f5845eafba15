import json
import os
import re
import socket

import numpy as np
import pytest

import fanfold
from harness.checks import Code, refused
from harness.rounds import together
from harness.server import PATIENCE, wait_until

X = np.ones(3, "f4")


@pytest.fixture
def servers(start_server):
    return [start_server() for _ in range(2)]


@pytest.fixture
def command(fanfold_command, servers):
    flags = [f"--target={servers[0].tcp},{servers[1].tcp}", "--namespace=ours"]
    return lambda verb, *words, **options: fanfold_command(verb, *flags, *words, **options)


@pytest.fixture
def hang(connect, servers, command):
    """Makes a job of 6 ranks, with 4 joined and 3 in a round. Returns a future of that round."""

    jobs = []

    def arrived():
        listed = json.loads(command("jobs", "--json").stdout)
        return [each["arrived"] for job in listed for each in job["open_rounds"]]

    def hang(name):
        client = connect([server.tcp for server in servers], namespace="ours")
        jobs.extend(client.join(name, rank=rank, world_size=6) for rank in (0, 1, 2, 4))
        futures = [jobs[i].all_reduce(X, wait=False) for i in (0, 1, 3)]

        wait_until(lambda: arrived() == [[0, 1, 4]] * 2)
        return futures[0]

    return hang


def test_a_hung_job_shows_who_it_waits_for(command, hang, servers):
    hang("train")
    text = command("jobs").stdout
    assert re.findall('job "train" on (.*)', text) == [server.tcp for server in servers]
    assert re.search(
        r"round 0 \(all_reduce\) open for [\d.]+ s; arrived: 0-1, 4; missing: 2-3, 5", text
    )
    assert re.search(rf" 2 +missing +{os.getpid()} +{re.escape(socket.gethostname())}\n", text)
    assert re.search(r" 4 +arrived ", text)
    assert "not joined: 3, 5" in text

    job = json.loads(command("jobs", "--json").stdout)[1]
    assert (job["target"], job["world_size"], job["min_workers"]) == (servers[1].tcp, 6, 0)
    worker = {"rank": 4, "host": socket.gethostname(), "pid": os.getpid(), "connected": True}
    assert worker in job["workers"]
    assert job["open_rounds"][0]["missing"] == [2, 3, 5]
    assert 0 < job["open_rounds"][0]["age_seconds"] < PATIENCE


def test_a_name_stays_text_and_abort_ends_the_job_on_every_server(command, hang):
    name = '-é"\n\x1b[2J'
    future = hang(name)
    assert 'job "-é\\"\\n\\033[2J" on' in command("jobs").stdout
    assert json.loads(command("jobs", "--json").stdout)[0]["name"] == name
    assert json.loads(command("abort", "--json", "--", name).stdout) == {"aborted": name}
    with refused(Code.ABORTED, "abort"):
        future.result(PATIENCE)
    assert command("jobs").stdout == "no jobs\n"
    assert "NOT_FOUND" in command("abort", "--", name, status=1).stderr
    assert "one job" in command("abort", status=1).stderr


def test_the_job_that_holds_up_a_drain_can_be_seen_and_ended(command, hang, servers):
    future = hang("train")
    servers[0].process.terminate()
    wait_until(lambda: "waiting, up to --drain-timeout" in servers[0].log)
    assert command("health", status=1).stdout == "NOT_SERVING\n"
    assert command("jobs").stdout.count("missing: 2-3, 5") == 2
    command("abort", "train")
    with refused(Code.ABORTED, "abort"):
        future.result(PATIENCE)
    assert servers[0].wait() == 0


def test_weights_go_only_when_asked(command, connect, servers):
    client = connect(servers[0].tcp, namespace="ours")
    job = client.join("outer", world_size=2, min_workers=2)
    job.init({"w": X})
    assert "elastic, min workers 2" in command("jobs").stdout
    command("abort", "outer")
    assert "outer/weights/w" in command("ls").stdout
    command("abort", "outer", "--remove-weights")
    assert client.list() == []


def test_a_server_that_is_down_hides_nothing_on_the_others(command, connect, servers):
    job = connect(servers[1].tcp, namespace="ours").join("train", rank=0, world_size=2)
    servers[0].kill()
    done = command("jobs", status=1)
    assert servers[0].tcp in done.stderr
    assert 'job "train"' in done.stdout
    assert servers[0].tcp in command("abort", "train", status=1).stderr
    with refused(Code.ABORTED, "abort"):
        job.barrier()


def test_an_elastic_job_shows_its_step_and_its_outliers_even_once_all_have_gone(
    command, connect, servers
):
    client = connect(servers[0].tcp, namespace="ours")
    jobs = [client.join("outer", world_size=4, min_workers=3) for _ in range(4)]
    jobs[0].init(np.zeros(4, "f4"))
    deltas = [np.full(4, scale, "f4") for scale in (1, 1000, 1)]
    for key in range(2):
        step = {"key": key, "update": fanfold.SGD(), "clip_norm": 10}
        together(jobs[:3], lambda job, step=step: job.step(deltas[job.rank], **step))
    for job in jobs:
        job.leave()
    wait_until(lambda: not client.jobs())

    text = command("jobs").stdout
    assert "idle, 2 rounds completed\n  step 2\n" in text
    assert re.search("COUNTED +MISSED +REFUSED +CLIPPED +LATE +SENT +NORM +HOST", text)
    assert re.search(r" 1 +gone +\d+ +2 +0 +0 +2 +[\d.]+ s +32 B +2e\+03 ", text)
    assert re.search(r" 3 +gone +\d+ +0 +2 +0 +0 +[\d.]+ s +0 B +- ", text)
    assert re.findall(r"outlier: rank (\d), .* 1000 times", text) == ["1"]
    (listed,) = json.loads(command("jobs", "--json").stdout)
    assert (listed["idle"], listed["steps"]) == (True, {"": 2})
    assert [worker["outlier"] for worker in listed["workers"]] == [False, True, False, False]


def test_a_restarted_server_shows_the_steps_that_it_restored(
    fanfold_command, start_server, connect, tmp_path
):
    server = start_server(f"--state-dir={tmp_path}")
    client = connect(server.tcp)
    client.put("train/step", 7)
    with client.join("outer", world_size=1, min_workers=1) as job:
        for fragment in ("a", "b", "\x1b"):
            job.init(X, fragment=fragment)
        job.step(X, key=0, update=fanfold.SGD(), fragment="\x1b")
    assert server.stop() == 0
    target = start_server(f"--state-dir={tmp_path}").tcp
    assert fanfold_command("jobs", f"--target={target}", "--namespace", "").stdout.splitlines() == [
        f'job "outer" on {target}',
        "  idle since before the server started",
        '  step 0 in fragments "a", "b"',
        '  step 1 in fragment "\\033"',
    ]
