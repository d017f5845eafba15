"""fanfold.torch.function, against PyTorch's own autograd and finite differences."""

import pytest
import torch

import fanfold
import fanfold.torch
from harness.checks import Code, invalid, refused


def leaves(*shapes, dtype=torch.float64):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=random, dtype=dtype, requires_grad=True) for s in shapes]


@pytest.fixture
def layer(client):
    p = fanfold.Program()
    p.output(y=p.tanh(p.input("x") @ p.input("w") + p.input("b")))
    return fanfold.torch.function(client, p)


def test_gradients_flow_through_it_to_the_layers_before(layer):
    x, w, b = leaves((5, 4), (4, 3), (3,))
    ours = torch.autograd.grad(layer(x.sin(), b=b, w=w).sum(), [x, w, b])
    theirs = torch.autograd.grad(torch.tanh(x.sin() @ w + b).sum(), [x, w, b])
    torch.testing.assert_close(ours, theirs)


def test_first_and_second_derivatives_match_finite_differences(layer):
    inputs = leaves((2, 3), (3, 2), (2,))
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs)


def test_several_outputs_and_inputs_without_gradients(client):
    p = fanfold.Program()
    x, n, scale, _ = (p.input(name) for name in ("x", "n", "scale", "unused"))
    p.output(a=x * p.cast(n, "float64"), b=p.exp(x) * scale, best=p.argmax(x))
    f = fanfold.torch.function(client, p)
    x, unused = leaves((3,), (2,))
    n = torch.tensor([1, 2, 3])

    y = f(x, n, 0.5, unused)
    assert y["best"] == x.argmax() and not y["best"].requires_grad
    (y["a"] + y["b"]).sum().backward()
    torch.testing.assert_close(x.grad, n + 0.5 * x.detach().exp())
    assert not unused.grad.any()
    (only_a,) = torch.autograd.grad(f(x, n, 0.5, unused)["a"].sum(), x)
    assert only_a.tolist() == [1, 2, 3]


def test_bfloat16(layer):
    x, w, b = leaves((5, 4), (4, 3), (3,), dtype=torch.bfloat16)
    layer(x, w, b).sum().backward()
    (expected,) = torch.autograd.grad(torch.tanh(x.double() @ w.double() + b.double()).sum(), b)
    torch.testing.assert_close(b.grad, expected, atol=0.02, rtol=0.02)


def test_backward_refuses_a_resident_tensor_that_changed_since_forward(client):
    w = client.put("w", torch.tensor([2.0, 3.0], dtype=torch.float64))
    p = fanfold.Program()
    p.output(y=p.sum(p.input("x") * w))
    f = fanfold.torch.function(client, p)
    (x,) = leaves((2,))
    assert torch.autograd.grad(f(x), x)[0].tolist() == [2, 3]

    y = f(x)
    client.run("assign_add", w, 1)
    with refused(Code.FAILED_PRECONDITION):
        y.backward()


def test_mistakes_are_named(client, layer):
    x, w, b = leaves((5, 4), (4, 3), (3,))
    for args, kwargs in [((x, w), {}), ((x, w, b, b), {}), ((x, w, b), {"x": x})]:
        with invalid("['x', 'w', 'b']"):
            layer(*args, **kwargs)
    p = fanfold.Program()
    with invalid("no outputs"):
        fanfold.torch.function(client, p)
    p.output(y=p.assign_add(p.resident("w"), p.input("x")))
    with invalid("update"):
        fanfold.torch.function(client, p)


def test_the_server_names_an_op_that_it_lacks(client):
    p = fanfold.Program()
    p.output(y=p._op("newer_op", p.input("x")))
    f = fanfold.torch.function(client, p)
    with pytest.raises(fanfold.Error, match="newer_op"):
        f(torch.ones(1))
