"""What a series of compressed rounds should give, with each worker's error feedback."""

import numpy as np

from harness import compression
from harness.rounds import reduced


def heavy_tailed(shape, seed, dtype="float32"):
    return np.random.default_rng(seed).standard_t(3, shape).astype(dtype)


class Rounds:
    """Rounds that share their remainders. `trees` has each counted worker's dict, by rank."""

    def __init__(self):
        self.remainders = {}  # By rank and name.

    def all_reduce(self, how, trees, op="sum", weights=None):
        result = {}
        for name, first in next(iter(trees.values())).items():
            if compression.applies(how, first):
                rounds = Rounds() if op in ("min", "max") else self
                total = compression.reduce(rounds._send(how, trees, name, weights), op, weights)
                result[name] = compression.round_trip(how, total).astype(first.dtype)
            else:
                result[name] = reduced([tree[name] for tree in trees.values()], op, weights)
        return result

    def _send(self, how, trees, name, weights):
        """The values that the server sees."""
        values = []
        for (rank, tree), weight in zip(trees.items(), weights or [1] * len(trees), strict=True):
            remainder = self.remainders.get((rank, name))
            values.append(compression.round_trip(how, tree[name], remainder))
            if weight:
                self.remainders[rank, name] = compression.next_remainder(how, tree[name], remainder)
        return values


class Steps(Rounds):
    """Steps of SGD with a rate of 1, on float32 weights that are large enough to be encoded."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self._masters = dict(weights), dict(weights)

    def step(self, how, trees, weights=None):
        for name, weight in self.weights.items():
            mean = compression.reduce(self._send(how, trees, name, weights), "mean", weights)
            self._masters[name] = self._masters[name] - mean
            _, self.weights[name] = compression.publish(how, self._masters[name], weight)
        return dict(self.weights)
