"""Weights that the server keeps for a job: init, latest, step, and restarts."""

import numpy as np
import pytest
import torch

import fanfold
from harness.checks import Code, assert_same, invalid, refused
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import assert_equal, begin, noise, together
from harness.server import PATIENCE

STEPS = 12
PLAIN = fanfold.SGD(lr=1.0)
TOLERANCES = {"f4": {"rtol": 1e-4, "atol": 1e-5}, "f8": {"rtol": 1e-11, "atol": 1e-12}}
OPTIMIZERS = {
    "sgd": (fanfold.SGD(lr=0.1), lambda w: torch.optim.SGD(w, lr=0.1)),
    "nesterov": (
        fanfold.SGD(lr=0.7, momentum=0.9, nesterov=True),
        lambda w: torch.optim.SGD(w, lr=0.7, momentum=0.9, nesterov=True),
    ),
    "adam": (fanfold.Adam(), lambda w: torch.optim.Adam(w)),
    "adamw": (
        fanfold.Adam(lr=0.01, beta1=0.8, beta2=0.95, epsilon=1e-3, weight_decay=0.1),
        lambda w: torch.optim.AdamW(w, lr=0.01, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1),
    ),
}


def model(*seed, size=7):
    return {"f4": noise((size, 3), "f4", seed) / 100, "f8": noise(5, "f8", seed) / 100}


def follow(make_optimizer, start, gradients):
    """PyTorch's weights after these gradients."""
    weights = {name: torch.tensor(array) for name, array in start.items()}
    optimizer = make_optimizer(weights.values())
    for gradient in gradients:
        for name in weights:
            weights[name].grad = torch.tensor(gradient[name], dtype=weights[name].dtype)
        optimizer.step()
    return weights


def assert_close(weights, expected):
    for name, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(weights[name], expected[name], **tolerance)


@pytest.mark.parametrize(
    ("optimizer", "size"), [*((name, 7) for name in OPTIMIZERS), ("nesterov", 100_000)]
)
def test_steps_follow_pytorch_on_the_weighted_mean(server, join, optimizer, size):
    update, theirs = OPTIMIZERS[optimizer]
    start = model(size=size)
    deltas = [[model(key, rank, 1, size=size) for rank in range(3)] for key in range(STEPS)]

    def train(job):
        job.init(start)
        step, weights = job.latest()
        while step < STEPS:
            delta = deltas[step][job.rank]
            step, weights = job.step(delta, key=step, update=update, weight=job.rank + 1)
        return weights

    results = together(join([server.tcp, server.unix, server.tcp], min_workers=3), train)
    means = [{n: np.average([d[n] for d in ds], 0, [1, 2, 3]) for n in start} for ds in deltas]
    assert_close(results[0], follow(theirs, start, means))
    for weights in results[1:]:
        assert_equal(weights, results[0])


def test_the_first_init_wins_and_nothing_works_before_it(server, join):
    first, second = join([server.tcp] * 2, min_workers=1)
    for call in (first.latest, lambda: first.step(model(), key=0, update=PLAIN)):
        with refused(Code.FAILED_PRECONDITION, "init"):
            call()
    first.init(model(1))
    second.init(model(2))
    step, weights = second.latest()
    assert step == 0
    assert_equal(weights, model(1))


def test_a_key_is_applied_once_however_often_it_is_sent(server, join):
    (job,) = join([server.tcp], min_workers=1)
    job.init(np.zeros(3))
    for key in range(6):
        for delta in (-1.0, -100.0):
            step, weights = job.step(np.full(3, delta), key=key, update=PLAIN)
            assert (step, weights.tolist()) == (key + 1, [key + 1] * 3)
    step, weights = job.step(np.ones(3), key=2, update=PLAIN)
    assert (step, weights.tolist(), job.contributors) == (3, [3] * 3, [0])
    with refused(Code.OUT_OF_RANGE):
        job.step(np.ones(3), key=1, update=PLAIN)
    with refused(Code.FAILED_PRECONDITION, "7", "6"):
        job.step(np.ones(3), key=7, update=PLAIN)
    assert job.all_reduce(np.ones(1), key=5) == [1]
    assert job.latest()[1].tolist() == [6] * 3


