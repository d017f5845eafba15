"""The DDP hook's error feedback, bucket by bucket, in a world of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fanfold.torch
from harness.checks import assert_same, invalid
from harness.feedback import Rounds


class Model(nn.Module):
    """Its layers are alike, so a bucket can change its parameters and keep its size."""

    def __init__(self, order):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(3))
        self.order = order

    def forward(self, x):
        for index in self.order:
            x = self.layers[index](x).tanh()
        return x.square().mean()


class Training:
    """Trains with int4, and checks each step's buckets against `models`, which are by index."""

    def __init__(self, client, order=(0, 1, 2), **options):
        torch.manual_seed(0)
        self.ddp = DistributedDataParallel(Model(order), bucket_cap_mb=1, **options)
        self.ddp.register_comm_hook(fanfold.torch.HookState(client, compress="int4"), self._spy)
        self.optimizer = torch.optim.SGD(self.ddp.parameters(), lr=0.1)
        self.models, self._buckets = {}, []

    def _spy(self, state, bucket):
        self._buckets.append((bucket.index(), bucket.buffer().clone(), bucket.buffer()))
        return fanfold.torch.all_reduce_hook(state, bucket)

    def backward(self, scale=lambda loss: loss):
        """Returns how many buckets were sent."""
        scale(self.ddp(torch.randn(4, 512))).backward()
        buckets, self._buckets = self._buckets, []
        for index, sent, mean in buckets:
            model = self.models.setdefault(index, Rounds())
            assert_same(mean.numpy(), model.all_reduce("int4", {0: {"": sent.numpy()}}, "mean")[""])
        return len(buckets)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_buckets_of_one_size_have_their_own_remainders_with_an_unused_layer_and_no_sync(client):
    training = Training(client, order=(0, 2), find_unused_parameters=True)
    for _ in range(3):
        training.optimizer.zero_grad()
        with training.ddp.no_sync():
            assert training.backward() == 0
        assert training.backward() == 3
        assert training.ddp.module.layers[1].weight.grad is None
        training.optimizer.step()


@pytest.mark.parametrize("first_buckets", [{}, {"bucket_cap_mb_list": [1, 1, 1]}])
def test_remainders_start_afresh_when_ddp_arranges_its_buckets_anew(client, first_buckets):
    training = Training(client, order=(2, 0, 1), **first_buckets)
    training.backward()
    training.models.clear()
    for _ in range(3):
        training.optimizer.zero_grad()
        assert training.backward() == 3


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_grad_scaler_skips_a_step_that_is_not_finite_which_leaves_no_remainder(client, value):
    training = Training(client, find_unused_parameters=True)
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=4), training.ddp.module.layers[1].weight

    def overflow(gradient):
        gradient = gradient * 1e30
        gradient[0, 0] = value
        return gradient

    for step in range(4):
        before = weight.detach().clone()
        training.optimizer.zero_grad()
        with weight.register_hook(overflow if step == 1 else torch.clone):
            training.backward(scaler.scale)
        scaler.step(training.optimizer)
        scaler.update()
        assert torch.equal(weight, before) == (step == 1)
        if step == 1:
            training.models.clear()
    assert scaler.get_scale() == 2


def test_a_bad_format_is_refused_at_once():
    with invalid("compress=", "torch.int8"):
        fanfold.torch.HookState(compress=torch.int8)
