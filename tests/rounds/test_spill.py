"""Contributions that go to disk, and the memory that an elastic job takes."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import fanfold
from harness.checks import Code, assert_same, refused
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import MIB, noise, reduced, together
from harness.server import refusal, wait_until

NESTEROV = fanfold.SGD(lr=0.7, momentum=0.9, nesterov=True)


def spill_files(server, folder):
    def target(link):
        try:
            return os.readlink(link)
        except FileNotFoundError:
            return ""

    links = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return sum(target(link).startswith(str(folder)) for link in links)


@pytest.mark.parametrize(
    "options",
    [{}, {"merge": "median"}, {"clip_norm": 1}, {"compress": "bfloat16"}],
    ids=lambda options: next(iter(options), "mean"),
)
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_spilling_changes_no_bit(
    server, start_server, join, job_name, tmp_path, transport, options
):
    count = 6
    tight = start_server("--memory-limit=48MiB", "--threads=2", f"--spill-dir={tmp_path}")
    shapes = {"a": (1025, 1023), "b": (3,), "c": (400_001,)}
    deltas = [{n: noise(shape, "f4", rank) for n, shape in shapes.items()} for rank in range(count)]

    def train(server):
        jobs = join([getattr(server, transport)] * count, min_workers=count)
        jobs[0].init(deltas[0])
        for key in range(2):
            step = {"key": key, "update": NESTEROV, **options}
            early = [job.step(deltas[job.rank], wait=False, **step) for job in jobs[1:]]
            wait_for_arrivals(server.tcp, job_name, list(range(1, count)))
            assert (spill_files(server, tmp_path) > 0) == (server is tight)
            _, weights = jobs[0].step(deltas[0], **step)
            assert all(future.result()[0] == key + 1 for future in early)
        return weights

    for spilled, kept in zip(train(tight).values(), train(server).values(), strict=True):
        assert_same(spilled, kept)
    wait_until(lambda: spill_files(tight, tmp_path) == 0)
    assert not list(tmp_path.iterdir())


def test_an_all_reduce_far_past_the_memory_limit(start_server, join, tmp_path):
    server = start_server("--memory-limit=32MiB", f"--spill-dir={tmp_path}")
    parts = [noise(2 * MIB, "f4", rank) for rank in range(12)]
    jobs = join([server.tcp] * len(parts), min_workers=len(parts))
    for result in together(jobs, lambda job: job.all_reduce(parts[job.rank], key=0)):
        assert_same(result, reduced(parts))


def test_memory_does_not_grow_with_the_workers(start_server, join, tmp_path):
    server, count, size = start_server(f"--spill-dir={tmp_path}"), 12, 32 * MIB
    jobs = join([server.tcp] * count, min_workers=count)
    ones = np.ones(size // 4, "f4")
    jobs[0].init(ones)
    idle = server.memory_bytes() - size
    for key in range(3):
        together(jobs, lambda job, key=key: job.step(ones, key=key, update=NESTEROV)[0])
    # The weights, their momentum, and 4 contributions. Holding them all would take 15.
    server.assert_peak_under(idle + 8 * size)


def test_a_full_spill_disk_fails_one_contribution_and_names_the_folder(
    start_server, join, job_name, tmp_path
):
    # A limit on file size fails as a full disk does, and needs no privileges.
    flags = "--memory-limit=40MiB", "--threads=2", f"--spill-dir={tmp_path}"
    server = start_server(*flags, prefix=["prlimit", "--fsize=100000"])
    jobs = join([server.tcp] * 3, min_workers=1, straggler_wait=60)
    ones = np.ones(2 * MIB, "f4")
    jobs[0].init(ones)
    step = {"key": 0, "update": fanfold.SGD(lr=1)}
    first = jobs[0].step(ones, wait=False, **step)
    wait_for_arrivals(server.tcp, job_name, [0])
    for job in jobs[1:]:
        with refused(Code.RESOURCE_EXHAUSTED, str(tmp_path), f"rank {job.rank}"):
            job.step(ones * 100, **step)
        job.leave()
    assert not first.result()[1].any()
    assert server.metric("fanfold_spills_total", outcome="failed") == 2
    assert server.metric("fanfold_spilled_bytes_total") == 0


def test_a_spill_directory_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in refusal(f"--spill-dir={tmp_path / 'file'}")


def test_weights_that_cannot_fit_are_refused_at_init_with_their_size(start_server, connect):
    server = start_server("--memory-limit=32MiB")
    job = connect(server.tcp).join("job", world_size=1, min_workers=1)
    with refused(Code.RESOURCE_EXHAUSTED, "needs 40 MiB", "--memory-limit is 32 MiB"):
        job.init(np.zeros(10 * MIB, "f4"))
    assert server.moved_bytes().total() < MIB


def test_fragments_that_cannot_all_fit_are_refused_at_the_first_step(start_server, connect):
    job = connect(start_server("--memory-limit=64MiB").tcp).join("j", world_size=1, min_workers=1)
    part = np.ones(MIB, "f4")
    for fragment in "01234567":
        job.init(part, fragment=fragment)
    with refused(Code.RESOURCE_EXHAUSTED, "64 MiB for its weights and state"):
        job.step(part, key=0, update=NESTEROV, fragment="0")
    for fragment in "01234567":
        assert not job.step(part, key=0, update=fanfold.SGD(lr=1), fragment=fragment)[1].any()


@pytest.mark.parametrize("compress", [None, "int8", "bfloat16"])
@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_the_limit_that_a_refusal_asks_for_is_enough(start_server, connect, transport, compress):
    def train(limit):
        client = connect(getattr(start_server(f"--memory-limit={limit}"), transport))
        job, weights = client.join("job", world_size=1, min_workers=1), np.ones(8 * MIB, "f4")
        job.init(weights)
        for key in range(6):
            step, _ = job.step(weights, key=key, update=NESTEROV, compress=compress)
        return step

    with pytest.raises(fanfold.Error, match="must be at least") as refusal:
        train("80MiB")
    assert train(re.search(r"at least (\d+MiB)", refusal.value.message)[1]) == 6


def test_a_worker_that_leaves_takes_no_room_from_the_others(start_server, join, tmp_path):
    server = start_server("--memory-limit=94MiB", "--threads=2", f"--spill-dir={tmp_path}")
    jobs, part = join([server.tcp] * 3, min_workers=2, straggler_wait=60), np.ones(4 * MIB, "f4")
    for fragment in "abcd":
        jobs[0].init(part, fragment=fragment)
    for key in range(5):
        if key == 2:
            jobs.pop().leave()
        step = {"key": key, "update": fanfold.SGD(lr=1), "wait": False}
        calls = [job.step(part, fragment=fragment, **step) for fragment in "abcd" for job in jobs]
        assert all((call.result()[1] == -key).all() for call in calls)


def test_with_no_disk_to_spill_to_contributions_use_the_room_of_the_new_state(start_server, join):
    server = start_server("--memory-limit=140MiB", "--threads=2", prefix=["prlimit", "--fsize=1"])
    jobs, ones = join([server.tcp] * 4, min_workers=4), np.ones(4 * MIB, "f4")
    jobs[0].init(ones)
    for key in range(3):
        calls = [job.step(ones, key=key, update=fanfold.Adam(lr=0.25), wait=False) for job in jobs]
        np.testing.assert_allclose(calls[-1].result()[1][:3], 0.75 - key / 4, rtol=1e-5)


def test_a_large_models_results_are_kept_only_for_workers_that_need_them(server, join):
    fast, slow = join([server.tcp] * 2, min_workers=1)
    ones, step = np.ones(5 * MIB, "f4"), {"update": fanfold.SGD(lr=1)}
    for job in (fast, slow):
        job.init(ones)
    for key in range(3):
        fast.step(ones, key=key, **step)
    assert not slow.step(ones, key=0, **step)[1].any()
    slow.latest()
    fast.step(ones, key=3, **step)
    with refused(Code.OUT_OF_RANGE):
        slow.step(ones, key=1, **step)
