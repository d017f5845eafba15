"""Resident tensors: names, versions, snapshots and concurrent writers."""

import concurrent.futures

import numpy as np

import fanfold
from harness.checks import Code, assert_same, invalid, refused

MIB = 1 << 20


def test_an_unknown_name_is_not_found(client):
    w = client.put("gone", np.float32(1))
    client.delete(w)
    for call in (client.get, client.delete, lambda w: client.run("neg", w)):
        with refused(Code.NOT_FOUND, "gone"):
            call(w)


def test_a_name_is_any_text_up_to_the_limit(client):
    longest = client.info().limits.max_name_bytes
    names = ["../w", "a/b", " ", "w\n", "\0", "重み", "W", "w", "x" * longest]
    for i, name in enumerate(names):
        client.put(name, i)
    assert [w.name for w in client.list()] == sorted(names)
    assert [client.get(name) for name in names] == list(range(len(names)))
    with invalid():
        client.put("", 1)
    with invalid(str(longest)):
        client.put("é" * (longest // 2 + 1), 1)


def test_a_long_list_comes_whole(start_server, connect):
    client = connect(start_server().tcp)
    names = [f"{i:05}" for i in range(5000)]
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda name: client.put(name, 1), names))
    assert [w.name for w in client.list()] == names


def test_namespaces_are_apart(server, client, connect):
    places = [("/a", "b"), ("", "a/b"), ("/", "b"), ("", "b")]
    clients = [connect(server.tcp, namespace=client.namespace + space) for space, _ in places]
    for i, (member, (_, name)) in enumerate(zip(clients, places, strict=True)):
        member.put(name, i)
    assert [c.get(name) for c, (_, name) in zip(clients, places, strict=True)] == [0, 1, 2, 3]
    assert [w.name for w in clients[0].list()] == ["b"]


def test_versions_never_repeat_and_guard_every_write(client):
    old = client.put("w", np.int32(1))
    client.delete(old)
    handles = [old, client.put("w", np.int32(1)), client.run("assign", old, 2)]
    assert len({0, *(w.version for w in handles)}) == 4

    for stale in ({"w": old.version}, {"w": 0}, {"w": handles[-1].version, "other": 1}):
        with refused(Code.FAILED_PRECONDITION):
            client.run("assign", old, 3, if_version=stale)
        with refused(Code.FAILED_PRECONDITION):
            client.run("neg", 1, if_version=stale)
        with refused(Code.FAILED_PRECONDITION):
            client.put("w", 3, if_version=stale)
        with refused(Code.FAILED_PRECONDITION):
            client.delete("w", if_version=stale)
    assert client.list() == handles[-1:] and client.get("w") == 2
    client.run("assign", old, 4, if_version={"w": handles[-1].version, "other": 0})
    assert client.get("w") == 4


def test_of_racing_if_absent_puts_one_wins(server, client, connect):
    rivals = [connect(server.tcp, namespace=client.namespace) for _ in range(6)]

    def put(i):
        return rivals[i].put("w", np.full(100_000, i), if_absent=True)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert set(threads.map(put, range(6))) == {client.handle("w")}
    assert len(set(client.get("w"))) == 1


def test_a_program_reads_what_was_there_before_its_updates(client):
    a, b = client.put("a", np.int32([1])), client.put("b", np.int32([2]))
    p = fanfold.Program()
    p.assign(a, b)
    p.output(new=p.assign(b, a), old=b, total=p.add(a, b))
    assert client.run(p) == {"new": [1], "old": [2], "total": [3]}
    client.run("assign_add", a, 10)
    assert (client.get(a), client.get(b)) == ([12], [1])


def test_submitted_calls_on_one_name_run_in_order(each_client):
    w = each_client.put("w", np.zeros(200_000, "i4"))
    reads = []
    for i in range(30):
        each_client.submit("assign", w, np.full(200_000, 10 * i, "i4"))
        each_client.submit("assign_add", w, 1)
        reads.append(each_client.submit("max", w))
    assert [read.result() for read in reads] == [10 * i + 1 for i in range(30)]


def test_concurrent_updates_are_never_lost_and_never_seen_in_part(server, client, connect):
    size, writers, steps = 100_000, 4, 100
    up, down = (client.put(name, np.zeros(size, "i4")) for name in ("up", "down"))
    move, look = fanfold.Program(), fanfold.Program()
    move.assign_add(up, 1)
    move.assign_sub(down, 1)
    look.output(low=look.min(up), high=look.max(up), gap=look.max(abs(look.add(up, down))))

    def write(i):
        own = connect(server.targets[i % 2], namespace=client.namespace)
        return [own.run(move).updated["up"].version for _ in range(steps)]

    with concurrent.futures.ThreadPoolExecutor(writers) as threads:
        futures = [threads.submit(write, i) for i in range(writers)]
        while not all(future.done() for future in futures):
            seen = client.run(look)
            assert seen["low"] == seen["high"] and seen["gap"] == 0
            assert np.ptp(client.get(up)) == 0
    assert len({version for future in futures for version in future.result()}) == writers * steps
    assert_same(client.get(up), np.full(size, writers * steps, "i4"))


def test_resident_tensors_count_against_the_memory_limit(start_server, connect):
    client = connect(start_server("--memory-limit=64MiB").tcp)
    large = np.ones(40 * MIB, "i1")
    client.put("a", large)
    with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
        client.put("b", large)
    client.delete("a")
    assert client.run("max", client.put("b", large)) == 1


def test_an_output_that_equals_a_resident_tensor_outlasts_its_update(client):
    """Such an output shares the tensor's memory, which an update would otherwise write in place."""
    ones = np.ones((1024, MIB // 256), np.float32)
    w = client.put("w", ones)
    reads = []
    for _ in range(4):
        reads.append(client.submit("stop_gradient", w))
        client.submit("assign_add", w, 1.0)
    for updates, read in enumerate(reads):
        assert_same(read.result(), ones + updates)
