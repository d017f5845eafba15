"""Building and running a Program."""

import inspect
import operator

import numpy as np
import pytest

import fanfold
from harness.checks import assert_same, invalid, sample


def test_each_op_has_a_method_with_the_servers_operands_and_attributes(client):
    for name, op in client.info().ops.items():
        if name == "grad":
            continue
        parameters = list(inspect.signature(getattr(fanfold.Program(), name)).parameters)
        axes = {"axis", "axes"} if {"axis", "axes"} & set(op.attributes) else set()
        assert set(parameters[len(op.operands) :]) == set(op.attributes) | axes, name


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operators_agree_with_numpy_on_either_side(client, name):
    apply = getattr(operator, name)
    a, b = np.float64([[1, 2], [3, 5]]), np.float64([[2, 2], [4, 1]])
    p = fanfold.Program()
    x, y = p.input("x"), p.input("y")
    p.output(values=apply(x, y), array_first=apply(a, y), list_second=apply(x, b.tolist()))
    for result in client.run(p, inputs={"x": a, "y": b}).values():
        np.testing.assert_allclose(result, apply(a, b), rtol=1e-14, strict=True)


def test_unary_and_logical_operators(client):
    p = fanfold.Program()
    x = p.input("x")
    p.output(y=p.where(((x > -2) & ~(x > 1)) | (x == 3), abs(x), 1 - -x))
    assert client.run(p, inputs={"x": np.int8([-3, -1, 2, 3])})["y"].tolist() == [-2, 1, 3, 3]


def test_each_method_runs_the_op_of_its_name(client):
    p = fanfold.Program()
    p._node = lambda op, operands, results, **attributes: [(op, operands, attributes)] * results
    for name, op in client.info().ops.items():
        if name == "grad":
            continue
        operands = [operand.strip("?.") for operand in op.operands]
        attributes = {key: {"sizes": [1], "num": 1}.get(key, key) for key in op.attributes}
        result = getattr(p, name)(*operands, **attributes)
        assert (result if op.results == 1 else result[0]) in [
            (name, sequence(operands), attributes) for sequence in (list, tuple)
        ]


def test_one_program_takes_inputs_of_any_shape_and_dtype(each_client):
    p = fanfold.Program()
    x, b = p.input("x"), p.input("b")
    loss = p.mean(p.square(p.tanh(x + b)))
    (db,) = p.grad(loss, [b])
    p.output(loss=loss, db=db)
    for shape, dtype in [((3, 4), "f4"), ((500, 300), "f8")]:
        x, b = sample(shape, dtype) / 100, sample(shape[1], dtype, 1) / 100
        results = each_client.run(p, inputs={"b": b, "x": x})
        y = np.tanh(x + b)
        assert list(results) == ["loss", "db"] and results["db"].dtype == dtype
        np.testing.assert_allclose(results["loss"], np.mean(y * y), rtol=1e-5)
        np.testing.assert_allclose(results["db"], (2 * y * (1 - y * y)).sum(0) / y.size, atol=1e-6)


def test_output_names_are_free(client):
    p = fanfold.Program()
    x, odd = p.input("x"), p.input("neg#2")
    y = -x
    p.output(x=y, same=y, passed=odd, **{"a b/é": p.add_n([y, y, odd])})
    results = client.run(p, inputs={"x": np.int32(1), "neg#2": np.int32(5)})
    assert results == {"x": -1, "same": -1, "passed": 5, "a b/é": 3}
    assert not np.shares_memory(results["x"], results["same"])


def test_a_program_may_grow_after_a_run_and_keeps_copies_of_arrays(client):
    p = fanfold.Program()
    array = np.float32([1, 2])
    y = p.input("x") * array
    array[:] = 0
    p.output(y=y)
    assert_same(client.run(p, inputs={"x": np.float32(3)})["y"], np.float32([3, 6]))
    p.output(z=p.sum(y))
    assert client.run(p, inputs={"x": np.float32(3)})["z"] == 9


def test_shapes_and_axes_may_be_values(client):
    p = fanfold.Program()
    g, b = p.input("g"), p.input("b")
    _, axes = p.broadcast_gradient_args(p.shape(g), p.shape(b))
    p.output(db=p.reshape(p.sum(g, axes), p.shape(b)), flat=p.reshape(g, p.input("shape")))
    g = sample((2, 3, 4), "int64")
    inputs = {"g": g, "b": np.zeros((3, 1)), "shape": [24]}
    results = client.run(p, inputs=inputs)
    assert_same(results["db"], g.sum((0, 2)).reshape(3, 1))
    assert_same(results["flat"], g.ravel())
    assert len(client.explain(p, inputs=inputs | {"shape": np.int32([24])}).kernels) >= 1


def test_an_attribute_may_be_an_input(client):
    w = client.put("w", np.float32(8))
    p = fanfold.Program()
    p.apply_sgd(w, np.float32(2), lr=p.input("lr"))
    for lr in (1, 0.5):
        client.run(p, inputs={"lr": lr})
    assert client.get(w) == 5
    with invalid("'lr'", "missing"):
        client.run(p)


def test_a_gradient_that_does_not_exist_is_none(client):
    p = fanfold.Program()
    x, n = p.input("x"), p.input("n")
    dx, dn = p.grad(x * p.cast(n, "float32"), [x, n], upstream=[1, 10])
    p.output(dx=dx, dn=dn)
    results = client.run(p, inputs={"x": np.float32([1, 1]), "n": np.int32(3)})
    assert results["dx"].tolist() == [3, 30] and results["dn"] is None


def test_explain_sends_no_elements_and_runs_nothing(client):
    w = client.put("w", np.float32(0))
    p = fanfold.Program()
    p.assign(w, p.sum(p.input("x"), axes=None))
    plan = client.explain(p, inputs={"x": np.broadcast_to(np.float32(1), (1 << 14, 1 << 14))})
    assert plan.kernels[0].kind == "fused" and plan.peak_bytes >= 1 << 30
    assert str(plan) == plan.text != "" and plan.dot.startswith("digraph")
    assert client.handle("w") == w


def test_mistakes_are_named(client):
    p = fanfold.Program()
    x = p.input("x")
    p.output(y=-x)
    for mistake, words in [
        (lambda: client.run(p, inputs={"x": 1, "X": 1}), ["'X'", "'x'"]),
        (lambda: client.run(p, inputs={"x": 1}, out={"z": np.empty(())}), ["'z'", "'y'"]),
        (lambda: client.run(p, inputs=[1]), ["dict"]),
        (lambda: client.run(p, {"x": 1}), ["inputs="]),
        (lambda: client.run(p), ["x", "y", "neg"]),
        (lambda: client.run("neg", inputs={"x": 1}), ["by position"]),
        (lambda: client.run("neg", x), ["Value"]),
        (lambda: fanfold.Program().neg(x), ["another program"]),
        (lambda: p.output(y=x), ["'y'", "taken"]),
        (lambda: p.grad(x, x), ["list"]),
        (lambda: p.grad(x, [np.ones(1)]), ["values and handles"]),
        (lambda: p.one_hot(x, depth=-x), ["depth"]),
        (lambda: bool(x), ["Program.where"]),
    ]:
        with invalid(*words):
            mistake()
