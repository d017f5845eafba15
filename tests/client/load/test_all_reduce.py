import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import tools
from harness.rounds import begin
from harness.server import wait_until


def load(target, line, status=0):
    words = ["--workload=allreduce", "--warmup=0", "--json", f"--target={target}", *line.split()]
    done = tools.run("fanfold-load", *words)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("--size 4KiB --concurrency 8", "tcp"),
        ("--size 3MB --world-size 3", "tcp"),
        ("--size 3MB --world-size 2", "unix"),
        ("--size 3MB --world-size 2 --shared-buffers", "unix"),
    ],
)
def test_every_rank_in_one_process(server, line, transport):
    report = json.loads(load(getattr(server, transport), f"{line} --rounds 12").stdout)
    assert (report["requests"], report["errors"]) == (12, 0)
    moved = report["size_bytes"] * report["requests_per_second"] / 1e9
    assert report["gigabytes_per_second"] == pytest.approx(moved, abs=0.002)


@pytest.mark.parametrize(
    ("compress", "shrinkage"), [("int8", 3.93), ("int4", 7.1), ("bfloat16", 2), ("float16", 2)]
)
def test_compressed_rounds_pass_the_check_and_move_fewer_bytes(start_server, compress, shrinkage):
    server = start_server()
    line = f"--size 4MB --world-size 2 --concurrency 2 --rounds 6 --compress {compress}"
    report = json.loads(load(server.tcp, line).stdout)
    assert (report["requests"], report["errors"]) == (6, 0)
    assert (report["compress"], report["path"]) == (compress, "lanes")
    expected = 2 * 2 * 6 * 4e6 / shrinkage
    wait_until(lambda: server.moved_bytes()["lane"] > 0.99 * expected)
    assert server.moved_bytes()["lane"] < 1.01 * expected


@pytest.mark.parametrize(
    ("lanes", "transport", "flags", "path", "metric"),
    [
        ("on", "tcp", "", "lanes", "lane"),
        ("off", "tcp", "", "chunks", "grpc"),
        ("on", "unix", "--compress none", "shared_memory", "shared"),
        ("on", "unix", "", "shared_memory", "shared"),
        ("on", "unix", "--compress int8", "chunks", "grpc"),
    ],
)
def test_the_report_names_the_path_that_the_bytes_took(
    start_server, lanes, transport, flags, path, metric
):
    server = start_server(f"--lanes={lanes}")
    done = load(getattr(server, transport), f"--size 3MB --world-size 2 --rounds 2 {flags}")
    assert json.loads(done.stdout)["path"] == path
    moved = server.moved_bytes()
    assert moved[metric] > 0.99 * moved.total()


def test_ranks_in_processes_of_their_own_stop_together(server, start_server):
    second = start_server()
    targets = f"{server.tcp},{second.tcp}"
    line = "--size 2MiB --world-size 2 --job apart --concurrency 1,2"
    with ThreadPoolExecutor() as pool:
        lines = [f"{line} --rank 0 --duration 50ms", f"{line} --rank 1 --duration 1h"]
        outputs = [done.stdout for done in pool.map(lambda own: load(targets, own), lines)]
    counts = [[json.loads(row)["requests"] for row in rows.splitlines()] for rows in outputs]
    assert counts[0] == counts[1]
    assert second.metric("fanfold_rounds_total", outcome="completed") > sum(counts[0]) > 0


def test_a_wrong_sum_fails_the_run(server, connect, job_name):
    def contribute_zeros(job):
        job.barrier()
        job.all_reduce(np.zeros((), "i4"), op="min")
        job.barrier()
        job.all_reduce(np.zeros(256, "f4"))
        job.barrier()
        job.all_reduce(np.zeros((), "i4"), op="min")

    other = begin(contribute_zeros, connect(server.tcp).join(job_name, rank=1, world_size=2))
    done = load(server.tcp, f"--size 1KiB --world-size 2 --job {job_name} --rank 0 --rounds 1", 1)
    other.result()
    assert json.loads(done.stdout)["wrong"] == 1


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("--size 6", 2, "multiple of 4"),
        ("--size 2G", 2, "--size"),
        ("--size 1000GiB", 1, "memory"),
        ("--compress zip", 2, "int8, int4, bfloat16 or float16"),
        ("--rank 0", 2, "--job"),
        ("--rate 10", 2, "not for --workload allreduce"),
        ("--job j --rank 4", 1, "rank"),
        ("--job alone --rank 0 --timeout 100ms", 1, "ABORTED"),
    ],
)
def test_a_mistake_in_a_job_is_named(server, line, status, cause):
    assert cause in load(server.tcp, line, status).stderr
