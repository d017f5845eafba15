"""Fragments, `out`, and elastic rounds through shared memory, from both clients."""

import numpy as np
import pytest

import fanfold
from harness.checks import Code, assert_same, invalid, refused
from harness.raw_rounds import wait_for_arrivals
from harness.rounds import MIB, assert_equal, noise, ranks_named, together
from harness.workers import COMMANDS, filled

ALONE = {"world_size": 1, "min_workers": 1}
PAIR = {"world_size": 2, "min_workers": 2}
PLAIN = {"lr": 1}


def targets_of(servers):
    return ",".join(server.tcp for server in servers)


def test_each_fragment_has_its_own_weights_step_and_state(server, new_worker, language, job_name):
    worker = new_worker(language).join(server.tcp, job_name, **ALONE)
    for fragment, value in {"": 10, "a": 20, "a/b%": 30}.items():
        worker.call("init", tensors={"w": filled(value)}, fragment=fragment)
    step = {"tensors": {"w": filled(1)}, "sgd": {"lr": 1, "momentum": 0.5}}
    assert worker.call("step", key=0, fragment="a", **step) == {"w": 19}
    assert worker.call("step", key=1, fragment="a", **step) == {"w": 17.5}
    assert worker.call("step", key=0, fragment="a/b%", **step) == {"w": 29}
    assert (worker.call("latest"), worker.step) == ({"w": 10}, 0)
    assert (worker.call("latest", fragment="a"), worker.step) == ({"w": 17.5}, 2)
    with refused(Code.FAILED_PRECONDITION, 'fragment "unknown"', "no weights"):
        worker.call("latest", fragment="unknown")
    with invalid("128 bytes"):
        worker.call("latest", fragment="é" * 65)


def test_a_fragment_that_waits_holds_up_no_other(server, join):
    jobs = join([server.tcp] * 2, min_workers=2)
    for fragment in "ab":
        jobs[0].init(np.zeros(1), fragment=fragment)
    step = {"key": 0, "update": fanfold.SGD(lr=1)}
    waiting = jobs[0].step(np.ones(1), fragment="a", wait=False, **step)
    assert together(jobs, lambda job: job.step(np.ones(1), fragment="b", **step)) == [(1, -1)] * 2
    assert not waiting.done()
    assert jobs[1].step(np.full(1, 3.0), fragment="a", **step) == waiting.result() == (1, -2)


def test_both_clients_spread_fragments_over_the_servers_alike(start_server, connect, new_worker):
    servers = [start_server() for _ in range(3)]
    workers = [new_worker(each).join(targets_of(servers), "job", **PAIR) for each in COMMANDS]
    homes = {"": 0, "0": 0, "1": 1, "5": 2, "a": 1, "b": 2, "é": 1, "a10": 2, "9" * 30: 0}
    for fragment in homes:
        for worker, value in zip(workers, (1, 3), strict=True):
            worker.call("init", tensors={"w": filled(10)}, fragment=fragment)
            worker.begin("step", tensors={"w": filled(value)}, key=0, sgd=PLAIN, fragment=fragment)
        assert [worker.result() for worker in workers] == [{"w": 8}] * 2
        assert [worker.contributors for worker in workers] == [[0, 1]] * 2
    for index, server in enumerate(servers):
        (job,) = connect(server.tcp).jobs()
        assert job.steps == {fragment: 1 for fragment, home in homes.items() if home == index}

    connect(targets_of(servers)).abort("job", remove_weights=True)
    assert [connect(server.tcp).list() for server in servers] == [[]] * 3


def test_a_worker_with_other_servers_is_told_with_both_ranks(start_server, new_worker, language):
    servers = [start_server() for _ in range(2)]
    first = new_worker(language).join(targets_of(servers), "job", **PAIR)
    second = new_worker(language).join(servers[0].tcp, "job", **PAIR)
    first.call("init", tensors={"w": filled(1)}, fragment="0")
    with refused(Code.FAILED_PRECONDITION, "the same servers") as refusal:
        second.call("init", tensors={"w": filled(1)}, fragment="1")
    assert ranks_named(refusal.value.message) == {0, 1}


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"average": ["w"]}, "average"),
        ({"merge": "median"}, "merge median"),
        ({"clip_norm": 2.5}, "clip_norm 2.5"),
        ({"fragment": "b"}, 'fragment "a"'),
    ],
)
def test_workers_that_disagree_are_told_with_both_ranks(
    server, new_worker, language, job_name, other, words
):
    first, second = (new_worker(language).join(server.tcp, job_name, **PAIR) for _ in range(2))
    step = {"tensors": {"w": filled(1)}, "key": 0, "sgd": PLAIN, "fragment": "a"}
    first.call("init", tensors=step["tensors"], fragment="a")
    first.begin("step", **step)
    wait_for_arrivals(server.tcp, job_name, [0])
    with pytest.raises(fanfold.Error, match=words) as refusal:
        second.call("step", **(step | other))
    assert ranks_named(refusal.value.message) == {0, 1}
    assert second.call("step", **step) == first.result() == {"w": 0}


