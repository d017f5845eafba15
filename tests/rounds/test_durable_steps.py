"""Steps that are on disk before they are answered."""

import random
import re
import subprocess
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

import fanfold
from harness.checks import Code, assert_same, invalid, refused
from harness.rounds import begin
from harness.server import PATIENCE, StartError, wait_until
from harness.workers import COMMANDS, filled

DURABLE = {"world_size": 1, "min_workers": 1, "durable": True}
PLAIN = fanfold.SGD(lr=1)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(start_server, new_port, new_unix_target, state):
    """Starts a server, always at the same addresses and on the same state."""
    listen = [f"127.0.0.1:{new_port()}", new_unix_target()]
    return lambda *flags, **more: start_server(
        f"--state-dir={state}", *flags, listen=listen, **more
    )


def take_steps(client, count, size=4):
    job = client.join("job", **DURABLE)
    job.init(np.zeros(size, "f4"))
    first, _ = job.latest()
    for key in range(first, first + count):
        job.step(np.ones(size, "f4"), key=key, update=PLAIN)
    job.leave()


def step_of(client):
    step = int(client.get("job/step"))
    assert (client.get("job/weights/") == -step).all()
    return step


@pytest.mark.parametrize("compress", [None, "int8"])
def test_sigkill_loses_no_answered_step_and_changes_no_bit(
    start, start_server, new_worker, request, tmp_path, compress
):
    """`pytest --kills 100` runs the long form."""
    period, repeats = 64, 5000

    def train(server, durable, goes_on):
        """Each step's deltas depend on the last weights, so that one wrong bit would spread."""
        terms = {"world_size": 2, "min_workers": 2, "durable": durable}
        workers = [
            new_worker(language).join(target, "job", rank=rank, **terms)
            for rank, (language, target) in enumerate(zip(COMMANDS, server.targets, strict=True))
        ]
        weights = dict.fromkeys("ab", np.linspace(-1, 1, period))
        for fragment in weights:
            tensors = {"w": filled(weights[fragment], repeats, "f4")}
            workers[0].call("init", tensors=tensors, fragment=fragment)
        sgd = {"lr": 0.1, "momentum": 0.9, "nesterov": True}
        key = 0
        while goes_on(key):
            for fragment in weights:
                for rank, worker in enumerate(workers):
                    delta = filled(np.sin(7 * weights[fragment] + key + rank), repeats, "f4")
                    options = {"fragment": fragment, "compress": compress, "period": period}
                    worker.begin("step", tensors={"w": delta}, key=key, sgd=sgd, **options)
                weights[fragment], other = (worker.result()["w"] for worker in workers)
                assert_same(weights[fragment], other)
                assert [(w.step, w.contributors) for w in workers] == [(key + 1, [0, 1])] * 2
            key += 1
        return key, weights

    servers, steps, done = [start("--checkpoint-interval=30ms")], [0], threading.Event()

    def goes_on(key):
        steps[0] = key
        return not done.is_set()

    training = begin(train, servers[0], True, goes_on)
    moments = random.Random(0)
    for kill in range(request.config.getoption("--kills")):
        if kill % 3 == 0:  # The others may come while the workers are still rejoining.
            wait_until(lambda floor=steps[0]: steps[0] > floor or training.done())
        time.sleep(moments.uniform(0, 0.15))
        servers[-1].kill()
        servers.append(start("--checkpoint-interval=30ms"))
    done.set()
    count, weights = training.result(PATIENCE)

    _, expected = train(start_server(), False, lambda key: key < count)
    for fragment in weights:
        assert_same(weights[fragment], expected[fragment])
    print(f"{count} steps of 2 fragments through {len(servers) - 1} kills")


def test_a_step_is_synced_renamed_and_its_folder_synced_before_the_answer(
    start, connect, state, tmp_path
):
    """What a power cut would test: a sync that fails must fail the step."""
    if subprocess.run(["strace", "-o", "/dev/null", "true"]).returncode:
        pytest.skip("tracing is not permitted here")
    trace = tmp_path / "trace"
    strace = ["strace", "-Dfy", "-o", trace, "-e", "trace=fsync,fdatasync,rename"]
    server = start(prefix=strace)
    take_steps(connect(server.tcp), 1)
    server.kill()
    wait_until(lambda: "SIGKILL" in trace.read_text())
    calls = re.findall(r"(sync|rename)\(.*?(\.partial|/steps>)", trace.read_text())
    assert calls == [("sync", ".partial"), ("rename", ".partial"), ("sync", "/steps>")] * 2

    server = start(prefix=[*strace, "-e", "inject=fsync,fdatasync:error=EIO"])
    with pytest.raises(fanfold.Error, match=re.escape(str(state))):
        take_steps(connect(server.tcp), 1)
    assert step_of(connect(server.tcp)) == 1


def test_it_needs_a_state_dir_and_an_elastic_job(server, new_worker, language, job_name):
    with refused(Code.FAILED_PRECONDITION, "--state-dir"):
        new_worker(language).join(server.tcp, job_name, **DURABLE)
    with invalid("durable", "min_workers"):
        new_worker(language).join(server.tcp, job_name, rank=0, world_size=1, durable=True)


