"""Trains on Fashion-MNIST with DistributedDataParallel, through the server at FANFOLD_TARGET.

    torchrun --standalone --nproc-per-node 4 client/examples/ddp.py

Only the import of fanfold.torch and the back end's name are Fanfold's, and the hook that
--compress adds.
"""

import argparse
from pathlib import Path

import fashion_mnist
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import fanfold.torch

BATCH = 256  # Over all ranks.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_DIRECTORY)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--backend", default="fanfold", help="gloo, to compare")
    parser.add_argument("--compress", choices=["int8", "int4", "bfloat16", "float16"])
    args = parser.parse_args()

    images, labels = fashion_mnist.load(args.data, "train")
    dist.init_process_group(args.backend)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DistributedDataParallel(fashion_mnist.Classifier())
    if args.compress:
        state = fanfold.torch.HookState(compress=args.compress)
        model.register_comm_hook(state, fanfold.torch.all_reduce_hook)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    steps = args.epochs * (len(labels) // BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    for epoch in range(1, args.epochs + 1):
        order = torch.randperm(len(labels))
        for batch in order[: len(order) // BATCH * BATCH].view(-1, BATCH):
            own = batch[rank::world_size]
            optimizer.zero_grad()
            torch.autograd.backward(cross_entropy(model(images[own]), labels[own]))
            optimizer.step()
            schedule.step()
        if rank == 0:
            accuracy = fashion_mnist.accuracy(model.module, args.data)
            print(f"epoch {epoch}: test accuracy {accuracy:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
