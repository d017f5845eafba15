"""Models as frameworks hand them over: nested containers, pytrees and tied weights."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import fanfold
from harness.checks import Code, assert_same, invalid, refused
from harness.rounds import MIB, assert_equal, failures, noise, ranks_named, together
from harness.server import PATIENCE
from harness.workers import Worker

Pair = collections.namedtuple("Pair", "mean count")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    params: dict
    step: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


def trees(k):
    """Trees whose every number is in proportion to k."""
    full = lambda *shape: np.full(shape, k, "f4")  # noqa: E731
    params = {"Dense_0": {"kernel": jnp.full((2, 3), 1.0 * k), "bias": jnp.full(3, 2.0 * k)}}
    return {
        "a list of arrays, as in Flower and Keras": [full(2, 3), full(3), full()],
        "nested": {
            "z": [(full(1), None), {"deep": [full(2)]}],
            "a": Pair(full(2), np.array(k)),
            7: {},
        },
        "ordered": collections.OrderedDict(b=full(1), a=full(2)),
        "Flax's parameters": {"params": params},
        "Flax's flatten_dict": {("Dense_0", "bias"): full(2), ("blocks", 0): full(1)},
        "optax's state": jax.tree.map(lambda x: x + k, optax.adam(1.0).init(params)),
        "a registered class": State(params, jnp.int32(k), "mine"),
    }


def assert_same_tree(actual, expected):
    (ours, structure), (theirs, wanted) = map(
        jax.tree.flatten, (ordered(actual), ordered(expected))
    )
    assert structure == wanted
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is type(b)
        assert_same(np.asarray(a), b)


def ordered(tree):
    """JAX would sort a dict, whose order must be kept, and whose keys may not be comparable."""
    if not isinstance(tree, dict):
        return tree
    return {f"{type(tree).__name__} of {list(tree)}": list(tree.values())}


@pytest.fixture
def jobs(server, join):
    return join([server.tcp] * 2)


@pytest.mark.parametrize("name", trees(1))
def test_the_result_has_the_trees_structure(jobs, name):
    for total in together(jobs, lambda job: job.all_reduce(trees(job.rank + 1)[name])):
        assert_same_tree(total, trees(3)[name])
    for rows in together(jobs, lambda job: job.all_gather(trees(job.rank)[name], stack=False)):
        for rank, row in enumerate(rows):
            assert_same_tree(row, trees(rank)[name])


@pytest.mark.parametrize("name", trees(1))
def test_an_elastic_jobs_weights_keep_the_structure(client, name):
    with client.join("job", world_size=1, min_workers=1) as job:
        job.init(trees(3)[name])
        assert_same_tree(job.latest()[1], trees(3)[name])
        _, weights = job.step(trees(1)[name], key=0, update=fanfold.SGD(lr=1))
        assert_same_tree(weights, trees(2)[name])


def test_a_step_that_leaves_out_an_integer_gives_the_whole_tree(client):
    with client.join("job", world_size=1, min_workers=1) as job:
        job.init({"layer": {"w": np.ones(1), "steps": np.array(7)}})
        deltas = {"layer": {"w": np.ones(1)}}
        _, weights = job.step(deltas, key=0, update=fanfold.SGD(lr=9), average=["layer/w"])
        assert weights == {"layer": {"w": 0, "steps": 7}}


def test_a_list_of_numbers_is_one_tensor_at_any_depth(jobs):
    tree = {"a": [[1, 2], [3, 4]], "b": [{"c": (0.5, 1.5)}, 2], "ragged": [[1], [2, 3]]}
    tree["scalars"] = [torch.tensor(1.0), torch.tensor(2.0)]
    for total in together(jobs, lambda job: job.all_reduce(tree)):
        assert_same(total["a"], [[2, 4], [6, 8]])
        assert_same(total["b"][0]["c"], [1.0, 3.0])
        assert [row.tolist() for row in total["ragged"]] == [[2], [4, 6]]
        assert_same(total["scalars"], np.float32([2, 4]))


def test_a_subclass_of_tuple_that_holds_numbers_is_one_tensor(jobs):
    for shapes in together(jobs, lambda job: job.all_gather(torch.Size([3 + job.rank, 7]))):
        assert_same(shapes, [[3, 7], [4, 7]])


def test_out_may_be_the_tree_itself(jobs):
    def run(job):
        tree = [np.ones(2), {"w": torch.ones(3), "none": None}]
        total = job.all_reduce(tree, out=tree)
        return total[0] is tree[0] and total[1]["w"] is tree[1]["w"] and tree[1]["w"].tolist()

    assert together(jobs, run) == [[2, 2, 2]] * 2


def test_a_receiver_gets_the_senders_structure_and_kinds(jobs):
    tree = {"z": [torch.ones(2), None, (jnp.ones(1), np.ones(3))], 3: Pair(np.ones(1), np.ones(2))}
    tree["x", np.int64(0)] = np.ones(1)
    sent = jobs[0].send(tree, to=1, wait=False)
    received = jobs[1].recv(0)
    assert list(received) == ["z", 3, ("x", 0)] and received[3]._fields == Pair._fields
    tensor, none, (in_jax, array) = received["z"]
    assert (type(tensor), none, type(array)) == (torch.Tensor, None, np.ndarray)
    assert isinstance(in_jax, jax.Array) and sent.result(PATIENCE) is None
    jobs[0].send(Pair(np.ones(1), np.ones(2)), to=1, wait=False)
    out = Pair(np.zeros(1), np.zeros(2))
    assert jobs[1].recv(0, out=out).count is out.count and out.count.all()


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"blocks": [{"w": np.ones(2)}, {"w": np.ones(3)}]}, ['float64[3] "blocks/1/w"']),
        ({"blocks": [{"w": np.ones(2)}, {"w": None}]}, ["no such tensor", '"blocks/1/w"']),
        ({"blocks": {"w": np.ones(2)}}, ['"blocks/w"', '"blocks/0/w"']),
    ],
)
def test_trees_that_differ_name_both_ranks_and_the_path(jobs, odd, words):
    usual = {"blocks": [{"w": np.ones(2)}, {"w": np.ones(2)}]}
    for error in failures(jobs, lambda job: job.all_reduce(odd if job.rank else usual)):
        assert ranks_named(error.message) == {0, 1}
        assert all(word in error.message for word in words), error


def test_a_tree_that_contains_itself_is_refused(client):
    loop = []
    loop.append(loop)
    with client.join("job", world_size=1, min_workers=1) as job, invalid("contains itself"):
        job.all_reduce(loop, key=0)


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 1024), torch.nn.Linear(1024, 1024))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_tied_weights_travel_once_and_stay_tied(start_server, join, transport):
    server = start_server()
    jobs = join([getattr(server, transport)] * 2)
    states = [tied_model(rank).state_dict() for rank in range(2)]
    expected = (states[0]["0.weight"].double() + states[1]["0.weight"]).float()

    def travels_once(call, copies):
        before = server.moved_bytes().total()
        results = together(jobs, call)
        assert server.moved_bytes().total() - before < (copies + 0.5) * 4 * MIB
        return results

    for total in travels_once(lambda job: job.all_reduce(states[job.rank]), 4):
        assert total["1.weight"] is total["0.weight"] and torch.equal(total["1.weight"], expected)
    for part in travels_once(lambda job: job.reduce_scatter(states[job.rank]), 3):
        assert part["1.weight"] is part["0.weight"]
    _, received = travels_once(lambda j: j.recv(0) if j.rank else j.send(states[0], 1), 2)
    assert received["1.weight"] is received["0.weight"]
    travels_once(lambda job: job.broadcast(states[job.rank], out=states[job.rank]), 3)
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)


def test_tensors_that_only_one_rank_has_tied_are_not_taken_for_one(jobs):
    x, y, z = (noise(5, "f4", seed) for seed in range(3))
    ties = [{"a": x, "b": x, "c": z, "d": z}, {"a": x, "b": y, "c": z, "d": z}]
    for total in together(jobs, lambda job: job.all_reduce(ties[job.rank])):
        assert_same(total["a"], x + x)
        assert_same(total["b"], x + y)
        assert total["c"] is total["d"]
    other = jobs[1].all_reduce({"a": x, "b": y}, wait=False)
    with refused(Code.INVALID_ARGUMENT, "'b'", "'a'", "results differ"):
        tied = dict.fromkeys("ab", x.copy())
        jobs[0].all_reduce(tied, out=tied)
    assert_same(other.result(PATIENCE)["b"], x + y)


def test_a_tied_tensor_fills_each_of_its_outs(jobs):
    def run(job):
        out = {"a": np.zeros(3), "b": np.zeros(3)}
        job.all_reduce(dict.fromkeys("ab", np.ones(3)), out=out)
        received = {"a": np.zeros(3), "b": np.zeros(3)}
        job.recv(0, out=received) if job.rank else job.send(dict.fromkeys("ab", np.ones(3)), 1)
        return [array.sum() for array in (*out.values(), *received.values())]

    assert together(jobs, run) == [[6, 6, 0, 0], [6, 6, 3, 3]]


@pytest.mark.parametrize(
    ("sent", "outs"), [*itertools.product(["xxx", "xxy", "xyx", "xyy"], repeat=2)]
)
@pytest.mark.parametrize("equal", [True, False])
def test_a_receivers_out_may_have_other_ties_than_the_sender(jobs, sent, outs, equal):
    """Each letter is one array, for the names a, b and c."""
    values = {"x": np.ones(3), "y": np.full(3, 1.0 if equal else 2.0)}
    places = {"x": np.zeros(3), "y": np.zeros(3)}
    tree = {name: values[letter] for name, letter in zip("abc", sent, strict=True)}
    out = {name: places[letter] for name, letter in zip("abc", outs, strict=True)}
    jobs[0].send(tree, to=1, wait=False)
    if equal or len(set(zip(outs, sent, strict=True))) == len(set(outs)):
        assert_equal(jobs[1].recv(0, out=out), tree)
        assert_equal(out, tree)
    else:
        with invalid("results differ"):
            jobs[1].recv(0, out=out)


def test_a_cpp_rank_receives_tied_tensors(server, join, job_name, tmp_path):
    (job,) = join([server.tcp], world_size=2)
    worker = Worker("cpp").join(server.tcp, job_name, rank=1, world_size=2)
    x = noise(50_000, "f4", 0)
    for out in (None, dict.fromkeys("abc", x)):
        worker.begin_collective("recv", {}, tmp_path, source=0, out=out)
        job.send({"a": x, "b": x + 1, "c": x}, to=1)
        for (_, received), expected in zip(worker.result(), (x, x + 1, x), strict=True):
            assert_same(received, expected)
    worker.close()


@pytest.mark.parametrize("compress", [None, "int8"])
def test_an_elastic_jobs_tied_weights_travel_once_and_stay_tied(start_server, connect, compress):
    server, state = start_server("--lanes=off"), tied_model(0).state_dict()
    client, sgd = connect(server.tcp), fanfold.SGD(lr=1)

    def in_copies_of_the_weight(call, *arguments, **options):
        before = server.moved_bytes().total()
        result = call(*arguments, **options)
        return round((server.moved_bytes().total() - before) / (4 * MIB), 1), result

    def assert_tied(weights, factor):
        assert weights["1.weight"] is weights["0.weight"]
        torch.testing.assert_close(
            weights["1.weight"], factor * state["1.weight"], rtol=0, atol=0.05
        )

    with client.join("job", world_size=2, min_workers=1) as job:
        assert in_copies_of_the_weight(job.init, state)[0] == 1
        copies, total = in_copies_of_the_weight(job.all_reduce, state, key=0, compress=compress)
        assert copies == (0.5 if compress else 2)
        assert_tied(total, 1)
        for key in range(2):
            deltas = {name: x / 4 for name, x in state.items()}
            copies, (_, weights) = in_copies_of_the_weight(
                job.step, deltas, key=key, update=sgd, compress=compress
            )
        assert copies == (0.5 if compress else 2)
        assert_tied(weights, 0.5)
        assert in_copies_of_the_weight(job.latest)[0] == 1
        with client.join("job", world_size=2, min_workers=1) as newcomer:
            theirs = newcomer.latest()[1]
        assert theirs["1.weight"] is not theirs["0.weight"]
        assert_same(theirs["1.weight"], weights["1.weight"])

        deltas["1.weight"] = 2 * deltas["1.weight"]
        _, weights = job.step(deltas, key=2, update=sgd, compress=compress)
        for name, factor in [("0.weight", 0.25), ("1.weight", 0)]:
            torch.testing.assert_close(weights[name], factor * state[name], rtol=0, atol=0.05)


def test_an_elastic_jobs_weights_are_apart_on_the_server_and_if_equal_by_chance(client):
    tied, ones = np.ones(5000), np.ones(5000)
    with client.join("job", world_size=1, min_workers=1) as job:
        job.init({"a": tied, "b": tied, "c": ones})
        weights = job.latest()[1]
        assert weights["b"] is weights["a"] and not np.shares_memory(weights["c"], weights["a"])
        client.run("apply_sgd", client.handle("job/weights/a"), ones, lr=1)
        assert {name: set(x) for name, x in job.latest()[1].items()} == {
            "a": {0},
            "b": {1},
            "c": {1},
        }