def test_workers_must_agree_on_it(start, connect):
    client = connect(start().tcp)
    with client.join("job", world_size=2, min_workers=1, durable=True), invalid("durable"):
        client.join("job", world_size=2, min_workers=1)


def test_a_step_writes_only_its_own_fragment(start, connect, state):
    client = connect(start().tcp)
    client.put("bystander", np.zeros(1 << 20))
    take_steps(client, 3)
    (file,) = state.rglob("*.safetensors")
    assert file.stat().st_size < 10_000
    assert safetensors.numpy.load_file(file)["/job/step"] == 3

    client.checkpoint()
    (file,) = state.rglob("*.safetensors")
    assert safetensors.numpy.load_file(state / "checkpoint.safetensors")["/job/step"] == 3


def test_a_torn_file_is_never_taken_for_a_step(start, connect, state):
    server = start()
    take_steps(connect(server.tcp), 2)
    (file,) = state.glob("steps/*")
    second = file.read_bytes()
    take_steps(connect(server.tcp), 1)
    server.kill()

    # A crash while the third step was being written.
    third = file.read_bytes()
    for written in (0, 30, len(third) - 1, len(third)):
        file.write_bytes(second)
        file.with_suffix(".partial").write_bytes(third[:written])
        server = start()
        assert step_of(connect(server.tcp)) == 2
        server.kill()

    # A disk that has lost what it had synced.
    for damaged in (third[:-1], third[:-1] + bytes([third[-1] ^ 1]), bytes(len(third))):
        file.write_bytes(damaged)
        with pytest.raises(StartError, match=re.escape(str(file))):
            start()


def test_a_full_disk_fails_the_step_and_leaves_the_last_one_whole(start, connect, state):
    # A limit on file size fails as a full disk does. Momentum doubles the file.
    server = start(prefix=["prlimit", "--fsize=600000"])
    client = connect(server.tcp)
    take_steps(client, 2, size=100_000)
    job = client.join("job", **DURABLE)
    with refused(Code.RESOURCE_EXHAUSTED, str(state)):
        job.step(np.ones(100_000, "f4"), key=2, update=fanfold.SGD(lr=1, momentum=0.9))
    assert step_of(client) == 2
    assert server.metric("fanfold_durable_steps_total", outcome="failed") == 1
    job.step(np.ones(100_000, "f4"), key=2, update=PLAIN)
    server.kill()
    assert step_of(connect(start().tcp)) == 3


def test_removed_weights_stay_removed_after_a_crash(start, connect, state):
    server = start()
    client = connect(server.tcp)
    take_steps(client, 2)
    (file,) = state.glob("steps/*")
    stale = file.read_bytes()
    client.abort("job", remove_weights=True)
    assert not file.exists()
    server.kill()
    file.write_bytes(stale)  # As if the crash had come before the file was removed.
    assert connect(start().tcp).list() == []
    assert not file.exists()


def test_an_abort_during_a_step_leaves_no_file(start, connect, state):
    client = connect(start().tcp)
    for _ in range(30):
        stepping = begin(take_steps, client, 10**6)
        wait_until(lambda: any(job.completed_rounds for job in client.jobs()))
        client.abort("job", remove_weights=True)
        assert stepping.exception(PATIENCE).code == Code.ABORTED
        assert not list(state.glob("steps/*"))


def test_an_abort_says_so_if_a_restart_would_undo_it(start, connect, state):
    client = connect(start(prefix=["prlimit", "--fsize=100000"]).tcp)
    take_steps(client, 1)
    client.put("too large for a checkpoint", np.zeros(100_000))
    with refused(Code.RESOURCE_EXHAUSTED, str(state), "a restart would bring them back"):
        client.abort("job", remove_weights=True)


def test_a_later_put_prevails_over_the_step_file_once_it_is_in_a_checkpoint(start, connect, state):
    server = start()
    client = connect(server.tcp)
    take_steps(client, 2)
    (file,) = state.glob("steps/*")
    stale = file.read_bytes()
    client.put("job/weights/", np.full(4, 7, "f4"))
    client.checkpoint()
    server.kill()
    file.write_bytes(stale)  # As if the crash had come before the file was removed.
    assert connect(start().tcp).get("job/weights/").tolist() == [7] * 4


@pytest.mark.parametrize("removes_steps", [True, False])
def test_going_back_to_a_kept_checkpoint(start, connect, state, removes_steps):
    server = start("--keep-checkpoints=3")
    client = connect(server.tcp)
    for _ in range(5):
        take_steps(client, 1)
        client.checkpoint()
    take_steps(client, 1)
    server.kill()

    kept = sorted(state.glob("checkpoint-*.safetensors"))
    assert [safetensors.numpy.load_file(file)["/job/step"] for file in kept] == [3, 4]
    script = f"cp {kept[0].name} checkpoint.safetensors" + "; rm -r steps" * removes_steps
    subprocess.run(script, shell=True, cwd=state, check=True)
    server = start("--keep-checkpoints=3")
    assert step_of(connect(server.tcp)) == 3
    take_steps(connect(server.tcp), 1)
    server.kill()
    assert step_of(connect(start().tcp)) == 4
    assert safetensors.numpy.load_file(kept[1])["/job/step"] == 4
