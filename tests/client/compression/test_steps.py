"""Compressed steps from Python: every worker holds the bits that `latest` gives."""

import numpy as np
import pytest
import torch

import fanfold
from harness import compression
from harness.checks import Code, assert_same, invalid, refused
from harness.compression import FORMATS
from harness.feedback import Steps, heavy_tailed
from harness.relay import DOWN, UP, Relay
from harness.rounds import MIB, assert_equal, together
from harness.server import PATIENCE

PLAIN = fanfold.SGD(lr=1)
NESTEROV = fanfold.SGD(lr=0.7, momentum=0.9, nesterov=True)


def tree(*seed, size=200_001):
    return {"b": heavy_tailed(1024, [*seed, 0]), "w": heavy_tailed(size, [*seed, 1])}


def step(job, key, deltas, compress="int4", update=PLAIN, **options):
    following, weights = job.step(deltas, key=key, update=update, compress=compress, **options)
    assert following == key + 1
    return weights


@pytest.mark.parametrize("how", FORMATS)
def test_steps_have_the_references_bits_though_the_caller_changes_its_weights(server, join, how):
    jobs, model = join([server.tcp, server.unix], min_workers=2), Steps(tree(9))
    jobs[0].init(model.weights)
    for key in range(4):
        deltas = {rank: tree(key, rank) for rank in range(2)}
        expected = model.step(how, deltas)
        for weights in together(jobs, lambda job, k=key, d=deltas: step(job, k, d[job.rank], how)):
            assert_equal(weights, expected)
            weights["w"][:] = np.nan
        _, weights = jobs[0].latest()
        assert_equal(weights, expected)
        weights["w"][:] = np.nan


@pytest.mark.parametrize("how", FORMATS)
def test_every_dtype_with_momentum_and_averaged_tensors(server, join, how):
    def state(seed):
        floats = ["bfloat16", "float16", "float32", "float64"]
        return {dtype: heavy_tailed((7, 9001), seed, dtype) for dtype in floats} | {
            "steps": np.full(2000, seed),
            "tiny": heavy_tailed(5, seed),
            "variance": heavy_tailed(5000, seed),
        }

    worker, watcher = join([server.tcp] * 2, min_workers=1)
    worker.init(weights := state(9))
    for key in range(4):
        deltas, before = state(key), weights
        deltas["bfloat16"] = deltas["float32"]
        weights = step(worker, key, deltas, how, NESTEROV, average=["variance"])
        assert_equal(weights, watcher.latest()[1])
        assert_same(weights["variance"], before["variance"] - deltas["variance"])
        assert_same(weights["steps"], before["steps"] - key)


def test_torch_weights_with_a_mask_of_infinities(server, join):
    (job,) = join([server.tcp], min_workers=1)
    mask = torch.full((64, 64), -torch.inf).triu(1)
    job.init({"w": torch.ones(4096, dtype=torch.bfloat16), "mask": mask})
    deltas = {"w": torch.full((4096,), 0.25, dtype=torch.bfloat16), "mask": torch.zeros(64, 64)}
    for key in range(3):
        _, weights = job.step(deltas, key=key, update=PLAIN, compress="int8", wait=False).result()
    assert list(weights) == ["w", "mask"]
    assert torch.equal(weights["w"], deltas["w"]) and torch.equal(weights["mask"], mask)


def test_a_worker_that_holds_the_weights_gets_only_their_differences(
    server, join, connect, job_name
):
    encoded, whole = compression.encoded_size("int4", MIB), 4 * MIB
    x = heavy_tailed(MIB, 0)
    with Relay(server.tcp) as relay:
        job, watcher = join([relay.target, server.tcp], min_workers=1)
        job.init({"w": x})

        def check(key, up, down, compress="int4"):
            before = relay.carried.copy()
            assert_equal(step(job, key, {"w": x}, compress), watcher.latest()[1])
            moved = relay.carried - before
            assert (moved[UP], moved[DOWN]) == pytest.approx((up, down), rel=0.02)

        check(0, encoded, whole)
        check(1, encoded, encoded)
        connect(server.tcp).put(f"{job_name}/weights/w", x)
        check(2, encoded, whole)
        check(3, whole, whole, compress=None)
        check(4, encoded, encoded)
        step(watcher, 5, {"w": x})
        job.latest()
        check(6, encoded, encoded)


