"""What test_torch_distributed.py runs under torchrun: FOLDER SCENARIO [TARGET...].

Importing torch is slow, so one launch does many things, and saves what it saw for the tests.
"""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import fanfold.torch

RANK = int(os.environ["RANK"])
TIMEOUT = datetime.timedelta(seconds=60)


class Model(nn.Module):
    """Several buckets of more than one stripe, buffers, and a layer that few ranks use."""

    def __init__(self):
        super().__init__()
        wide = [nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 4)]
        self.body = nn.Sequential(nn.Linear(8, 600), nn.BatchNorm1d(600), *wide)
        self.rare, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.rare(self.body(x)) if RANK == 1 else self.body(x)


def train(group=None, hook=None, loaders=0, before_step=lambda step: None):
    torch.manual_seed(RANK)  # The ranks start from different weights, until DDP broadcasts.
    model = DistributedDataParallel(
        Model(), process_group=group, bucket_cap_mb=1, find_unused_parameters=True
    )
    if hook:
        model.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data = TensorDataset(torch.randn(32, 8), torch.randn(32, 4))
    context = "fork" if loaders else None
    loader = DataLoader(data, 16, num_workers=loaders, multiprocessing_context=context)
    for step, (x, y) in enumerate(batch for _ in range(3) for batch in loader):
        before_step(step)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return model.module.state_dict()


def error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return None


def collectives():
    seen = {}
    for op in ("SUM", "AVG", "MIN", "MAX"):
        seen[op] = torch.tensor([RANK, -2.0 * RANK])
        dist.all_reduce(seen[op], getattr(dist.ReduceOp, op))
    seen["strided"] = torch.full((3, 2), RANK)
    dist.all_reduce(seen["strided"][:, 0])
    seen["complex"] = torch.tensor([complex(RANK, 1)])
    dist.all_reduce(seen["complex"])
    seen["int16"] = torch.tensor(RANK + 1000, dtype=torch.int16)
    dist.broadcast(seen["int16"], 2)
    seen["rows"] = [torch.empty(2, dtype=torch.bfloat16) for _ in range(4)]
    dist.all_gather(seen["rows"], torch.full((2,), RANK, dtype=torch.bfloat16))
    seen["table"] = torch.full((8,), RANK)
    dist.all_gather_into_tensor(seen["table"], seen["table"][2 * RANK : 2 * RANK + 2])
    seen["objects"] = [None] * 4
    dist.all_gather_object(seen["objects"], "x" * RANK)
    with torch.inference_mode():
        rows = [torch.empty(1) for _ in range(4)]
        dist.all_gather(rows, torch.tensor([1.0 * RANK]))
    seen["inference"] = [row.item() for row in rows]
    return seen


def asynchronous(store):
    """The other ranks contribute only after rank 0's call has returned."""
    if RANK:
        store.wait(["started"])
    work = dist.all_reduce(torch.ones(2), async_op=True)
    early = work.is_completed()
    late = RANK or error_of(lambda: work.wait(datetime.timedelta(milliseconds=10)))
    if RANK == 0:
        store.set("started", "")
    return early, late, work.get_future().then(lambda done: done.value()[0] + 1).wait()


def in_pairs():
    pairs = [dist.new_group(ranks, TIMEOUT) for ranks in ([0, 2], [1, 3])]
    return pairs[RANK % 2]


def everything(folder, targets):
    seen = {}
    os.environ["FANFOLD_TARGET"] = targets[0]
    dist.init_process_group("gloo", timeout=TIMEOUT)
    seen["gloo"], pair = train(), in_pairs()
    seen["gloo pairs"] = train(pair)
    hooks = {"hook": {}, "bf16 hook": {"dtype": torch.bfloat16}, "int8 hook": {"compress": "int8"}}
    for name, options in hooks.items():
        seen[name] = train(hook=(fanfold.torch.HookState(**options), fanfold.torch.all_reduce_hook))
    state = fanfold.torch.HookState(process_group=pair)
    seen["hook pairs"] = train(pair, hook=(state, fanfold.torch.all_reduce_hook))
    dist.barrier()
    dist.destroy_process_group()

    seen["targets"] = []
    for target in targets:
        os.environ["FANFOLD_TARGET"] = target
        dist.init_process_group("fanfold", timeout=TIMEOUT)
        seen["targets"].append(train())
        dist.destroy_process_group()

    dist.init_process_group("fanfold", timeout=TIMEOUT)
    seen["backend"] = dist.get_backend(), dist.group.WORLD.group_name
    seen["collectives"] = collectives()
    seen["asynchronous"] = asynchronous(dist.FileStore(str(folder / "store")))
    seen["pairs"] = train(in_pairs())
    seen["loaders"] = train(loaders=1)
    seen["waiting hook"] = waiting_hook()

    def quit_at_two(step):
        if (step, RANK) == (2, 2):
            dist.group.WORLD.abort()

    seen["lost rank"] = error_of(lambda: train(before_step=quit_at_two))
    return seen


def waiting_hook():
    """PowerSGD waits for collectives inside the callbacks of futures."""
    torch.manual_seed(RANK)
    model = DistributedDataParallel(nn.Linear(64, 64))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        model(torch.randn(2, 64)).sum().backward()
    return model.module.weight.grad


def restarted(folder, targets):
    """In the first attempt, rank 2 dies while the others wait for it."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("fanfold", timeout=TIMEOUT)
    dist.barrier()
    if (attempt, RANK) == (0, 2):
        os._exit(1)
    dist.barrier()
    return {"attempt": attempt, "weights": train()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.save(globals()[sys.argv[2]](folder, sys.argv[3:]), folder / f"{RANK}.pt")
