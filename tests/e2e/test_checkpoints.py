"""Checkpoints: their format, and what they survive."""

import concurrent.futures
import fcntl
import json
import os
import random
import time

import numpy as np
import pytest
import safetensors
import torch

import fanfold
from harness.checks import DTYPES, Code, assert_same, refused, sample
from harness.server import StartError, wait_until

FILE = "checkpoint.safetensors"


@pytest.fixture
def start(start_server, tmp_path):
    """Starts a server whose state is in tmp_path."""
    return lambda *flags, **options: start_server(f"--state-dir={tmp_path}", *flags, **options)


def test_without_a_state_dir_it_is_refused(client):
    with refused(Code.FAILED_PRECONDITION, "--state-dir"):
        client.checkpoint()


def test_safetensors_opens_it_and_a_restart_restores_it(start, connect, tmp_path):
    tensors = {dtype.name: sample((3, 5), dtype) for dtype in DTYPES}
    tensors |= {"scalar": np.float32(7), "empty": np.zeros((0, 2)), '../"é\n': np.int8([1])}
    server = start()
    client = connect(server.tcp)
    handles = [client.put(name, array) for name, array in tensors.items()]
    connect(server.tcp, namespace="a/b%").put("__metadata__", np.int32([9]))
    assert client.checkpoint().tensors == len(tensors) + 1
    client.put("too late", 1)
    server.kill()

    with safetensors.safe_open(tmp_path / FILE, "pt") as file:
        assert file.metadata()["fanfold_format"] == "1"
        assert set(file.keys()) == {"a%2Fb%25/__metadata__", *(f"/{name}" for name in tensors)}
        for name, array in tensors.items():
            saved = file.get_tensor(f"/{name}")
            assert (saved.dtype, saved.shape) == (getattr(torch, array.dtype.name), array.shape)
            assert saved.tolist() == array.tolist()

    server = start()
    client = connect(server.tcp)
    assert [w.name for w in client.list()] == sorted(tensors)
    for name, array in tensors.items():
        assert_same(client.get(name), array)
    assert connect(server.tcp, namespace="a/b%").get("__metadata__") == [9]
    assert client.put("scalar", 1).version not in {w.version for w in handles}


def test_a_version_lost_in_a_crash_is_not_given_again(start, connect):
    server = start()
    client = connect(server.tcp)
    client.put("w", 0)
    client.checkpoint()
    lost = {client.put("w", i).version for i in range(5)}
    server.kill()
    client = connect(start().tcp)
    assert not lost & {client.put("w", i).version for i in range(5)}


def test_a_clean_exit_saves_writes_and_deletions(start, connect):
    server = start()
    client = connect(server.tcp)
    client.put("dropped", 1)
    client.checkpoint()
    client.delete("dropped")
    client.put("kept", 2)
    assert server.stop() == 0
    assert [w.name for w in connect(start().tcp).list()] == ["kept"]


def test_the_interval_saves_unasked(start, connect, tmp_path):
    server = start("--checkpoint-interval=20ms")
    connect(server.tcp).put("unasked", 5)
    path = tmp_path / FILE
    wait_until(lambda: path.exists() and b"/unasked" in path.read_bytes())
    server.kill()
    assert connect(start().tcp).get("unasked") == 5


def edit_header(change):
    def damage(data):
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        change(header)
        encoded = json.dumps(header).encode()
        return len(encoded).to_bytes(8, "little") + encoded + data[end:]

    return damage


DAMAGE = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:20],
    "cut in the data": lambda data: data[:-1],
    "longer": lambda data: data + b"x",
    "huge header": lambda data: b"\xff" * 8 + data[8:],
    "not JSON": lambda data: data[:8] + b"?" + data[9:],
    "a flipped bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "newer format": edit_header(lambda h: h["__metadata__"].update(fanfold_format="2")),
    "wrong shape": edit_header(lambda h: h["/w"].update(shape=[1 << 62, 4])),
    "wrong type": edit_header(lambda h: h["/w"].update(shape="wide")),
    "wrong dtype": edit_header(lambda h: h["/w"].update(dtype="F99")),
    "wrong offsets": edit_header(lambda h: h["/w"].update(data_offsets=[400, 0])),
}


