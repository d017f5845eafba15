"""Each bad request gets a status that names its cause, changes nothing, and fails alone."""

import grpc
import numpy as np
import pytest

import fanfold
from fanfold._protocol import pb
from harness import raw
from harness.checks import Code, invalid, refused

X = raw.tensor("x", np.float32([1, 2, 3]))


def neg(**fields):
    return raw.one_op("neg", pb.Tensor(name="x", **fields))


def program(*nodes, outputs=("y",), inputs=(X,)):
    nodes = [pb.Node(op=op, inputs=operands, outputs=[name]) for name, op, *operands in nodes]
    return pb.RunRequest(program=pb.Program(nodes=nodes, outputs=outputs), inputs=inputs)


def chain(length):
    names = ["x", *(f"n{i}" for i in range(length - 1)), "y"]
    return program(*((name, "neg", names[i]) for i, name in enumerate(names[1:])))


INVALID = {
    "unknown op": (raw.one_op("frobnicate", X), ["frobnicate"]),
    "unknown attribute": (
        raw.one_op("neg", X, attributes=[pb.Attribute(name="colour", text="red")]),
        ["colour", "neg"],
    ),
    "unknown activation": (
        raw.one_op("add", X, pb.Tensor(name="b", ints=[1]), attributes=[
            pb.Attribute(name="activation", text="swish")
        ]),
        ["swish"],
    ),
    "unknown dtype": (neg(dtype="float8", raw=b"1"), ["float8"]),
    "too few operands": (raw.one_op("add", X), ["add"]),
    "shapes that do not broadcast": (
        raw.one_op("add", X, raw.tensor("b", np.zeros((5, 4), "f4"))),
        ["add", "[3]", "[5,4]"],
    ),
    "two dtypes": (raw.one_op("add", X, raw.tensor("b", np.int32([1]))), ["float32", "int32"]),
    "negative size": (neg(dtype="float32", shape=[-1, 4], raw=b""), ["-1"]),
    "overflowing size": (neg(dtype="float32", shape=[1 << 40] * 2, raw=b""), [str(1 << 40)]),
    "rank 65": (neg(dtype="int8", shape=[1] * 65, raw=b"1"), ["64"]),
    "too few bytes": (neg(dtype="float32", shape=[3], raw=b"12345"), ["12", "5"]),
    "too many bytes": (neg(dtype="float32", shape=[1], raw=b"12345"), ["4", "5"]),
    "a list of the wrong length": (neg(dtype="float32", shape=[3], floats=[1]), ["3"]),
    "elements given twice": (neg(dtype="int8", ints=[1], raw=b"1"), ["x"]),
    "no elements": (neg(dtype="int8", shape=[2]), ["x"]),
    "a cycle": (program(("y", "neg", "loop"), ("loop", "neg", "y")), ["cycle"]),
    "an undefined input": (program(("y", "neg", "ghost")), ["y", "ghost"]),
    "an undefined output": (program(("y", "neg", "x"), outputs=["ghost"]), ["ghost"]),
    "a name defined twice": (program(("y", "neg", "x"), ("y", "abs", "x")), ["y"]),
    "an input given twice": (program(("y", "neg", "x"), inputs=[X, X]), ["x"]),
    "a bad node that is dead": (program(("y", "neg", "x"), ("idle", "neg", "ghost")), ["idle"]),
    "an update of what is not resident": (program(("y", "assign", "x", "x")), ["y", "resident"]),
}  # fmt: skip


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_request_is_named_in_a_unary_call_and_on_a_stream(server, case):
    request, words = INVALID[case]
    with raw.Stream(server.tcp) as stream:
        stream.call(1, request)
        message = stream.expect(1, Code.INVALID_ARGUMENT, *words).message
        stream.assert_open()
    with pytest.raises(grpc.RpcError) as caught:
        raw.run(server.tcp, request)
    assert (caught.value.code(), caught.value.details()) == (Code.INVALID_ARGUMENT, message)


def test_the_node_limit_is_exact(server):
    assert raw.to_array(raw.run(server.tcp, chain(65_536)).outputs[0]).tolist() == [1, 2, 3]
    with pytest.raises(grpc.RpcError) as caught:
        raw.run(server.tcp, chain(65_537))
    assert caught.value.code() == Code.RESOURCE_EXHAUSTED and "65536" in caught.value.details()


@pytest.mark.parametrize(
    ("method", "request_bytes", "code"),
    [
        ("Run", b"\xff\xff\xff", Code.INVALID_ARGUMENT),
        ("Run", raw.chunked_request(4).SerializeToString(), Code.INVALID_ARGUMENT),
        (
            "Run",
            neg(dtype="int8", raw=bytes(17 << 20)).SerializeToString(),
            Code.RESOURCE_EXHAUSTED,
        ),
        ("Nonesuch", b"", Code.UNIMPLEMENTED),
    ],
    ids=["not protobuf", "chunked", "oversized", "unknown method"],
)
def test_a_bad_unary_call(server, method, request_bytes, code):
    with pytest.raises(grpc.RpcError) as caught:
        raw.unary(server.tcp, f"/fanfold.v1.Runtime/{method}", request_bytes)
    assert caught.value.code() == code
    raw.assert_serving(server.tcp)


def test_a_unary_result_past_the_message_limit_is_refused(server):
    shape = pb.Attribute(name="shape", ints=[1 << 21, 3])
    with pytest.raises(grpc.RpcError) as caught:
        raw.run(server.tcp, raw.one_op("broadcast_to", X, attributes=[shape]))
    assert caught.value.code() == Code.RESOURCE_EXHAUSTED


def test_a_huge_name_does_not_break_the_status(server):
    with pytest.raises(grpc.RpcError) as caught:
        raw.run(server.tcp, raw.one_op("é\n" * 100_000, X))
    assert caught.value.code() == Code.INVALID_ARGUMENT


def test_results_too_large_to_exist(client):
    with invalid():
        client.run("broadcast_to", np.ones((1, 1, 1), "f4"), shape=[10**8] * 3)
    with refused(Code.RESOURCE_EXHAUSTED, "--memory-limit"):
        client.run("add", np.ones((10**6, 1), "f4"), np.ones((1, 10**6), "f4"))


@pytest.mark.parametrize(
    ("failure", "op"),
    [
        (lambda p, w: p.gather_nd(w, [[3]]), "gather_nd"),
        (lambda p, w: p.gather_nd(w, [[-1]]), "gather_nd"),
        (lambda p, w: p.scatter_nd_add(w, [[0], [2**40]], [1, 1]), "scatter_nd_add"),
        (lambda p, w: p.segment_sum(w, [0, 1, 2], num_segments=2), "segment_sum"),
        (lambda p, w: p.one_hot(w, depth=2), "one_hot"),
        (lambda p, w: 1 // w, "floor_div"),
        (lambda p, w: w ** (w - 1), "pow"),
        (lambda p, w: p.assign(w, w), "assign"),
        (lambda p, w: w + p.input("missing"), "add"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_program_that_fails_names_its_node_and_updates_nothing(client, failure, op):
    w = client.put("w", np.int32([0, 1, 2]))
    p = fanfold.Program()
    p.assign_add(w, 10)
    p.output(culprit=failure(p, p.resident(w)))
    with invalid("culprit", op):
        client.run(p)
    assert client.list() == [w] and client.get(w).tolist() == [0, 1, 2]
