"""What explain shows of the compiler's passes, and programs of many nodes."""

import numpy as np
import pytest

import fanfold
from harness.checks import assert_same, sample

INPUTS = {"x": sample((64, 96)) / 50, "b": sample(96, seed=1) / 50, "g": sample((64, 96), seed=2)}


def program():
    p = fanfold.Program()
    return p, p.input("x"), p.input("b"), p.input("g")


def test_the_whole_backward_of_a_broadcast_tanh_is_one_kernel(client):
    p, x, b, g = program()
    dx, db = p.grad(p.tanh(x + p.broadcast_to(b, p.shape(x))), [x, b], upstream=g)
    p.output(dx=dx, db=db)
    plan = client.explain(p, inputs=INPUTS)
    assert [kernel.kind for kernel in plan.kernels] == ["fused"], plan

    wide = {name: array.astype("f8") for name, array in INPUTS.items()}
    expected = wide["g"] * (1 - np.tanh(wide["x"] + wide["b"]) ** 2)
    results = client.run(p, inputs=INPUTS)
    np.testing.assert_allclose(results["dx"], expected, atol=1e-4)
    np.testing.assert_allclose(results["db"], expected.sum(0), atol=1e-3)


def test_a_gradient_written_out_by_hand_is_the_kernel_of_sum_to(client):
    by_hand, x, b, g = program()
    _, axes = by_hand.broadcast_gradient_args(by_hand.shape(x), by_hand.shape(b))
    by_hand.output(db=by_hand.reshape(by_hand.sum(g, axes), by_hand.shape(b)))

    plan = client.explain(by_hand, inputs=INPUTS)
    (expected,) = client.explain("sum_to", INPUTS["g"], shape=[96]).kernels
    assert [(kernel.kind, kernel.shape) for kernel in plan.kernels] == [("fused", expected.shape)]
    assert any(name.startswith("shape") for name in plan.folded)
    assert_same(
        client.run(by_hand, inputs=INPUTS)["db"], client.run("sum_to", INPUTS["g"], shape=96)
    )


def test_repeats_are_folded_and_unused_nodes_are_dead(client):
    p, x, b, _ = program()
    p.exp(b)
    p.output(y=p.tanh(x) + p.tanh(x))
    plan = client.explain(p, inputs=INPUTS)
    assert [name.partition("#")[0] for name in plan.folded] == ["tanh"]
    assert [name.partition("#")[0] for name in plan.dead] == ["exp"]
    (kernel,) = plan.kernels
    assert "y" in kernel.nodes and plan.dead[0] in str(plan)


def test_a_fused_backward_needs_little_more_than_its_inputs_and_outputs(client):
    x = np.broadcast_to(np.float32(0), (501, 1, 32, 1280))
    p, a, s, g = program()
    da, ds = p.grad(a * s, [a, s], upstream=g)
    p.output(da=da, ds=ds)
    plan = client.explain(p, inputs={"x": x, "b": x[:1, :, :1], "g": x})
    assert 3 * x.nbytes <= plan.peak_bytes <= 1.05 * 3 * x.nbytes


@pytest.mark.parametrize("reduce_every", [7000, 7])
def test_a_7000_node_program_and_its_gradient(client, reduce_every):
    p = fanfold.Program()
    y = x = p.input("x")
    start = np.linspace(-1, 1, 8)
    value, jacobian = start, np.eye(8)
    for i in range(1, 3501):
        y = p.tanh(y) + x
        jacobian = (1 - np.tanh(value) ** 2)[:, None] * jacobian + np.eye(8)
        value = np.tanh(value) + start
        if i % reduce_every == 0:
            y = y - p.mean(y)
            value, jacobian = value - value.mean(), jacobian - jacobian.mean(0)
    weights = np.arange(8.0)
    p.output(y=y, dx=p.grad(y, [x], upstream=weights)[0])
    results = client.run(p, inputs={"x": start})
    np.testing.assert_allclose(results["y"], value, rtol=1e-9)
    np.testing.assert_allclose(results["dx"], weights @ jacobian, rtol=1e-9)


def test_new_numbers_and_settings_do_not_compile_again(start_server, connect):
    server = start_server()
    client = connect(server.tcp)
    w = client.put("w", np.float32([100]))
    for i in range(1, 6):
        assert client.run("mul", np.float32([2]), i / 2) == i
        client.run("apply_sgd", w, np.float32([1]), lr=i / 2)
    assert client.get(w) == 92.5
    assert server.metric("fanfold_plan_cache_lookups_total", result="miss") == 2
    assert server.metric("fanfold_plan_cache_lookups_total", result="hit") == 8