def test_integer_weights_have_the_mean_subtracted_or_are_left_alone(server, join):
    (job,) = join([server.tcp], min_workers=1)
    job.init({"w": np.float32([1]), "seen": np.int64([10]), "fixed": np.int32([3])})
    deltas = {"w": np.float32([1]), "seen": np.int64([-5])}
    weights = job.step(deltas, key=0, update=fanfold.SGD(lr=0.5))[1]
    assert {name: w.item() for name, w in weights.items()} == {"w": 0.5, "seen": 15, "fixed": 3}


@pytest.mark.parametrize(
    ("deltas", "update", "word"),
    [
        ({"f4": model()["f4"]}, PLAIN, "f8"),
        (model() | {"extra": np.ones(1)}, PLAIN, "extra"),
        (model(size=8), PLAIN, "f4"),
        (model() | {"f4": np.ones((7, 3), "f8")}, PLAIN, "float64"),
        (model(), fanfold.SGD(lr=1.0, nesterov=True), "momentum"),
    ],
    ids=["missing", "extra", "shape", "dtype", "settings"],
)
def test_a_bad_step_changes_nothing(server, join, deltas, update, word):
    (job,) = join([server.tcp], min_workers=1)
    job.init(model())
    with invalid(word):
        job.step(deltas, key=0, update=update)
    step, weights = job.step(model(), key=0, update=PLAIN)
    assert step == 1 and not any(w.any() for w in weights.values())


def test_ranks_must_agree_on_the_optimizer(server, join, job_name):
    jobs = join([server.tcp] * 2, min_workers=2)
    jobs[0].init(np.zeros(1))
    first = begin(jobs[0].step, np.ones(1), key=0, update=PLAIN)
    wait_for_arrivals(server.tcp, job_name, [0])
    for other in (fanfold.Adam(lr=1.0), fanfold.SGD(lr=0.5)):
        with invalid("rank 0", "rank 1"):
            jobs[1].step(np.ones(1), key=0, update=other)
    jobs[1].step(np.ones(1), key=0, update=PLAIN)
    assert first.result(PATIENCE)[1] == [-1]


def test_weights_outlive_their_workers_until_they_are_removed(client):
    def join():
        return client.join("a/b%", world_size=1, min_workers=1)

    job = join()
    job.init({"w": np.zeros(2)})
    job.step({"w": np.ones(2)}, key=0, update=fanfold.SGD(lr=1.0, momentum=0.5))
    job.leave()
    assert_same(client.get("a%2Fb%25/weights/w"), -np.ones(2))

    job = join()
    job.init({"w": np.zeros(2)})
    assert job.latest()[0] == 1
    job.leave()
    client.put("a%2Fb%25 is not the job's", 1)
    client.abort("a/b%", remove_weights=True)
    assert [handle.name for handle in client.list()] == ["a%2Fb%25 is not the job's"]


@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
@pytest.mark.parametrize(("ending", "resumed"), [("kill", 4), ("stop", 7)])
def test_a_plain_loop_rides_out_a_restart_with_its_optimizer_state(
    start_server, new_unix_target, connect, tmp_path, optimizer, ending, resumed
):
    update, theirs = OPTIMIZERS[optimizer]
    flags, listen = f"--state-dir={tmp_path}", [new_unix_target()]
    server = start_server(flags, listen=listen)
    client = connect(server.unix)
    job = client.join("job", world_size=1, min_workers=1, timeout=PATIENCE)
    job.init(model())
    keys, epoch = [], job.epoch

    def train(step, until):
        while step < until:
            keys.append(step)
            step, weights = job.step(model(step, 1), key=step, update=update)
        return weights

    train(0, 4)
    client.checkpoint()
    train(4, 7)
    getattr(server, ending)()
    rest = begin(train, 7, STEPS)
    start_server(flags, listen=listen)
    weights = rest.result(PATIENCE)

    assert job.epoch != epoch
    assert keys == [*range(7), *([7] if resumed < 7 else []), *range(resumed, STEPS)]
    assert_close(weights, follow(theirs, model(), [model(key, 1) for key in range(STEPS)]))
