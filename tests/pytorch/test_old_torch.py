"""The back end asks for PyTorch 2.7, and the DDP hook does not."""

import pytest
import torch
import torch.distributed as dist

import fanfold.torch
from harness.checks import Code, refused


@pytest.fixture
def init_group(server, monkeypatch):
    monkeypatch.setenv("FANFOLD_TARGET", server.tcp)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def init(backend, version):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    yield init
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("version", ["2.1.0", "2.6.0+cu124"])
def test_the_back_end_refuses_an_old_version(init_group, version):
    with refused(Code.FAILED_PRECONDITION, "PyTorch 2.7", version, "all_reduce_hook"):
        init_group("fanfold", version)


@pytest.mark.parametrize("version", ["2.7.0a0+git1234567", "2.10.0", "3.0.0"])
def test_the_back_end_takes_a_later_one(init_group, version):
    init_group("fanfold", version)
    assert dist.get_backend() == "fanfold"


def test_the_hook_stays_on_an_old_version(init_group):
    init_group("gloo", "2.1.0")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model.register_comm_hook(fanfold.torch.HookState(), fanfold.torch.all_reduce_hook)
    model(torch.ones(3, 2)).sum().backward()
    assert model.module.weight.grad.tolist() == [[3, 3]]