@pytest.mark.parametrize("size", [2000, 200_001], ids=["raw", "chunked"])
def test_late_refused_and_restarted_workers(server, connect, job_name, size):
    def join(rank):
        options = {"rank": rank, "world_size": 2, "min_workers": 1, "timeout": PATIENCE}
        return connect(server.tcp).join(job_name, **options)

    jobs, model, history = [join(0), join(1)], Steps(tree(99, size=size)), []
    jobs[0].init(model.weights)

    def lead(rank):
        deltas = tree(key := len(history), size=size)
        history.append(model.step("int4", {rank: deltas}))
        assert_equal(step(jobs[rank], key, deltas), history[key])

    def follow(rank, key):
        assert_equal(step(jobs[rank], key, tree(98, size=size)), history[key])

    lead(1), lead(0), lead(0)
    follow(1, 1), follow(1, 2), follow(1, 2)
    lead(1)
    with invalid("not finite"):
        step(jobs[1], 4, tree(4, size=size) | {"b": np.full(1024, np.inf, np.float32)})
    lead(1)

    jobs[1].leave()
    jobs[1] = join(1)
    model.remainders = {key: kept for key, kept in model.remainders.items() if key[0] != 1}
    follow(1, 4)
    lead(1)

    for _ in range(5):
        lead(1)
    with refused(Code.OUT_OF_RANGE):
        follow(0, 3)
    assert_equal(jobs[0].latest()[1], history[-1])
    lead(0)


def test_a_weight_of_0_leaves_the_remainder_alone(server, join):
    jobs, model = join([server.tcp] * 2, min_workers=2), Steps(tree(9))
    jobs[0].init(model.weights)
    for key, weights in enumerate([[1, 3], [0, 1], [2, 2]]):
        deltas = {rank: tree(key, rank) for rank in range(2)}
        futures = [
            job.step(
                deltas[r], key=key, update=PLAIN, weight=weights[r], compress="int4", wait=False
            )
            for r, job in enumerate(jobs)
        ]
        expected = model.step("int4", deltas, weights)
        for future in futures:
            assert_equal(future.result(PATIENCE)[1], expected)


def test_open_steps_go_in_turn(server, join):
    (job,), model = join([server.tcp], min_workers=1), Steps(tree(9))
    job.init(model.weights)
    deltas = [tree(key) for key in range(4)]
    futures = [
        job.step(x, key=key, update=PLAIN, compress="int8", wait=False)
        for key, x in enumerate(deltas)
    ]
    for x, future in zip(deltas, futures, strict=True):
        assert_equal(future.result(PATIENCE)[1], model.step("int8", {0: x}))


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_link_that_is_lost_in_the_middle_of_a_step_changes_no_bit(server, join, direction):
    model = Steps(tree(9, size=MIB))
    with Relay(server.tcp) as relay:
        job, watcher = join([relay.target, server.tcp], min_workers=1)
        job.init(model.weights)
        for key in range(4):
            if key == 2:
                relay.after(MIB // 2, relay.reset, direction)
            deltas = tree(key, size=MIB)
            assert_equal(step(job, key, deltas, "int8"), model.step("int8", {0: deltas}))
        assert relay.resets == 1
        assert_equal(watcher.latest()[1], model.weights)


def test_an_orderly_restart_of_the_server_changes_no_bit(start_server, join, tmp_path):
    server, model = start_server(f"--state-dir={tmp_path}"), Steps(tree(9))
    (job,) = join([server.tcp], min_workers=1)
    job.init(model.weights)
    for key in range(4):
        if key == 2:
            assert server.stop() == 0
            start_server(f"--state-dir={tmp_path}", listen=[server.tcp])
        assert_equal(step(job, key, tree(key)), model.step("int4", {0: tree(key)}))


def test_after_a_crash_differences_are_not_added_to_the_lost_weights(start_server, join, tmp_path):
    def restart():
        return start_server(f"--state-dir={tmp_path}", listen=[server.tcp])

    server = start_server(f"--state-dir={tmp_path}")
    (job,) = join([server.tcp], min_workers=1)
    job.init(tree(9))
    saved = step(job, 0, tree(0))
    assert server.stop() == 0
    server = restart()
    step(job, 1, tree(1))
    server.kill()
    restart()
    key, weights = job.step(tree(2), key=2, update=PLAIN, compress="int4")
    assert (key, job.contributors) == (1, [])
    assert_equal(weights, saved)
    assert_equal(step(job, 1, tree(3)), job.latest()[1])


def test_a_step_that_is_held_back_across_a_crash_gets_the_restored_weights(
    start_server, join, tmp_path
):
    server = start_server(f"--state-dir={tmp_path}")
    (job,) = join([server.tcp], min_workers=1)
    job.init(tree(9))
    for key in range(3):
        step(job, key, tree(key))
    server.kill()
    options = {"update": PLAIN, "compress": "int8", "wait": False}
    futures = [job.step(tree(key), key=key, **options) for key in (3, 4)]
    start_server(f"--state-dir={tmp_path}", listen=[server.tcp])
    for future in futures:
        key, weights = future.result(PATIENCE)
        assert key == 0
        assert_equal(weights, tree(9))


def test_a_bad_format_is_named(server, join):
    (job,) = join([server.tcp], min_workers=1)
    with invalid("compress=", "'fp16'", "float16"):
        step(job, 0, tree(0), "fp16")
