"""A small transformer, trained in PyTorch's parallel ways, and resumed from a checkpoint."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, WIDTH, LENGTH, STEPS = 51, 32, 6, 4


def transformer(seed):
    torch.manual_seed(seed)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0, batch_first=True) for _ in range(2)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=generator)
    return tokens, (tokens + 1) % VOCABULARY


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def data_parallel(module):
    return lambda step: loss_of(
        module((pair := batch(step, dist.get_rank()))[0]), pair[1]
    ).backward()


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model, data_parallel(model)


def compiled_ddp(model):
    # A buffer makes DDP broadcast inside the compiled forward pass.
    model.register_buffer("seen", torch.zeros(1))
    torch.compiler.reset()
    return model, data_parallel(torch.compile(DistributedDataParallel(model), backend="aot_eager"))


def pipeline(model):
    rank = dist.get_rank()
    own = model[2 * rank : 2 * rank + 2]
    # With PyTorch 2.7, 1F1B hangs on Gloo.
    kind = Schedule1F1B if torch.__version__ >= "2.8" else ScheduleGPipe
    schedule = kind(PipelineStage(own, rank, 2, torch.device("cpu")), 2, loss_fn=loss_of)

    def backward(step):
        tokens, labels = batch(step, 0)
        schedule.step(target=labels) if rank else schedule.step(tokens)

    return own, backward


def sparse_ddp(model):
    model[0].sparse = True
    return model, data_parallel(DistributedDataParallel(model))


def train(parallelize, folder, resumes):
    """A run that resumes starts from other weights, and takes the checkpoint's at half way."""
    model, backward = parallelize(transformer(seed=resumes))
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.1, momentum=0 if parallelize is sparse_ddp else 0.9
    )
    for step in range(STEPS // 2 if resumes else 0, STEPS):
        if step == STEPS // 2:
            weights, state = get_state_dict(model, optimizer)
            saved = {"weights": weights, "optimizer": state["state"]}
            if resumes:
                checkpoint.load(saved, checkpoint_id=folder)
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
            elif parallelize is fsdp2:
                checkpoint.async_save(saved, checkpoint_id=folder).result()
            else:
                checkpoint.save(saved, checkpoint_id=folder)
        optimizer.zero_grad()
        backward(step)
        optimizer.step()
    return {
        n: w.full_tensor() if isinstance(w, DTensor) else w for n, w in model.state_dict().items()
    }


WAYS = [fsdp2, compiled_ddp, pipeline, sparse_ddp]


def run_all(folder):
    return {
        way.__name__: [train(way, folder / way.__name__, resumes) for resumes in (False, True)]
        for way in WAYS
    }
