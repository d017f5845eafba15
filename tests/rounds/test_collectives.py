"""Every collective of a strict job, on every path, with both clients in one job, against NumPy."""

import numpy as np
import pytest

from harness.checks import DTYPES, Code, assert_same, refused
from harness.rounds import MIB, begin, noise, ranks_named, reduced
from harness.server import PATIENCE, Server

RANKS = range(3)


@pytest.fixture(scope="module")
def servers(new_unix_target):
    flags = [(), (), ("--lanes=off",)]
    started = [Server(*own, listen=["127.0.0.1:0", new_unix_target()]) for own in flags]
    yield started
    for server in started:
        assert server.stop() == 0, server.log


class Ranks:
    """Three workers. Rank 1 has the test's `language`, and ranks 0 and 2 the other one."""

    def __init__(self, workers, folder):
        self.workers, self._folder = workers, folder

    def begin(self, rank, verb, tensors, **options):
        (folder := self._folder / str(rank)).mkdir(exist_ok=True)
        self.workers[rank].begin_collective(verb, tensors, folder, **options)

    def run(self, verb, tensors, each=lambda rank: {}, **options):
        for rank in RANKS:
            self.begin(rank, verb, tensors[rank], **options, **each(rank))
        return [worker.result() for worker in self.workers]

    def messages(self, ranks=RANKS):
        """The errors of the calls that have begun, which must all fail."""
        return [begin(self.workers[rank].result).exception(PATIENCE).message for rank in ranks]


@pytest.fixture
def join_ranks(new_worker, language, job_name, tmp_path):
    def join(targets):
        other = "cpp" if language == "python" else "python"
        workers = [new_worker(own) for own in (other, language, other)]
        for rank, worker in enumerate(workers):
            worker.join(targets[rank], job_name, rank=rank, world_size=3)
        return Ranks(workers, tmp_path)

    return join


@pytest.fixture
def over_tcp(servers, join_ranks):
    return join_ranks([servers[0].tcp] * 3)


@pytest.fixture(params=["lanes", "chunks", "unix", "unix and tcp", "three servers"])
def ranks(request, servers, join_ranks):
    a, b, without_lanes = servers
    targets = {
        "lanes": [a.tcp] * 3,
        "chunks": [without_lanes.tcp] * 3,
        "unix": [a.unix] * 3,
        "unix and tcp": [a.unix, a.unix, a.tcp],
        "three servers": [f"{a.unix},{b.tcp},{without_lanes.tcp}"] * 3,
    }
    return join_ranks(targets[request.param])


