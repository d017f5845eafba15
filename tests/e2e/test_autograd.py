"""Seeded random programs, with first and second derivatives, against PyTorch's autograd."""

import random

import numpy as np
import pytest
import torch

import fanfold

# Each step is written twice: for a Program, and for PyTorch. Arguments are kept in each op's
# domain and results are kept small, so that float64 agrees to many digits.
UNARY = [
    (lambda p, x: -x, lambda x: -x),
    (lambda p, x: abs(x), torch.abs),
    (lambda p, x: p.tanh(x), torch.tanh),
    (lambda p, x: p.sigmoid(x), torch.sigmoid),
    (lambda p, x: p.relu(x - 0.1), lambda x: torch.relu(x - 0.1)),
    (lambda p, x: p.relu6(x * 5 + 0.1), lambda x: (x * 5 + 0.1).clamp(0, 6)),
    (lambda p, x: p.exp(p.tanh(x)), lambda x: x.tanh().exp()),
    (lambda p, x: p.log(p.square(x) + 1.5), lambda x: (x * x + 1.5).log()),
    (lambda p, x: p.sqrt(x * x + 1), lambda x: (x * x + 1).sqrt()),
    (lambda p, x: p.rsqrt(x * x + 1), lambda x: (x * x + 1).rsqrt()),
    (lambda p, x: p.clip(x, -0.7, 0.9), lambda x: x.clamp(-0.7, 0.9)),
    (lambda p, x: x * p.stop_gradient(x), lambda x: x * x.detach()),
]
BINARY = [
    (lambda p, x, y: x + y, torch.add),
    (lambda p, x, y: x - 2 * y, lambda x, y: x - 2 * y),
    (lambda p, x, y: x * y, torch.mul),
    (lambda p, x, y: x / (y * y + 1), lambda x, y: x / (y * y + 1)),
    (lambda p, x, y: p.mul(x, y, activation="tanh"), lambda x, y: (x * y).tanh()),
    (lambda p, x, y: (p.sigmoid(x) + 1) ** p.tanh(y), lambda x, y: (x.sigmoid() + 1) ** y.tanh()),
    (lambda p, x, y: p.squared_difference(x, y) / 4, lambda x, y: (x - y) ** 2 / 4),
    (lambda p, x, y: p.maximum(x, y + 0.123), lambda x, y: torch.maximum(x, y + 0.123)),
    (lambda p, x, y: p.minimum(x, y + 0.123), lambda x, y: torch.minimum(x, y + 0.123)),
    (lambda p, x, y: p.where(x > 0.05, x, y), lambda x, y: torch.where(x > 0.05, x, y)),
    (lambda p, x, y: p.add_n(x + y, x * y, y - x), lambda x, y: 2 * y + x * y),
]


