"""Training on Fashion-MNIST over slow links, and among workers that misbehave."""

import re
import statistics
import sys

import torch

import fanfold
from bench.checks import Check, serving
from bench.elastic.learner import Learner, load
from bench.elastic.steps import NESTEROV
from bench.report import Target
from bench.rounds.limited_links import permitted_network
from bench.rounds.workers import Workers
from harness import tools

MEGABITS, WORKERS, WILD = 100, 10, [3, 7]
MEASURES = ["of the time computing", "of the time not blocked", "accuracy"]


def _slow_links(_options):
    """There are two workers, so that each has a core, and none computes in another's wait."""
    plan = {"widths": [1024, 1024], "sync_every": 200, "periods": 15}
    plan["diloco"] = {"fragments": 4, "overlap": 50, "compress": "int4"}
    figures = {}
    with permitted_network() as network:
        target = network.add_server(megabits=MEGABITS).tcp
        prefixes = [network.add_host(MEGABITS).prefix for _ in range(2)]
        with Workers(0, prefixes, module="bench.elastic.learner") as workers:
            for loop in ("the plain loop", "DiLoCo", "sending nothing"):
                by_measure = zip(*workers.python(loop, target=target, **plan), strict=True)
                for name, values in zip(MEASURES, by_measure, strict=True):
                    figures[f"{MEGABITS} Mbit/s, {loop}: % {name}"] = 100 * min(values)
    return figures


SLOW_LINKS = Check(
    _slow_links,
    lambda plain_share, _plain_free, plain_accuracy, share, _free, accuracy, *_alone: [
        Target("the plain loop: % of the time computing", plain_share, "<", 60),
        Target("DiLoCo: % of the time computing", share, ">=", 95),
        Target("DiLoCo: points of accuracy lost", plain_accuracy - accuracy, "<=", 1),
    ],
)


def _train(client, name, data, wild, **options):
    """The accuracy after 30 steps. The workers take turns on one thread."""
    learners = [Learner([128], data, rank, WORKERS) for rank in range(WORKERS)]
    jobs = [client.join(name, world_size=WORKERS, min_workers=WORKERS) for _ in learners]
    jobs[0].init(learners[0].model.state_dict())
    step, weights = jobs[0].latest()
    while step < 30:
        calls = []
        for job, learner in zip(jobs, learners, strict=True):
            scale = 1000 if job.rank in wild else 1
            deltas = {n: scale * x for n, x in learner.deltas_after(weights, 50).items()}
            calls.append(job.step(deltas, key=step, update=NESTEROV, wait=False, **options))
        (step, weights), *_ = [call.result() for call in calls]
    learners[0].model.load_state_dict(weights)
    return 100 * learners[0].accuracy()


def _outliers(_options):
    """clip_norm is what an operator would choose: twice the norm that a clean run shows."""
    torch.set_num_threads(1)
    data = load("train")
    with serving() as server, fanfold.connect(server.tcp) as client:
        accuracies = {"a clean run": _train(client, "clean", data, wild=[])}
        (clean,) = client.jobs(idle=True)
        limit = 2 * statistics.median(worker.norm for worker in clean.workers)
        runs = {
            "the mean": {},
            "the median": {"merge": "median"},
            "clip_norm": {"clip_norm": limit},
        }
        for name, options in runs.items():
            accuracies[f"2 wild, {name}"] = _train(client, name, data, WILD, **options)
        shown = tools.run("fanfold", "jobs", f"--target={server.tcp}").stdout
    if [int(rank) for rank in re.findall(r"outlier: rank (\d+)", shown)] != WILD * len(runs):
        sys.exit(f"fanfold jobs should have pointed out the ranks {WILD}:\n{shown}")
    return {f"10 workers, {name}: % accuracy": value for name, value in accuracies.items()}


OUTLIERS = Check(
    _outliers,
    lambda clean, _mean, median, clipped: [
        Target("2 wild, the median: points of accuracy lost", clean - median, "<=", 1.5),
        Target("2 wild, clip_norm: points of accuracy lost", clean - clipped, "<=", 1.5),
    ],
)
