"""Trains on Fashion-MNIST by local SGD in an elastic job, through the server at FANFOLD_TARGET.

    python client/examples/local_sgd.py

Four workers each take 50 steps of their own. The server then averages how far they moved, and
takes a Nesterov step that way. One worker is killed on the way, and later started again.
"""

import argparse
import multiprocessing
import os
import secrets
import signal
import time
from pathlib import Path

import fashion_mnist
import torch
from torch.nn.functional import cross_entropy

import fanfold
import fanfold.torch

WORKERS, INNER_STEPS, BATCH = 4, 50, 64


def wait_for_everyone(client: fanfold.Client, job: str) -> None:
    """Training needs no such wait, but this run is so short that it could miss a worker's start."""
    while sum(w.connected for j in client.jobs() if j.name == job for w in j.workers) < WORKERS:
        time.sleep(0.01)


def work(args: argparse.Namespace, rank: int, doomed: bool) -> None:
    images, labels = (tensor[rank::WORKERS] for tensor in args.train)
    torch.manual_seed(rank)
    model, inner = args.model, args.inner
    client = fanfold.connect()
    with (
        client.join(
            args.job, rank=rank, world_size=WORKERS, min_workers=WORKERS - 1, straggler_wait=30
        ) as job,
        fanfold.torch.DiLoCo(job, model, inner, INNER_STEPS, compress=args.compress) as diloco,
    ):
        print(f"rank {rank} joins at step {diloco.job_step // INNER_STEPS}", flush=True)
        while (step := diloco.job_step // INNER_STEPS) < args.steps:
            if rank == 0 and step == args.steps // 2:
                args.halfway.set()
            if rank == 0 and step in (0, args.steps // 2):
                wait_for_everyone(client, args.job)
            if doomed and step >= args.steps // 4:
                print(f"rank {rank} is killed at step {step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            for batch in torch.randint(len(labels), (INNER_STEPS, BATCH)):
                inner.zero_grad()
                torch.autograd.backward(cross_entropy(model(images[batch]), labels[batch]))
                inner.step()
            if rank == 0:
                print(f"step {step + 1} from ranks {job.contributors}", flush=True)
    if rank == 0:
        print(f"test accuracy {fashion_mnist.accuracy(model, args.data):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_DIRECTORY)
    parser.add_argument("--steps", type=int, default=24, help="outer steps")
    parser.add_argument("--compress", choices=["int8", "int4", "bfloat16", "float16"])
    args = parser.parse_args()
    if args.steps < 4:
        parser.error("--steps must be at least 4")

    # These processes stand for machines. Forking is safe, since this one connects only afterwards.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    processes = multiprocessing.get_context("fork")
    args.train = fashion_mnist.load(args.data, "train")
    args.job = f"local-sgd-{secrets.token_hex(4)}"
    args.model = fashion_mnist.Classifier()
    args.inner = torch.optim.SGD(args.model.parameters(), lr=0.1)
    args.halfway = processes.Event()

    def start(rank: int, doomed: bool = False) -> multiprocessing.process.BaseProcess:
        worker = processes.Process(target=work, args=(args, rank, doomed), daemon=True)
        worker.start()
        return worker

    workers = [start(rank) for rank in range(WORKERS - 1)]
    start(WORKERS - 1, doomed=True)
    while not args.halfway.wait(0.5):
        if any(worker.exitcode is not None for worker in workers):
            raise SystemExit("a worker failed")
    for worker in [start(WORKERS - 1), *workers]:
        worker.join()
        if worker.exitcode:
            raise SystemExit("a worker failed")
    fanfold.connect().abort(args.job, remove_weights=True)


if __name__ == "__main__":
    main()