# Columns for a round that is inline, one that is staged, and one that takes the pipes.
COLUMNS = (2, 20_001, MIB // 3 + 1)


def tensors(rows, columns, seed):
    """Names that are not sorted, two dtypes, and a tensor with no elements."""
    return {
        "w": noise((rows, columns), "f4", seed),
        "b": noise((rows,), "i1", seed + 100),
        "none": np.zeros((rows, 0)),
    }


def cut(tree, index):
    return {name: array[index] for name, array in tree.items()}


def run_of(tree, sizes, rank):
    return cut(tree, slice(sum(sizes[:rank]), sum(sizes[: rank + 1])))


def joined(trees, how=np.concatenate):
    return {name: how([tree[name] for tree in trees]) for name in trees[0]}


def assert_holds(result, *trees, in_order=True):
    expected = [entry for tree in trees for entry in tree.items()]
    if not in_order:
        result, expected = (sorted(own, key=lambda entry: entry[0]) for own in (result, expected))
    assert [name for name, _ in result] == [name for name, _ in expected]
    for (_, actual), (_, wanted) in zip(result, expected, strict=True):
        assert_same(actual, wanted)


def test_the_reductions(ranks):
    for columns in COLUMNS:
        xs = [tensors(6, columns, rank) for rank in RANKS]
        total, mean = reduced(xs), reduced(xs, "mean")
        for rank, result in enumerate(ranks.run("reduce", xs, root=1)):
            assert_holds(result, total if rank == 1 else {})
        for rank, result in enumerate(ranks.run("reduce_scatter", xs, op="mean")):
            assert_holds(result, run_of(mean, [2, 2, 2], rank))
        sizes = [5, 0, 1]
        outs = lambda rank, total=total, sizes=sizes: {"out": run_of(total, sizes, rank)}  # noqa: E731
        for rank, result in enumerate(ranks.run("reduce_scatter", xs, outs, sizes=sizes)):
            assert_holds(result, run_of(total, sizes, rank))


def test_the_gathers(ranks):
    for columns in COLUMNS:
        xs = [tensors(2, columns, rank) for rank in RANKS]
        table = joined(xs, np.stack)
        for rank, result in enumerate(ranks.run("gather", xs, root=1)):
            assert_holds(result, table if rank == 1 else {})
        for result in ranks.run("all_gather", xs, out=table):
            assert_holds(result, table)
        xs = [tensors(rows, columns + rows, rows) for rows in (4, 0, 1)]
        for result in ranks.run("all_gather", xs, stack=False):
            assert_holds(result, *xs)
        for rank, result in enumerate(ranks.run("gather", xs, root=1, stack=False)):
            assert_holds(result, *xs if rank == 1 else [])


def test_scatter_and_broadcast(ranks):
    for columns in COLUMNS:
        xs = [tensors(3, 2 * columns, rank) for rank in RANKS]
        for result in ranks.run("broadcast", xs, root=2, out=xs[0]):
            assert_holds(result, xs[2])
        for rank, result in enumerate(ranks.run("scatter", xs, root=1)):
            assert_holds(result, cut(xs[1], (rank, ...)))
        sizes = [0, 2, 1]
        for rank, result in enumerate(ranks.run("scatter", [xs[0], {}, {}], sizes=sizes)):
            assert_holds(result, run_of(xs[0], sizes, rank), in_order=False)


def test_all_to_all(ranks):
    for columns in COLUMNS:
        for table in ([[2, 2, 2]] * 3, [[1, 4, 0], [0, 0, 0], [3, 1, 2]]):
            xs = [tensors(sum(table[rank]), columns, rank) for rank in RANKS]

            def options(rank, table=table):
                if table[0] == table[1]:
                    return {}
                # Only rank 2 knows what will come.
                known = {"out_sizes": [row[2] for row in table]} if rank == 2 else {}
                return {"sizes": table[rank], **known}

            for rank, result in enumerate(ranks.run("all_to_all", xs, options)):
                assert_holds(result, joined([run_of(xs[s], table[s], rank) for s in RANKS]))


def test_send_and_recv_while_the_third_rank_is_idle(ranks):
    for columns in COLUMNS:
        for source, to in [(0, 1), (1, 2)]:
            x = tensors(4, columns, source)
            ranks.begin(source, "send", x, to=to, tag=7)
            ranks.begin(to, "recv", {}, source=source, tag=7)
            assert ranks.workers[source].result() == []
            assert_holds(ranks.workers[to].result(), x, in_order=False)


@pytest.mark.parametrize("op", ["product", "and", "or", "xor"])
def test_the_product_and_the_bitwise_ops(over_tcp, op):
    dtypes = [d for d in DTYPES if op == "product" or d.kind in "iub"]
    xs = [{d.name: noise(3003, d, rank) for d in dtypes} for rank in RANKS]
    expected = reduced(xs, op)
    for result in over_tcp.run("all_reduce", xs, op=op):
        assert_holds(result, expected)
    for rank, result in enumerate(over_tcp.run("reduce_scatter", xs, op=op)):
        assert_holds(result, run_of(expected, [1001] * 3, rank))


def test_a_round_moves_only_its_own_bytes(start_server, join_ranks):
    server = start_server()
    ranks, xs = join_ranks([server.unix] * 3), [{"x": noise((3, MIB), "u1", r)} for r in RANKS]

    def traffic():
        paths = ("shared_in", "shared_out")
        return np.array([server.metric("fanfold_moved_bytes_total", path=p) for p in paths]) / MIB

    expected = {"reduce": [9, 3], "gather": [9, 9], "scatter": [3, 3]}
    expected |= {"reduce_scatter": [9, 3], "all_to_all": [9, 9]}
    for verb, mebibytes in expected.items():
        before = traffic()
        ranks.run(verb, xs)
        assert (traffic() - before).tolist() == mebibytes, verb


X = {"w": np.ones((6, 2), "f4")}


@pytest.mark.parametrize(
    ("verb", "odd_tensors", "odd_options", "words"),
    [
        ("reduce", X, {"root": 2}, ["root 2", "root 0"]),
        ("gather", {"w": X["w"][1:]}, {}, ["float32[5,2]", "float32[6,2]", '"w"']),
        ("gather", {"v": X["w"]}, {}, ['"v"', '"w"']),
        ("reduce_scatter", X, {"sizes": [1, 2, 3]}, ["the part for rank 0", "[1,2]", "[2,2]"]),
        ("all_to_all", {"w": X["w"][3:]}, {}, ["the part from rank", "[1,2]", "[2,2]"]),
    ],
)
def test_ranks_that_differ_are_both_named_at_once(over_tcp, verb, odd_tensors, odd_options, words):
    over_tcp.begin(0, verb, X)
    over_tcp.begin(1, verb, odd_tensors, **odd_options)
    for message in over_tcp.messages([0, 1]):
        assert ranks_named(message) >= {0, 1}
        assert all(word in message for word in words), message


def test_runs_that_differ_beyond_their_first_axis_are_named(over_tcp):
    for rank in RANKS:
        over_tcp.begin(rank, "all_to_all", {"w": np.ones((3, 2 + (rank == 1)))}, sizes=[1, 1, 1])
    for message in over_tcp.messages():
        assert "rank 1 gave float64[1,3]" in message and "rank 0 gave float64[1,2]" in message


def test_a_rank_that_only_receives_a_scatter_has_its_sizes_checked(over_tcp):
    for rank, sizes in enumerate([[1, 2, 3], [2, 1, 3], [1, 2, 3]]):
        over_tcp.begin(rank, "scatter", {} if rank else X, sizes=sizes)
    for message in over_tcp.messages():
        assert "1 rows for rank 1, but what rank 0 gave it is float32[2,2]" in message


def test_a_receive_of_another_shape_names_both_ranks(over_tcp):
    over_tcp.begin(0, "send", X, to=1)
    over_tcp.begin(1, "recv", {}, source=0, out={"w": X["w"][1:]})
    sender, receiver = over_tcp.messages([0, 1])
    assert ranks_named(sender) == {0, 1}
    assert all(word in text for text in (sender, receiver) for word in ("[5,2]", "[6,2]", "rank 0"))


@pytest.mark.parametrize(
    ("verb", "options", "words"),
    [
        ("send", {"to": 1}, "rank 1 itself"),
        ("send", {"to": 3}, "not from 0 to 2"),
        ("reduce", {"root": -1}, "not from 0 to 2"),
        ("reduce", {"op": "xor"}, "integers and bools"),
        ("scatter", {}, "one row for each of 3 ranks"),
        ("all_to_all", {"sizes": [1, 2]}, "each of 3 ranks"),
        ("all_to_all", {"sizes": [1, 2, 2]}, "adds up to 5"),
    ],
)
def test_a_bad_argument_is_named(over_tcp, verb, options, words):
    over_tcp.begin(1, verb, X, **options)
    with refused(Code.INVALID_ARGUMENT, words):
        over_tcp.workers[1].result()


def test_a_send_that_nobody_receives_times_out_and_names_its_peer(over_tcp):
    over_tcp.begin(1, "send", X, to=2, tag=9, timeout=0.05)
    with refused(Code.ABORTED, "send from rank 1 to rank 2 with tag 9 timed out"):
        over_tcp.workers[1].result()


def test_a_calls_timeout_replaces_the_jobs(over_tcp):
    over_tcp.begin(1, "reduce_scatter", X, timeout=0.05)
    with refused(Code.ABORTED, "timed out waiting for rank 0 and rank 2"):
        over_tcp.workers[1].result()
