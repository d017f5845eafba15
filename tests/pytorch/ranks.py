"""Runs a function on every rank of a job, first on Gloo and then on Fanfold at each target.

    python -m pytorch.ranks MODULE.FUNCTION FOLDER SIZE TARGET...

Importing PyTorch is slow, so the ranks are forked from one process that has done so.
"""

import datetime
import importlib
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fanfold.torch  # noqa: F401
from harness.server import ROOT, environment

GLOO = "gloo"


def rank_environment(**settings):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return environment(PYTHONPATH=path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **settings)


def run_on_ranks(function, folder, size, targets):
    """By rank, what `function(folder)` returned on GLOO and at each target."""
    env = rank_environment()
    command = [sys.executable, "-m", "pytorch.ranks", function, folder, str(size), *targets]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=280)
    assert done.returncode == 0, done.stderr[-6000:]
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


def _be_rank(function, folder, rank, size, targets):
    seen = {}
    for index, target in enumerate([GLOO, *targets]):
        os.environ["FANFOLD_TARGET"] = target
        (own_folder := folder / str(index)).mkdir(exist_ok=True)
        dist.init_process_group(
            GLOO if target == GLOO else "fanfold",
            store=dist.FileStore(str(own_folder / "store"), size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=90),
        )
        seen[target] = function(own_folder)
        dist.barrier()
        dist.destroy_process_group()
    torch.save(seen, folder / f"{rank}.pt")


def _main(name, folder, size, *targets):
    module, _, function = name.rpartition(".")
    function = getattr(importlib.import_module(module), function)
    importlib.import_module("torch._dynamo")
    processes = [
        multiprocessing.get_context("fork").Process(
            target=_be_rank, args=(function, Path(folder), rank, int(size), targets)
        )
        for rank in range(int(size))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    _main(*sys.argv[1:])
