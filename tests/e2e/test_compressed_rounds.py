"""Compressed all-reduces by the raw protocol, against compression.proto in NumPy."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest

from fanfold._protocol import pb
from harness import compression, raw
from harness.checks import Code
from harness.compression import FORMATS
from harness.raw_rounds import Kind, Worker, chunked, format_of, wait_for_arrivals
from harness.rounds import MIB, noise, reduced, together

FLOATS = ["f4", "f8", "f2", ml_dtypes.bfloat16]
MODES = pytest.mark.parametrize("elastic", [False, True], ids=["strict", "elastic"])
LARGEST = np.finfo("f4").max


@pytest.fixture
def workers(server, job_name):
    """Joins all ranks of job_name by the raw protocol."""
    with contextlib.ExitStack() as stack:

        def workers(count, elastic=False, target=server.tcp, **join):
            join = {"world_size": count, "min_workers": count if elastic else 0} | join
            made = [Worker(target, job=job_name, rank=rank, **join) for rank in range(count)]
            return [stack.enter_context(worker).admitted() for worker in made]

        yield workers


def all_reduce(ranks, tag, parts, how, weights=None, **fields):
    """The tensors that the ranks get, which must be the same on all."""

    def run(worker):
        rank = worker.joined.rank
        weight = weights and weights[rank]
        worker.give(tag, parts[rank], how, key=tag, weight=weight, **fields)
        return worker.result(tag).tensors

    results = together(ranks, run)
    assert all(tensors == results[0] for tensors in results)
    return results[0]


def expected_bytes(how, arrays, op="sum", weights=None):
    if not compression.applies(how, arrays[0]):
        return reduced(arrays, op, weights).tobytes()
    values = [compression.round_trip(how, x) for x in arrays]
    return compression.encode(how, compression.reduce(values, op, weights))


def assert_reduced(tensors, parts, how, op="sum", weights=None):
    for tensor, (name, first) in zip(tensors, parts[0].items(), strict=True):
        assert (tensor.name, tensor.dtype) == (name, first.dtype.name)
        assert tuple(tensor.shape) == first.shape
        assert format_of(tensor) == (how if compression.applies(how, first) else None)
        same = tensor.raw == expected_bytes(how, [part[name] for part in parts], op, weights)
        assert same, name


def awkward(seed):
    """Blocks of every magnitude, some of them with a zero, a NaN or an infinity."""
    random = np.random.default_rng(seed)
    x = np.ldexp(random.standard_normal((140, 256)), np.arange(-155, 125, 2)[:, None]).astype("f4")
    x[:, :8] = -0.0
    specials = [np.nan, np.inf, -np.inf, LARGEST, -LARGEST, 65504, 65520, 1e-45]
    x[random.integers(0, 140, len(specials)), 10] = specials
    return x


def test_the_server_lists_the_feature(client, workers):
    assert "compression" in client.info().features
    assert "compression" in workers(1)[0].joined.features


@MODES
@pytest.mark.parametrize("how", FORMATS)
def test_each_op_on_the_tensors_that_the_rule_selects(workers, elastic, how):
    layout = {f"float{i}": ((3, 343), dtype) for i, dtype in enumerate(FLOATS)}
    layout |= {"least": (1024, "f4"), "small": (1023, "f4"), "whole": (2000, "i4")}
    parts = [{name: noise(*layout[name], rank) for name in layout} for rank in range(3)]
    ranks = workers(3, elastic)
    cases = [(op, None) for op in ("sum", "mean", "min", "max")]
    for tag, (op, weights) in enumerate([*cases, ("sum", [3, 0, 2]), ("mean", [1, 5, 2])]):
        assert_reduced(all_reduce(ranks, tag, parts, how, weights, op=op), parts, how, op, weights)


@MODES
@pytest.mark.parametrize("how", FORMATS)
def test_chunks_may_end_anywhere_in_a_page(workers, elastic, how):
    layout = {"a": (3, "i1"), "b": (2_100_001, "f4"), "c": (0, "f4"), "d": (29_121, "f8")}
    parts = [{name: noise(*layout[name], rank) for name in layout} for rank in range(2)]
    sizes = [1, 3, 4099, 16_383, 262_145, 7]
    assert_reduced(all_reduce(workers(2, elastic), 1, parts, how, sizes=sizes), parts, how)


@pytest.mark.parametrize("how", FORMATS)
@pytest.mark.parametrize("count", [1, 2, 19])
def test_the_bits_are_those_of_reducing_the_values_uncompressed(workers, how, count):
    parts = [{"x": awkward(rank)} for rank in range(count)]
    values = [{"x": compression.round_trip(how, part["x"])} for part in parts]
    ranks, tags = workers(count), itertools.count()
    fractions = [0.3 * (rank + 1) for rank in range(count)]
    lone = [0] * (count - 1) + [1]
    cases = list(itertools.product(["sum", "mean"], [None, fractions, lone]))
    for op, weights in [*cases, ("sum", [0] * count), ("min", None), ("max", None)]:
        (plain,) = all_reduce(ranks, next(tags), values, None, weights, op=op)
        (encoded,) = all_reduce(ranks, next(tags), parts, how, weights, op=op)
        same = encoded.raw == compression.encode(how, raw.to_array(plain))
        assert same, (op, weights)


@pytest.mark.parametrize("how", ["int8", "int4"])
def test_only_the_block_of_a_nan_or_an_infinity_is_lost(workers, how):
    x = np.ones(1024, "f8")
    x[[0, 256, 512, 768]] = np.nan, -np.inf, 1e39, LARGEST
    (tensor,) = all_reduce(workers(1), 1, [{"x": x}], how)
    values = compression.decode(how, tensor.raw, x.shape).reshape(4, 256)
    block = compression.BLOCKS[how][0]
    assert np.isnan(values[:3, :block]).all() and (values[:3, block:] == 1).all()
    assert np.isfinite(values[3]).all() and values[3, 0] > 0.999 * LARGEST


@MODES
def test_codes_past_the_end_of_a_tensor_change_nothing(workers, elastic):
    x = np.float32([127] + [1] * 1024) / 127
    page = bytearray(compression.encode("int8", x))
    page[-256:] = b"\x01" + b"\x80" * 255
    (tensor,) = all_reduce(workers(1, elastic), 1, [{"x": x}], "int8", encoded={"x": bytes(page)})
    assert tensor.raw == compression.encode("int8", compression.decode("int8", page, x.shape))


@pytest.mark.parametrize("how", ["int4", "float16"])
@pytest.mark.parametrize("shared_ranks", [1, 2])
def test_a_result_may_replace_its_input_in_shared_memory(server, workers, how, shared_ranks):
    parts = [{"x": noise(2_000_003, "f4", rank)} for rank in range(2)]
    expected = expected_bytes(how, [part["x"] for part in parts])
    regions = raw.RegionSocket(server.unix)

    def run(worker):
        part = parts[worker.joined.rank]
        if worker.joined.rank >= shared_ranks:
            worker.give(1, part, how, sizes=[MIB // 4])
            return worker.result(1).tensors[0].raw
        token, memory = memories[worker.joined.rank]
        memory[1:-1] = compression.encode(how, part["x"])
        place = pb.SharedRange(region=token, offset=1, length=len(expected))
        tensor = raw.tensor("x", part["x"], shared=place)
        worker.contribute(
            1, tensor, destinations=[tensor], compression=f"COMPRESSION_{how.upper()}"
        )
        assert format_of(worker.result(1).tensors[0]) == how
        assert memory[0] == memory[-1] == 0
        return memory[1:-1]

    with regions.socket:
        memories = [regions.attach(len(expected) + 2) for _ in range(shared_ranks)]
        same = together(workers(2, target=server.unix), run) == [expected] * 2
    assert same


@pytest.mark.parametrize("how", ["int8", "int4", "bfloat16"])
def test_servers_share_the_stripes_of_the_encoded_bytes(server, start_server, workers, how):
    targets = [server.tcp, start_server().tcp]
    parts = [[noise(size, "f4", rank) for size in (4_000_001, 1030, 2050)] for rank in range(2)]
    tensors = [chunked(x.shape, name=str(i)) for i, x in enumerate(parts[0])]

    def stripes(payloads, index):
        cut = [data[i : i + MIB] for data in payloads for i in range(0, len(data), MIB)]
        return b"".join(cut[index::2])

    def run(worker):
        worker.contribute(1, *tensors, compression=f"COMPRESSION_{how.upper()}")
        own = stripes([compression.encode(how, x) for x in parts[worker.joined.rank]], index)
        worker.upload(1, own, itertools.repeat(MIB // 4))
        return worker.download(1, len(own))

    results = [expected_bytes(how, arrays) for arrays in zip(*parts, strict=True)]
    for index, target in enumerate(targets):
        ranks = workers(2, target=target, servers=targets, server_index=index)
        same = together(ranks, run) == [stripes(results, index)] * 2
        assert same


def test_ranks_of_a_strict_job_that_disagree_are_both_named(server, job_name, workers):
    first, second = workers(2)
    first.give(1, {"x": np.ones(3, "f4")}, "int8")
    wait_for_arrivals(server.tcp, job_name, [0])
    second.give(1, {"x": np.ones(3, "f4")})
    for worker in (first, second):
        assert (
            "rank 1 gave compression none, but rank 0 gave compression int8" in worker.ending()[1]
        )


def test_an_elastic_rank_that_disagrees_is_refused_and_may_try_again(server, job_name, workers):
    first, second = workers(2, elastic=True)
    part = {"x": noise(2000, "f4", 0)}
    first.give(1, part, "bfloat16")
    wait_for_arrivals(server.tcp, job_name, [0])
    second.give(1, part, "float16")
    message = second.result(1, Code.INVALID_ARGUMENT).message
    assert "rank 1 gave compression float16, but rank 0 gave compression bfloat16" in message
    # These two have the same encoded size as the first.
    second.give(2, {"x": part["x"].astype("f8")}, "bfloat16")
    assert "float64[2000]" in second.result(2, Code.INVALID_ARGUMENT).message
    second.give(3, {"x": part["x"].reshape(2, 1000)}, "bfloat16")
    assert "float32[2,1000]" in second.result(3, Code.INVALID_ARGUMENT).message
    second.give(4, part, "bfloat16")
    assert_reduced(second.result(4).tensors, [part, part], "bfloat16")


@pytest.mark.parametrize(
    ("source", "fields", "words"),
    [
        ({"raw": bytes(4096)}, {}, "float32[1024], compressed as int8: uint8[1044] takes 1044"),
        ({"floats": [0] * 1044}, {}, "cannot be a typed list"),
        ({"chunked": True}, {"compression": 9}, "compression 9 is none that this server knows"),
        ({"chunked": True}, {"kind": Kind.KIND_ALL_GATHER}, "all_gather cannot be compressed"),
        ({"chunked": True}, {"kind": Kind.KIND_INIT}, "init cannot be compressed"),
    ],
)
def test_bad_contributions_are_refused(workers, source, fields, words):
    (worker,) = workers(1, elastic=True)
    tensor = pb.Tensor(dtype="float32", shape=[1024], **source)
    worker.contribute(1, tensor, **({"compression": "COMPRESSION_INT8"} | fields))
    assert words in worker.result(1, Code.INVALID_ARGUMENT).message


def test_a_mean_needs_a_weight_above_zero(workers):
    (worker,) = workers(1, elastic=True)
    worker.give(1, {"x": np.ones(1024, "f4")}, "int8", op="mean", weight=0)
    assert "there is no mean" in worker.result(1, Code.ABORTED).message


def test_elastic_contributions_stay_compressed_in_memory(start_server, workers):
    ranks = workers(3, elastic=True, target=start_server("--memory-limit=32MiB").tcp)
    parts = [{"x": noise(8 * MIB, "f4", 0)}] * 3
    ranks[0].contribute(1, chunked([8 * MIB]))
    ranks[0].result(1, Code.RESOURCE_EXHAUSTED)
    assert_reduced(all_reduce(ranks, 2, parts, "int4", sizes=[MIB]), parts, "int4")


def test_a_result_names_the_workers_contribution_that_counted(server, job_name):
    def join(rank, worker_id):
        fields = {"world_size": 3, "min_workers": 1, "rank": rank, "worker_id": worker_id}
        return stack.enter_context(Worker(server.tcp, job=job_name, **fields)).admitted()

    def counted_tag(worker, tag):
        worker.give(tag, {"x": np.ones(1024, "f4")}, "int8")
        result = worker.result(tag)
        assert result.contributors == [0]
        return result.counted_tag if result.HasField("counted_tag") else None

    with contextlib.ExitStack() as stack:
        first, late = join(0, worker_id=7), join(1, worker_id=8)
        assert counted_tag(first, tag=0) == 0
        assert counted_tag(late, tag=0) is None
        assert counted_tag(first, tag=2) == 0
        assert counted_tag(join(2, worker_id=7), tag=0) == 0
        assert counted_tag(join(0, worker_id=9), tag=0) is None
