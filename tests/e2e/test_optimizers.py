"""100 steps of each optimizer, against PyTorch's and against TensorFlow's formula."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import fanfold
from harness.checks import sample

STEPS = 100
TOLERANCES = {"float32": {"rtol": 1e-4, "atol": 1e-5}, "float64": {"rtol": 1e-11, "atol": 1e-12}}


def follow(client, dtype, update, make_optimizer):
    """Fits a layer in one call a step, and compares every loss and the last weights."""
    x, target = (sample((32, size), dtype, size) / 100 for size in (20, 5))
    start = sample((20, 5), dtype) / 300
    w = client.put("w", start)
    state = [client.put(name, np.zeros_like(start)) for name in ("m", "v")]
    p = fanfold.Program()
    loss = p.mean(p.square(p.tanh(p.input("x") @ w) - target))
    update(p, w, p.grad(loss, [w])[0], *state, client.put("step", np.int64(0)))
    p.output(loss=loss)
    losses = [client.run(p, inputs={"x": x})["loss"] for _ in range(STEPS)]

    weights = torch.tensor(start, requires_grad=True)
    optimizer, expected = make_optimizer([weights]), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = ((torch.tensor(x) @ weights).tanh() - torch.tensor(target)).square().mean()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(losses, expected, **TOLERANCES[dtype])
    np.testing.assert_allclose(client.get(w), weights.detach().numpy(), **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"lr": 0.3}, {"lr": 0.1, "momentum": 0.9}, {"lr": 0.1, "momentum": 0.8, "nesterov": True}],
    ids=str,
)
def test_sgd_follows_pytorch(client, dtype, settings):
    def update(p, w, g, m, v, step):
        p.apply_sgd(w, g, v if "momentum" in settings else None, **settings)

    follow(client, dtype, update, lambda weights: torch.optim.SGD(weights, **settings))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"weight_decay": 0}),
        (
            {"lr": 0.01, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3, "weight_decay": 0.1},
            {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1},
        ),
    ],
    ids=["defaults", "settings"],
)
def test_adam_follows_pytorch(client, dtype, ours, theirs):
    def update(p, *operands):
        p.apply_adam(*operands, **ours)

    follow(client, dtype, update, lambda weights: torch.optim.AdamW(weights, **theirs))
    assert client.get("step") == STEPS


def test_adam_follows_tensorflows_formula_when_asked(client):
    lr, beta1, beta2, epsilon = 0.01, 0.9, 0.999, 0.1
    w = sample(3000, "f8")
    m = v = np.zeros_like(w)
    weights, *state = (client.put(n, a) for n, a in {"w": w, "m": m, "v": v, "t": 0}.items())
    for t in range(1, STEPS + 1):
        g = sample(3000, "f8", t) / 100
        settings = {"lr": lr, "epsilon": epsilon, "convention": "tensorflow"}
        client.run("apply_adam", weights, g, *state, **settings)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w - lr * np.sqrt(1 - beta2**t) / (1 - beta1**t) * m / (np.sqrt(v) + epsilon)
    np.testing.assert_allclose(client.get(weights), w, rtol=1e-11)


@pytest.mark.parametrize(("weights", "state"), [("f2", "f2"), ("f2", "f4"), (bfloat16, "f4")])
def test_adam_on_16_bit_weights_after_a_small_gradient(client, weights, state):
    assert "float32_state" in client.info().features
    w = client.put("w", np.full(3, 2**-6, weights))
    m, v = (client.put(name, np.zeros(3, state)) for name in ("m", "v"))
    step = client.put("step", np.int64(0))
    expected = torch.full((3,), 2**-6, dtype=torch.float64)
    optimizer = torch.optim.Adam([expected])
    for gradient in (1e-3, 0):
        client.run("apply_adam", w, np.full(3, gradient, weights), m, v, step)
        expected.grad = torch.full_like(expected, gradient)
        optimizer.step()
    np.testing.assert_allclose(client.get("w").astype("f8"), expected.numpy(), atol=1e-4)
    assert client.get("v").dtype == state and (client.get("v") > 0).all()