class Twins:
    """Grows a Program and a PyTorch graph together. A value is a pair, one from each."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = torch.Generator().manual_seed(seed)
        self.p = fanfold.Program()
        self.inputs = {}
        # Some programs are wide enough for several tiles and tasks.
        self.sizes = [self.random.choice([1, 2, 3, 5]) for _ in range(2)]
        self.sizes.insert(self.random.randrange(3), self.random.choice([2, 4, 7, 67, 1100]))

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = torch.randn(
            tuple(shape), generator=self.numbers, dtype=torch.float64, requires_grad=True
        )
        return self.p.input(name), self.inputs[name]

    def shape_within(self, shape):
        """One that broadcasts to `shape`."""
        kept = shape[self.random.randint(0, min(2, len(shape))) :]
        return [size if self.random.random() < 0.7 else 1 for size in kept]

    def step(self, values):
        """A new value, whose shape broadcasts to self.sizes as those of all `values` do."""
        p, pick = self.p, self.random.choice
        (x, tx), (y, ty) = pick(values[-4:]), pick(values)
        shape, rank = list(tx.shape), tx.dim()
        kind = pick(["unary", "binary", "binary", "reduce", "move", "heavy"])
        if kind == "unary" or rank == 0:
            ours, theirs = pick(UNARY)
            return ours(p, x), theirs(tx)
        if kind == "binary":
            ours, theirs = pick(BINARY)
            return ours(p, x, y), theirs(tx, ty)
        axis, target = self.random.randrange(rank), self.shape_within(shape)
        axes = self.random.sample(range(rank), self.random.randint(1, rank))
        if kind == "reduce":
            return pick(
                [
                    lambda: (p.mean(x, axes, keepdims=True), tx.mean(axes, keepdim=True)),
                    lambda: (p.sum(x, axis, keepdims=True) / 9, tx.sum(axis, keepdim=True) / 9),
                    lambda: (p.max(x, axes, keepdims=True), tx.amax(axes, keepdim=True)),
                    lambda: (p.tanh(p.sum_to(x, target)), tx.sum_to_size(target).tanh()),
                    lambda: (p.log_softmax(x, axis), tx.log_softmax(axis)),
                ]
            )()
        order = self.random.sample(range(rank), rank)
        repeats = [full // size for full, size in zip(self.sizes[-rank:], shape, strict=True)]
        if kind == "move":
            return pick(
                [
                    lambda: (p.broadcast_to(x, self.sizes), tx.broadcast_to(self.sizes)),
                    lambda: (p.tile(x, repeats), tx.repeat(repeats)),
                    lambda: (
                        p.reshape(p.transpose(x, order), shape),
                        tx.permute(order).reshape(shape),
                    ),
                ]
            )()
        if rank >= 2 and shape[-1] < 100 and pick([True, False]):
            w, tw = self.input([*self.shape_within(shape[:-2]), shape[-1], shape[-1]])
            return p.matmul(x, w, transpose_b=True) / 8, tx @ tw.mT / 8
        rows = [self.random.randrange(shape[0]) for _ in range(shape[0])]
        if pick([True, False]):
            return p.gather_nd(x, [[row] for row in rows]), tx[rows]
        sums = torch.zeros_like(tx).index_add(0, torch.tensor(rows), tx)
        return p.segment_sum(x, rows, shape[0]), sums

    def gradients(self, y):
        """Of a scalar, for every input; zeros where there is none."""
        leaves = list(self.inputs.values())
        ours = self.p.grad(y[0], [self.p.input(name) for name in self.inputs])
        anchored = y[1] + sum(0 * (leaf * leaf).sum() for leaf in leaves)
        return list(
            zip(ours, torch.autograd.grad(anchored, leaves, create_graph=True), strict=True)
        )


@pytest.mark.parametrize("seed", range(150))
def test_a_random_program_and_two_orders_of_gradients(client, seed):
    twins = Twins(seed)
    p = twins.p
    values = [twins.input(twins.shape_within(twins.sizes)) for _ in range(2)]
    values.append(twins.input(twins.sizes))
    for _ in range(twins.random.randint(2, 14)):
        values.append(twins.step(values))

    def scalar(pairs):
        return p.add_n([p.sum(p.tanh(x)) for x, _ in pairs]), sum(t.tanh().sum() for _, t in pairs)

    first = twins.gradients(scalar(values[-3:]))
    second = twins.gradients(scalar(first))
    pairs = {"y": values[-1]}
    pairs |= {f"first{i}": pair for i, pair in enumerate(first)}
    pairs |= {f"second{i}": pair for i, pair in enumerate(second)}
    p.output(**{name: ours for name, (ours, _) in pairs.items()})

    results = client.run(p, inputs=twins.inputs)
    for name, (_, expected) in pairs.items():
        actual = torch.zeros_like(expected) if results[name] is None else results[name]
        np.testing.assert_allclose(
            actual.numpy(), expected.detach().numpy(), 1e-7, 1e-8, err_msg=name, strict=True
        )
