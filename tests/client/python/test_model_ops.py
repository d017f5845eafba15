"""The ops that models are written with, against NumPy and PyTorch, and their errors."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import fanfold
from harness.checks import Code, assert_same, invalid, refused, sample


def evaluate(client, build, **inputs):
    p = fanfold.Program()
    p.output(y=build(p, *map(p.input, inputs)))
    return client.run(p, inputs=inputs)["y"]


def test_basic_indexing_agrees_with_numpy(client):
    x, dice = sample((4, 5, 3), "f4"), random.Random(0)

    def bound():
        return dice.choice([None, dice.randint(-7, 7)])

    def item():
        cut = slice(bound(), bound(), dice.choice([None, 1, 2, -1, -3]))
        return dice.choice([None, ..., dice.randint(-5, 4), cut, cut])

    for _ in range(400):
        index = tuple(item() for _ in range(dice.randint(0, 4)))
        try:
            expected = x[index]
        except IndexError:
            with invalid(""):
                evaluate(client, lambda _, value, index=index: value[index], x=x)
        else:
            assert_same(
                evaluate(client, lambda _, value, index=index: value[index], x=x),
                np.asarray(expected),
            )


def test_a_value_refuses_what_is_not_basic_indexing():
    x = fanfold.Program().input("x")
    for index in ([0, 1], x, True, 1.0, slice(0, x)):
        with invalid("use Program.gather"):
            x[index]
    with pytest.raises(TypeError, match="unstack"):
        list(x)


def test_methods_of_a_value_and_shapes_that_mix_numbers_with_values(client):
    x = sample((2, 3, 4), "f8")
    y = evaluate(
        client, lambda p, x: x.reshape(p.shape(x)[0], -1).T.sum(axis=1, keepdims=True), x=x
    )
    assert_same(y, x.reshape(2, -1).T.sum(axis=1, keepdims=True))
    assert_same(
        evaluate(client, lambda p, x: p.fill(1.0, [p.shape(x)[-1] * 2, 3]), x=x),
        np.ones((8, 3), "f4"),
    )


def test_axis_and_axes_stand_for_each_other(client):
    x = sample((2, 3), "f8")
    assert_same(client.run("sum", x, axis=1), x.sum(1))
    assert_same(
        evaluate(client, lambda p, x: p.cumsum(p.max(x, axis=0), axes=[0]), x=x), x.max(0).cumsum()
    )
    with invalid("give one of them"):
        fanfold.Program().sum(x, axes=0, axis=0)


def test_split_and_unstack_give_tuples_and_concat_and_stack_take_lists(client):
    x = sample((3, 4), "f4")
    left, right = client.run("split", x, sizes=[1, -1], axis=1)
    assert_same(evaluate(client, lambda p: p.concat([left, right], axis=1)), x)
    assert_same(evaluate(client, lambda p, x: p.stack(p.unstack(x, 1, num=4)), x=x), x.T.copy())
    assert len(client.run("split", x, sizes=[3])) == 1
    with invalid("sizes must list"):
        client.run("split", x, sizes=2)


@pytest.mark.parametrize(
    ("op", "attributes", "reference"),
    [
        ("softmax", {}, lambda x: x.softmax(-1)),
        ("gelu", {}, functional.gelu),
        ("gelu", {"approximate": "tanh"}, lambda x: functional.gelu(x, approximate="tanh")),
        ("silu", {}, functional.silu),
        ("softplus", {}, functional.softplus),
        ("layer_norm", {}, lambda x, w, b: functional.layer_norm(x, w.shape, w, b)),
        ("rms_norm", {}, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)),
        (
            "cross_entropy",
            {},
            lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
        ),
    ],
)
def test_results_and_gradients_agree_with_pytorch(client, op, attributes, reference):
    torch.manual_seed(0)
    operands = [torch.randn(37, 301) * 3, torch.randn(301), torch.randn(301)][
        : len(client.info().ops[op].operands)
    ]
    if op == "cross_entropy":
        operands[0][:, 300], operands[1] = -torch.inf, torch.randint(300, [37])
    floats = [x.requires_grad_() for x in operands if x.is_floating_point()]
    expected = reference(*operands)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(client.run(op, *operands, **attributes), expected)
    gradients = client.grad(op, *operands, upstream=upstream, **attributes)
    torch.testing.assert_close(
        gradients[: len(floats)], torch.autograd.grad(expected, floats, upstream)
    )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda p, x: p.slice(x, [1], [9], axes=[1]), ["(slice)", "stop 9", "[2,3]"]),
        (lambda p, x: x[2], ["(slice)", "[2,3]"]),
        (lambda p, x: p.split(x, [2, 2], 1)[0], ["(split)", "[2,2]", "[2,3]"]),
        (lambda p, x: p.concat(x, x.T), ["(concat)", "[3,2]", "[2,3]"]),
        (lambda p, x: p.cross_entropy(x, [0, 1, 2]), ["(cross_entropy)", "[3]", "[2,3]"]),
        (
            lambda p, x: p.cross_entropy(x, [0, 3]),
            ["(cross_entropy)", "3 at position [1]", "size 3"],
        ),
    ],
)
def test_what_does_not_fit_names_the_node_the_value_the_shapes_and_the_line(
    each_client, build, words
):
    with pytest.raises(fanfold.Error) as caught:
        evaluate(each_client, build, x=np.ones((2, 3), "f4"))
    message = caught.value.message
    assert message.startswith("node ") and all(word in message for word in words), message
    assert message.endswith(f"(at {__file__}:{build.__code__.co_firstlineno})")


def test_the_source_line_is_right_behind_a_node_whose_attribute_is_an_input(each_client):
    p = fanfold.Program()
    x = p.dropout(p.input("x"), 1, rate=p.input("rate"))
    p.output(y=p.gather(x, p.input("i")))
    line = inspect.currentframe().f_lineno
    inputs = {"x": np.ones(2, "f4"), "rate": 0, "i": 0}
    each_client.run(p, inputs=inputs)
    for change, at in [({"i": 2}, line - 1), ({"rate": 2}, line - 2)]:
        with invalid(f"test_model_ops.py:{at})"):
            each_client.run(p, inputs=inputs | change)


def test_a_table_that_fills_the_server_is_updated_in_place_and_survives_a_bad_index(
    start_server, connect
):
    client = connect(start_server("--memory-limit=96MiB").unix)
    table = client.put_zeros("table", [1 << 18, 64])
    p = fanfold.Program()
    p.apply_sgd(table, p.grad(p.gather(table, p.input("ids")), [table])[0], lr=0.5)
    for _ in range(2):
        result = client.run(p, inputs={"ids": np.int64([5, 9, 5])})
    assert 64 << 20 < client.explain(p, inputs={"ids": np.int64([5, 9, 5])}).peak_bytes < 65 << 20
    assert result.kernel_time > 0 and result.batch_size == 1
    with invalid("262144 at position [2]"):
        client.run(p, inputs={"ids": np.int64([5, 9, 1 << 18])})
    assert client.handle(table).version == result.updated["table"].version
    assert client.run("gather", table, [5, 9, 0])[:, 0].tolist() == [-2, -1, 0]
    assert client.run("sum", table) == -3 * 64
    with refused(Code.RESOURCE_EXHAUSTED, '"second"'):
        client.put_zeros("second", table.shape)


def test_zeros_replace_a_tensor_unless_it_is_to_be_kept(client):
    client.put("z", np.ones(70_000, "i4"))
    assert client.put_zeros("z", 3, if_absent=True).shape == (70_000,)
    client.delete("z")
    handle = client.put_zeros("z", [70_000, 1], torch.int32)
    assert client.get(handle).equal(torch.zeros(70_000, 1, dtype=torch.int32))


@pytest.mark.parametrize("sum_axis", [0, 1])
@pytest.mark.parametrize("shift_shape", [(4, 1), (1, 4), (4, 4), ()])
@pytest.mark.parametrize("keepdims", [True, False])
def test_the_gradients_of_a_softmax_by_hand_and_of_formulas_like_it(
    client, sum_axis, shift_shape, keepdims
):
    shapes = {"x": (4, 4), "m": shift_shape, "g": (4, 4)}
    inputs = {n: torch.tensor(sample(s, "f8", ord(n)) / 50) for n, s in shapes.items()}

    def formula(xp, x, m):
        shifted = x - m
        powers = xp.exp(shifted)
        total = xp.sum(powers, axis=sum_axis, keepdims=keepdims)
        return powers / total, [x, m, shifted, powers, total]

    y, values = formula(torch, *(inputs[name].clone().requires_grad_() for name in "xm"))
    for i, expected in enumerate(torch.autograd.grad(y, values, inputs["g"])):

        def build(p, x, m, g, i=i):
            y, values = formula(p, x, m)
            return p.grad(y, [values[i], x], upstream=g)[0]

        torch.testing.assert_close(evaluate(client, build, **inputs), expected)


def test_the_maximum_of_a_wide_softmax_by_hand_adds_no_error_to_its_gradient(client):
    x, g = (torch.tensor(sample((8, 20_011), "f4", seed) / 25) for seed in (1, 2))

    def build(p, x, g):
        powers = p.exp(x - p.max(x, axis=-1, keepdims=True))
        return p.grad(powers / p.sum(powers, axis=-1, keepdims=True), [x], upstream=g)[0]

    wide = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(wide.softmax(-1), wide, g.double())
    assert (evaluate(client, build, x=x, g=g) - expected).abs().max() < 1e-6 * expected.abs().max()


@pytest.mark.parametrize("index", [3, 9, -4, 2**31, -(2**40)])
def test_an_index_out_of_range_is_named_as_it_was_written(client, index):
    with invalid(f"index {index} is out of range for axis 0 of shape [3,4]"):
        evaluate(client, lambda _, x: x[index], x=sample((3, 4)))


def test_a_rate_in_place_of_dropouts_seed_is_named():
    p = fanfold.Program()
    with invalid("did you mean rate=0.1?"):
        p.dropout(p.input("x"), 0.1)


def test_the_plan_of_a_sparse_update_says_that_its_copy_is_skipped(client):
    table, sparse, dense = client.put_zeros("t", [200, 50]), fanfold.Program(), fanfold.Program()
    sparse.apply_sgd(table, sparse.grad(sparse.sum(sparse.gather(table, [1, 2])), [table])[0])
    dense.assign(table, dense.neg(table))
    assert "an update in place skips" in str(client.explain(sparse))
    assert "skips" not in str(client.explain(dense))