def test_a_damaged_file_stops_the_start_and_is_left_alone(start, connect, tmp_path):
    server = start()
    connect(server.tcp).put("w", sample(100))
    assert server.stop() == 0
    path = tmp_path / FILE
    good = path.read_bytes()
    for name, damage in DAMAGE.items():
        path.write_bytes(damage(good))
        with pytest.raises(StartError) as caught:
            start()
            pytest.fail(f"it started from a file with this damage: {name}")
        assert caught.value.returncode > 0 and str(path) in caught.value.log, name
        assert path.read_bytes() == damage(good), name


def test_a_checkpoint_past_the_memory_limit_stops_the_start(start, connect):
    server = start()
    connect(server.tcp).put("w", np.zeros(20 << 20, "i1"))
    assert server.stop() == 0
    with pytest.raises(StartError, match="--memory-limit"):
        start("--memory-limit=16MiB")


def test_a_full_disk_fails_the_checkpoint_and_keeps_the_last_good_one(start, connect, tmp_path):
    # A limit on file size makes write() fail as a full disk does, and needs no privileges.
    server = start(prefix=["prlimit", "--fsize=100000"])
    client = connect(server.tcp)
    client.put("small", 1)
    client.checkpoint()
    good = {path: path.read_bytes() for path in tmp_path.iterdir()}

    client.put("large", sample(100_000))
    with refused(Code.RESOURCE_EXHAUSTED, str(tmp_path)):
        client.checkpoint()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == good
    assert_same(client.get("large"), sample(100_000))
    assert server.stop() != 0, "the exit lost data, so it must not look clean"
    assert [w.name for w in connect(start().tcp).list()] == ["small"]


def test_two_servers_cannot_share_a_directory(start, connect, tmp_path):
    client = connect(start().tcp)
    with pytest.raises(StartError) as caught:
        start()
    assert caught.value.returncode > 0 and str(tmp_path) in caught.value.log
    client.put("w", 1)
    assert client.checkpoint().tensors == 1


def test_the_lock_is_on_a_regular_file_which_nfs_shares_between_hosts(start, tmp_path):
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StartError, match="in use by another server"):
            start()
    server = start()
    with open(tmp_path / "lock") as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    server.kill()
    start()


def test_a_server_of_the_first_release_which_locks_the_directory_is_noticed(start, tmp_path):
    directory = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_EX)
    with pytest.raises(StartError, match="in use by another server"):
        start()
    os.close(directory)


def test_sigkill_never_loses_an_acknowledged_checkpoint(start, connect, request):
    """`pytest --kills 100` runs the long form."""
    moments = random.Random(0)
    step = fanfold.Program()
    step.assign_add(step.resident("b"), 1)
    step.output(count=step.max(step.assign_add(step.resident("a"), 1)))
    acknowledged = 0

    def checkpoint_until_killed(client):
        nonlocal acknowledged
        while True:
            count = client.run(step)["count"]
            client.checkpoint()
            acknowledged = count

    def update_until_killed(client):
        while True:
            client.run(step)

    for _ in range(request.config.getoption("--kills") + 1):
        server = start()
        client = connect(server.tcp)
        if not acknowledged:
            for name in "ab":
                client.put(name, np.zeros(1 << 19, "i4"))
        (restored,) = np.unique([client.get("a"), client.get("b")])
        assert restored >= acknowledged

        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            loops = [
                threads.submit(f, client) for f in (checkpoint_until_killed, update_until_killed)
            ]
            try:
                wait_until(lambda floor=restored: acknowledged > floor)
                time.sleep(moments.uniform(0, 0.1))
            finally:
                server.kill()
        assert [loop.exception().code for loop in loops] == [Code.UNAVAILABLE] * 2
        client.close()
