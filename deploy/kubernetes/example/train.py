"""Fits a linear map with DistributedDataParallel, under torchrun and with FANFOLD_TARGET set."""

import torch
import torch.distributed as dist

import fanfold.torch  # noqa: F401  (registers the back end)


def main() -> None:
    dist.init_process_group("fanfold")
    truth = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1 + dist.get_rank())  # Each rank starts elsewhere, and sees other data.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 8, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(40):
        x = torch.randn(64, 32)
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.mse_loss(model(x), x @ truth.T))
        optimizer.step()
    error = (model.module.weight - truth).abs().max().item()
    print(f"rank {dist.get_rank()}: the largest error in a weight is {error:.6e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
