"""Compressed steps by the raw protocol, against compression.proto in NumPy."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import compression, raw
from harness.checks import Code, assert_same
from harness.compression import FORMATS
from harness.raw_rounds import Kind, Worker, chunked, format_of
from harness.rounds import MIB, assert_equal, noise, together

BF16 = ml_dtypes.bfloat16

# Products with these are exact, so the reference cannot differ in the order of its roundings.
LR, MOMENTUM = 0.25, 0.5
SGD = {
    "kind": Kind.KIND_STEP,
    "optimizer": "apply_sgd",
    "optimizer_settings": [
        pb.Attribute(name="lr", number=LR),
        pb.Attribute(name="momentum", number=MOMENTUM),
    ],
}


def plain_sgd(lr):
    return SGD | {"optimizer_settings": [pb.Attribute(name="lr", number=lr)]}


def wide(array):
    return array.astype("f8" if array.dtype == "f8" else "f4")


class Model:
    """What the server should hold."""

    def __init__(self, weights):
        self.weights = dict(sorted(weights.items()))
        self.masters = {name: wide(x) for name, x in weights.items()}
        self.velocities = dict.fromkeys(weights, 0)

    def step(self, parts, how, weights=None, average=()):
        for name, weight in self.weights.items():
            selected = how and name not in average
            values = [
                compression.round_trip(how, x) if selected and compression.applies(how, x) else x
                for x in (part[name] for part in parts)
            ]
            mean = compression.reduce(values, "mean", weights, self.masters[name].dtype)
            if name not in average:
                self.velocities[name] = MOMENTUM * self.velocities[name] + mean
            self.masters[name] -= mean if name in average else LR * self.velocities[name]
            if selected and compression.applies(how, weight):
                _, self.weights[name] = compression.publish(how, self.masters[name], weight)
            else:
                self.weights[name] = self.masters[name].astype(weight.dtype)
        return self.weights


class Trainer(Worker):
    """A worker that keeps the weights that it last got, and their version."""

    def __init__(self, target, **join):
        super().__init__(target, **join)
        self.tags = itertools.count(1)
        self.weights, self.version, self.encoded = {}, 0, []

    def call(self, arrays, code=Code.OK, **fields):
        self.give(tag := next(self.tags), arrays, **fields)
        result = self.result(tag, code)
        if result.tensors:
            self.encoded = [tensor.name for tensor in result.tensors if tensor.compression]
            self.weights = {tensor.name: self._weight(tensor) for tensor in result.tensors}
            self.version = result.weights_version
        return result

    def _weight(self, tensor):
        if how := format_of(tensor):
            return compression.add_difference(how, self.weights[tensor.name], tensor.raw)
        return raw.to_array(tensor)

    def latest(self):
        return self.call({}, kind=Kind.KIND_LATEST)

    def step(self, key, deltas, how, **fields):
        return self.call(deltas, how=how, key=key, held_version=self.version, **SGD, **fields)


@pytest.fixture
def trainers(server, job_name):
    """Joins all ranks of job_name, and has each get the weights, which are `start` at first."""
    with contextlib.ExitStack() as stack:

        def trainers(start, count=1, target=server.tcp, **join):
            join = {"job": job_name, "world_size": count, "min_workers": count} | join
            made = [Trainer(target, rank=rank, **join) for rank in range(count)]
            for trainer in made:
                stack.enter_context(trainer).admitted().call(start, kind=Kind.KIND_INIT)
                trainer.latest()
            return made

        yield trainers


def like(weights, *seed):
    return {
        name: noise(x.shape, x.dtype, (*seed, i)) for i, (name, x) in enumerate(weights.items())
    }


def blank(**layout):
    return {name: np.empty(*layout[name]) for name in layout}


SMALL = like(blank(a=(3000, "f4"), b=(2000, BF16)), 0)


@pytest.mark.parametrize("how", FORMATS)
def test_differences_keep_every_worker_at_the_weights_of_the_server(trainers, how):
    floats = blank(f4=((3, 100_001), "f4"), f8=(1500, "f8"), f2=(1500, "f2"), bf=(1024, BF16))
    start = like(floats | blank(small=(1023, "f4"), variance=(2000, "f4")), 0)
    model, ranks, shares = Model(start), trainers(start, 2), [1, 2]
    for key in range(4):
        parts = [like(start, key, rank) for rank in range(2)]
        # The rule selects a delta by its own dtype, and a difference by its weight's.
        for part in parts:
            part["f8"], part["bf"] = part["f8"].astype("f2"), part["bf"].astype("f4")

        def step(trainer, key=key, parts=parts):
            rank = trainer.joined.rank
            fields = {"weight": shares[rank], "average": ["variance"], "sizes": [5, 16_385, 99_999]}
            return trainer.step(key, parts[rank], how, **fields)

        assert all(result.HasField("counted_tag") for result in together(ranks, step))
        expected = model.step(parts, how, shares, ["variance"])
        for trainer in ranks:
            assert trainer.encoded == sorted(
                n for n in floats if compression.applies(how, start[n])
            )
            assert_equal(trainer.weights, expected)
    version = ranks[0].version
    assert ranks[0].latest().weights_version == version and not ranks[0].encoded
    assert_equal(ranks[0].weights, expected)


def test_what_a_difference_loses_is_part_of_the_next(trainers):
    large, small = trainers({"w": np.zeros(1024, "f4")}, 2)
    peaks = np.float32(np.arange(1024) % 64 == 0)
    # The mean is 7 at the peaks. Elsewhere it is 1/8, which int4 rounds to 0 beside them.
    for key in range(32):
        large.give(key, {"w": 8 * peaks}, "int4", key=key, weight=7, **plain_sgd(1))
        small.call({"w": 1 - peaks}, how="int4", key=key, **plain_sgd(1))
        np.testing.assert_allclose(
            small.weights["w"], -(key + 1) * np.where(peaks, 7, 1 / 8), atol=0.51
        )


def test_late_and_repeated_calls_get_the_same_bits_with_or_without_the_weights(trainers):
    fast, late, new = trainers(SMALL, 3, min_workers=1)
    model, history = Model(SMALL), []
    for key in range(3):
        fast.step(key, like(SMALL, key), "int4")
        history.append((dict(model.step([like(SMALL, key)], "int4")), fast.version))
    assert len({late.version, *(version for _, version in history)}) == 4

    def check(trainer, key, differences):
        result = trainer.step(key, like(SMALL, 9), "int4")
        assert result.HasField("counted_tag") == (trainer is fast)
        assert trainer.encoded == (["a", "b"] if differences else [])
        assert_equal(trainer.weights, history[key][0])
        assert trainer.version == history[key][1]

    check(late, 0, differences=True)
    check(late, 0, differences=False)
    check(late, 2, differences=False)
    new.version = 0
    check(new, 0, differences=False)
    check(new, 1, differences=True)


@pytest.mark.parametrize("orderly", [True, False])
def test_a_restart_goes_on_with_the_same_bits(start_server, connect, trainers, tmp_path, orderly):
    model = Model(SMALL)
    server = start_server(f"--state-dir={tmp_path}")
    (trainer,) = trainers(SMALL, target=server.tcp)
    for key in range(6):
        if key == 3:
            if not orderly:
                connect(server.tcp).checkpoint()
            server.stop() if orderly else server.kill()
            server, version = start_server(f"--state-dir={tmp_path}"), trainer.version
            (trainer,) = trainers(SMALL, target=server.tcp)
            trainer.version = version
        trainer.step(key, like(SMALL, key), "int4")
        assert trainer.encoded == ([] if key == 3 else ["a", "b"])
        assert_equal(trainer.weights, model.step([like(SMALL, key)], "int4"))


@pytest.mark.parametrize("writer", ["put", "op"])
@pytest.mark.parametrize("then", ["int4", None])
def test_writing_a_weight_overrides_the_master(server, connect, job_name, trainers, writer, then):
    (trainer,), model, client = trainers(SMALL), Model(SMALL), connect(server.tcp)
    trainer.step(0, like(SMALL, 1), "int4")
    for name, weight in model.step([like(SMALL, 1)], "int4").items():
        change = np.where(np.arange(weight.size) % 2, 0, 500).astype(weight.dtype)
        if writer == "put":
            client.put(f"{job_name}/weights/{name}", weight - change)
        else:
            client.run("assign_sub", client.handle(f"{job_name}/weights/{name}"), change)
        model.weights[name] = weight - change
        model.masters[name][::2] = model.weights[name][::2]
    trainer.step(1, like(SMALL, 2), then)
    assert not trainer.encoded
    assert_equal(trainer.weights, model.step([like(SMALL, 2)], then))


def test_a_weight_of_another_dtype_or_shape_starts_afresh(server, connect, job_name, trainers):
    (trainer,), client = trainers(SMALL), connect(server.tcp)
    trainer.step(0, SMALL, "int8")
    start = like(blank(a=(3000, "f2"), b=((2, 1000), BF16)), 5)
    for name, weight in start.items():
        client.put(f"{job_name}/weights/{name}", weight)
        client.delete(f"{job_name}/optimizer/velocity/{name}")
    trainer.step(1, like(start, 6), "int8")
    assert_equal(trainer.weights, Model(start).step([like(start, 6)], "int8"))


def test_formats_and_plain_steps_may_alternate(server, connect, job_name, trainers):
    (trainer,), model = trainers(SMALL), Model(SMALL)
    for key, how in enumerate([None, "int4", "bfloat16", "int8", None, None, "int4", None]):
        trainer.step(key, like(SMALL, key), how)
        assert bool(trainer.encoded) == bool(how)
        assert_equal(trainer.weights, model.step([like(SMALL, key)], how))
    names = {info.name for info in connect(server.tcp).list()}
    kept = {name.split("/", 2)[2] for name in names if name.startswith(f"{job_name}/optimizer/")}
    assert kept == {"master/b", "velocity/a", "velocity/b"}


@pytest.mark.parametrize("how", FORMATS)
def test_the_infinities_of_a_mask_stay_and_spoil_no_block(trainers, how):
    start = like(blank(mask=(2000, "f4"), wide=(2000, "f8")), 0)
    start["mask"][::3], start["wide"][::5], start["wide"][1] = -np.inf, np.inf, 1e300
    (trainer,), model = trainers(start), Model(start)
    for key in range(2):
        trainer.step(key, like(start, key), how)
        assert_equal(trainer.weights, model.step([like(start, key)], how))
    for name, weight in start.items():
        assert_same(np.isfinite(trainer.weights[name]), np.isfinite(weight))


@pytest.mark.parametrize("sizes", [None, [1000]], ids=["raw", "chunked"])
@pytest.mark.parametrize(
    ("how", "value", "words"),
    [
        ("int8", np.nan, "one of the elements from 39936 to 39999 is NaN or infinite as int8"),
        ("int4", np.inf, "one of the elements from 39936 to 39999 is NaN or infinite as int4"),
        ("bfloat16", np.nan, "element 39990 is NaN or infinite as bfloat16"),
        ("float16", 1e5, "element 39990 is NaN or infinite as float16"),
    ],
)
def test_a_delta_that_is_not_finite_is_refused(trainers, how, value, words, sizes):
    start = {"w": np.zeros(40_000, "f4")}
    bad, good = trainers(start, 2, min_workers=1, straggler_wait_micros=3600_000_000)
    delta = {"w": np.ones(40_000, "f4")}
    delta["w"][39_990] = value
    message = bad.step(0, delta, how, code=Code.INVALID_ARGUMENT, sizes=sizes).message
    assert f'float32[40000] "w" is not finite: {words}' in message
    assert good.step(0, start, how).contributors == [1]

    # A delta of weight 0 is not read.
    bad.give(9, delta, how, key=1, weight=0, sizes=sizes, **SGD)
    assert good.step(1, start, how).contributors == [0, 1]
    assert_equal(good.weights, start)


@pytest.mark.parametrize(
    ("scale", "code", "finite"),
    [(np.inf, 0, False), (-np.inf, 1, False), (2.67e36, -128, False), (2.67e36, 127, True)],
)
def test_a_scale_that_makes_a_value_overflow_is_refused(trainers, scale, code, finite):
    start = {"w": np.zeros(1024, "f4")}
    (trainer,) = trainers(start)
    page = np.float32([1, 1, scale, 1, 0]).tobytes() + np.full(1024, code, "i1").tobytes()
    expected = Code.OK if finite else Code.INVALID_ARGUMENT
    result = trainer.step(0, start, "int8", encoded={"w": page}, code=expected)
    assert finite or "from 512 to 767" in result.message
    assert trainer.latest().step == finite and np.isfinite(trainer.weights["w"]).all()


@pytest.mark.parametrize(
    ("how", "weight", "delta", "lr"),
    [("int8", 3e38, -3e38, 1), ("float16", 0, 60_000, 2)],
    ids=["master", "difference"],
)
def test_a_step_that_would_overflow_changes_nothing(trainers, how, weight, delta, lr):
    start, deltas = {"w": np.zeros(1024, "f4")}, {"w": np.zeros(1024, "f4")}
    start["w"][700], deltas["w"][700] = weight, delta
    (trainer,) = trainers(start)
    version = trainer.version
    message = trainer.call(deltas, Code.ABORTED, how=how, **plain_sgd(lr)).message
    assert "element 700 of the resident float32[1024]" in message
    assert ("compression to float16" in message) == (how == "float16")
    assert trainer.latest().step == 0 and trainer.version == version


def test_compression_is_not_blamed_for_a_weight_that_leaves_its_own_dtype(trainers):
    (trainer,) = trainers({"w": np.full(1024, 60_000, "f2")})
    deltas = {"w": np.full(1024, -10_000, "f2")}
    message = trainer.call(deltas, Code.ABORTED, how="int8", **plain_sgd(1)).message
    assert "would not be finite" in message and "compression" not in message


def test_a_nan_that_was_put_in_a_weight_is_named(server, connect, job_name, trainers):
    (trainer,), weight = trainers(SMALL), SMALL["b"].copy()
    weight[300] = np.nan
    connect(server.tcp).put(f"{job_name}/weights/b", weight)
    message = trainer.step(0, SMALL, "int8", code=Code.FAILED_PRECONDITION).message
    assert "element 300 of the resident bfloat16[2000]" in message


def test_the_memory_for_the_master_is_checked_before_any_upload(
    start_server, connect, job_name, trainers
):
    # The weights, their mean, and the new weights and velocity fit. A master as well does not.
    server, start = start_server("--memory-limit=76MiB"), {"w": np.zeros(4 * MIB, "f4")}
    (trainer,) = trainers({"w": np.zeros(1, "f4")}, target=server.tcp)
    connect(server.tcp).put(f"{job_name}/weights/w", start["w"])
    trainer.contribute(99, chunked([4 * MIB], name="w"), compression="COMPRESSION_INT8", **SGD)
    trainer.result(99, Code.RESOURCE_EXHAUSTED)
    assert not trainer.accepted
    assert trainer.step(0, start, None, sizes=[MIB]).step == 1