def test_a_timeout_names_a_rank_that_waits_in_another_fragment(server, join, job_name):
    first, second = join([server.tcp] * 2, min_workers=2)
    for fragment in "ab":
        first.init(np.zeros(1), fragment=fragment)
    step = {"key": 0, "update": fanfold.SGD()}
    second.step(np.ones(1), fragment="b", wait=False, **step)
    wait_for_arrivals(server.tcp, job_name, [1])
    with refused(Code.ABORTED, "rank 0", 'rank 1 has stepped fragment "b" instead'):
        first.step(np.ones(1), fragment="a", timeout=0.05, **step)


@pytest.mark.parametrize("compress", [None, "int4"])
def test_fragments_give_the_bits_of_the_whole_model(client, compress):
    model = {name: noise(5000, "f4", seed) for seed, name in enumerate("abc")}
    whole, parted = (client.join(name, **ALONE) for name in ("whole", "parted"))
    whole.init(model)
    for name in model:
        parted.init({"w": model[name]}, fragment=name)
    options = {"update": fanfold.SGD(lr=0.7, momentum=0.9), "compress": compress}
    for key in range(4):
        deltas = {name: noise(5000, "f4", [key, seed]) for seed, name in enumerate(model)}
        _, expected = whole.step(deltas, key=key, **options)
        for name in model:
            _, weights = parted.step({"w": deltas[name]}, key=key, fragment=name, **options)
            assert_same(weights["w"], expected[name])


@pytest.mark.parametrize("compress", [None, "bfloat16"])
@pytest.mark.parametrize(("transport", "path"), [("tcp", "lane"), ("unix", "shared")])
def test_large_steps_take_the_fast_path_into_out(
    start_server, new_worker, language, transport, path, compress
):
    server = start_server()
    workers = [new_worker(language).join(getattr(server, transport), "j", **PAIR) for _ in range(2)]
    sizes = {"a": 3 * MIB // 4 + 5, "b": 0, "c": 7, "d": MIB}

    def model(value):
        return {name: filled(value, size, "f4") for name, size in sizes.items()}

    def values(weights):
        return {float(weights[name]) for name in "acd"}

    workers[0].call("init", tensors=model(100))
    for key in range(3):
        for worker, delta in zip(workers, (1, 3), strict=True):
            step = {"key": key, "sgd": PLAIN, "compress": compress, "out": model(-1)}
            worker.begin("step", tensors=model(delta), **step)
        assert [values(worker.result()) for worker in workers] == [{98 - 2 * key}] * 2
    assert values(workers[1].call("latest", out=model(-1))) == {94}
    # A late call's result comes with no upload.
    assert values(workers[0].call("step", tensors=model(50), **step)) == {94}
    moved = server.moved_bytes()
    assert moved[path] > 0.98 * moved.total()


@pytest.mark.parametrize("size", [4, MIB])
def test_an_out_that_does_not_fit_fails_only_its_call(server, new_worker, language, job_name, size):
    new_worker(language).join(server.tcp, job_name, world_size=2, min_workers=1).call(
        "init", tensors={"w": filled(5, size)}
    )
    worker = new_worker(language).join(server.unix, job_name, world_size=2, min_workers=1)
    with invalid("out", "float32", "float64"):
        worker.call("latest", out={"w": filled(0, size, "f4")})
    step = {"tensors": {"w": filled(1, size)}, "key": 0, "sgd": PLAIN}
    with invalid("out", str(size + 1)):
        worker.call("step", out={"w": filled(0, size + 1)}, **step)
    assert (worker.call("latest"), worker.step) == ({"w": 5}, 0)
    assert worker.call("step", **step) == {"w": 4}


def test_out_may_be_the_deltas_or_the_last_weights(each_client):
    job = each_client.join("job", **ALONE)
    start = {"w": noise(MIB, "f4", 0), "b": noise(3, "f8", 1)}
    job.init(start)
    step = {"update": fanfold.SGD(lr=1)}
    deltas = {name: x / 2 for name, x in start.items()}
    _, weights = job.step(deltas, key=0, out=deltas, **step)
    assert weights["w"] is deltas["w"]
    assert_equal(deltas, {name: x / 2 for name, x in start.items()})
    job.step({name: x / 4 for name, x in start.items()}, key=1, out=weights, **step)
    assert_equal(weights, {name: x / 4 for name, x in start.items()})


def test_a_refused_upload_leaves_the_pipe_in_step(server, new_worker, language, job_name):
    worker = new_worker(language).join(server.unix, job_name, **ALONE)
    worker.call("init", tensors={"w": filled(5, 4 * MIB)})
    for key in range(3):
        with invalid("not finite"):
            worker.call("step", tensors={"w": filled(np.nan, 4 * MIB)}, key=key, sgd=PLAIN)
        assert worker.call("step", tensors={"w": filled(1, 4 * MIB)}, key=key, sgd=PLAIN) == {
            "w": 4 - key
        }


def test_abort_warns_of_a_server_that_it_cannot_reach(start_server, connect):
    servers = [start_server() for _ in range(2)]
    client = connect(targets_of(servers))
    with client.join("job", **ALONE):
        servers[1].kill()
        with pytest.warns(UserWarning, match=servers[1].tcp):
            client.abort("job")
