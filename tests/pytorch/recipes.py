"""Runs the scripts of docs/pytorch.md on two ranks: python -m pytorch.recipes FOLDER PORT.

Each script's ranks are forked from this process, with the environment that torchrun would give, so
that the frameworks are imported only once.
"""

import importlib
import multiprocessing
import os
import re
import sys
from pathlib import Path

import torch

from harness.server import ROOT


def scripts():
    """By the heading that each stands under."""
    page = (ROOT / "docs/pytorch.md").read_text()
    return dict(re.findall(r"^#+ ([^\n]+)\n(?:(?!^#).)*?```python\n(.*?)```", page, re.M | re.S))


def runs():
    """Each PyTorch script's heading, back end and text. Most also run on Gloo."""
    for heading, script in scripts().items():
        if "torch" in script:
            yield heading, "fanfold", script
        if '"fanfold"' in script:
            yield heading, "gloo", script.replace('"fanfold"', '"gloo"')


def _be_rank(script, folder, rank, port):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "TORCHELASTIC_RUN_ID": "test"}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.chdir(folder)
    # This makes a framework fail if it falls back on Gloo.
    if '"fanfold"' in script:
        os.environ["GLOO_SOCKET_IFNAME"] = "none"
    names = {"__name__": "recipe"}
    exec(script, names)
    weights = [getattr(w, "_local_tensor", w).detach() for w in names["model"].parameters()]
    torch.save(weights, f"{rank}.pt")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _main(top, port):
    for module in ("lightning", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"):
        importlib.import_module(module)
    for heading, backend, script in runs():
        (folder := Path(top, f"{heading} on {backend}")).mkdir()
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_be_rank, args=(script, folder, rank, port)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(f"{folder.name} failed")


if __name__ == "__main__":
    _main(*sys.argv[1:])
