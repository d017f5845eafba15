"""A worker that learns Fashion-MNIST, and the plain loop of docs/elastic.md.

As a program it is a worker of the check of slow links, with the lines of bench.rounds.rank.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from torch import nn

import fanfold.torch
from bench.elastic.steps import NESTEROV
from harness.server import ROOT

_DATA = runpy.run_path(ROOT / "client/examples/fashion_mnist.py")


def load(part):
    return _DATA["load"](_DATA["DEBIAN_DIRECTORY"], part)


class Learner:
    """It times `train` without DiLoCo's hook: `computed` in CPU time, and `elapsed` by the wall."""

    def __init__(self, widths, data, rank, world_size):
        torch.manual_seed(0)
        layers = [nn.Linear(*pair) for pair in zip([784, *widths], [*widths, 10], strict=True)]
        self.model = nn.Sequential(*[m for layer in layers for m in (layer, nn.ReLU())][:-1])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-4)
        self.optimizer.register_step_post_hook(self._stop_clock)
        self.computed = self.elapsed = 0
        self._images, self._labels = (tensor[rank::world_size] for tensor in data)
        self._random = torch.Generator().manual_seed(rank)

    def _start_clock(self, *_):
        self.computed -= time.thread_time()
        self.elapsed -= time.perf_counter()

    def _stop_clock(self, *_):
        self.computed += time.thread_time()
        self.elapsed += time.perf_counter()

    def train(self, steps):
        """Hooks run in the order of their registration, so DiLoCo's lies between the clock's."""
        with self.optimizer.register_step_post_hook(self._start_clock):
            self._start_clock()
            for batch in torch.randint(len(self._labels), (steps, 64), generator=self._random):
                self.optimizer.zero_grad()
                logits = self.model(self._images[batch].flatten(1) / 255)
                nn.functional.cross_entropy(logits, self._labels[batch]).backward()
                self.optimizer.step()
            self._stop_clock()

    def deltas_after(self, weights, steps):
        self.model.load_state_dict(weights)
        self.train(steps)
        return {name: weights[name] - now for name, now in self.model.state_dict().items()}

    @torch.no_grad()
    def accuracy(self):
        images, labels = load("t10k")
        return float((self.model(images.flatten(1) / 255).argmax(1) == labels).float().mean())


def measure(through, folder, rank, world_size, target, widths, sync_every, periods, **options):
    """The shares of the time that the worker computed and was not blocked, and its accuracy."""
    learner = Learner(widths, load("train"), rank, world_size)
    terms = {"rank": rank, "world_size": world_size, "min_workers": world_size}
    with fanfold.connect(target) as client, client.join(Path(folder).name, **terms) as job:
        if through == "DiLoCo":
            parts = job, learner.model, learner.optimizer, sync_every
            with fanfold.torch.DiLoCo(*parts, **options["diloco"]):
                job.all_reduce(0, key=0)
                start = time.perf_counter()
                learner.train(sync_every * periods)
        elif through == "sending nothing":
            job.all_reduce(0, key=0)
            start = time.perf_counter()
            learner.train(sync_every * periods)
        else:
            job.init(learner.model.state_dict())
            step, weights = job.latest()
            job.all_reduce(0, key=0)
            start = time.perf_counter()
            while step < periods:
                deltas = learner.deltas_after(weights, sync_every)
                step, weights = job.step(deltas, key=step, update=NESTEROV)
            learner.model.load_state_dict(weights)
        seconds = time.perf_counter() - start
    return learner.computed / seconds, learner.elapsed / seconds, learner.accuracy()


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), flush=True)
