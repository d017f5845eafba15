"""CUDA tensors through the client, a job, the back end, the hook and DiLoCo, at FANFOLD_TARGET.

test_cuda_staging.py runs these on a simulation, and `scripts/gpu-check torch` on a card:

    python -m pytorch.cuda_checks

Each takes a `gpu`, whose `late` makes tensors that are still being computed when a call gets them.
"""

import contextlib
import uuid

import torch
import torch.distributed as dist

import fanfold
import fanfold.torch

SIZE = 1_500_000


class Card:
    def late(self, values):
        """A CUDA tensor that gets the values once the current stream has worked for a while."""
        # On the current stream, the upload would wait for the earlier late tensors.
        with torch.cuda.stream(torch.cuda.Stream()):
            ready = values.cuda()
        ready.record_stream(torch.cuda.current_stream())
        tensor = torch.zeros_like(ready)
        torch.cuda._sleep(2_000_000_000)  # About a second, which outlasts a call's first set-up.
        return tensor.copy_(ready)

    def read(self, tensor):
        """Its values as another stream sees them, with no wait for the current one."""
        assert tensor.is_cuda
        with torch.cuda.stream(torch.cuda.Stream()):
            return tensor.cpu()

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    def release(self):
        """Lets a simulated stream run. A card's has been running all along."""

    def synchronize(self):
        torch.cuda.synchronize()


def ramp(size=SIZE, dtype=torch.float32):
    return (torch.arange(size) % 101).to(dtype)


def check_the_client(gpu):
    with fanfold.connect(namespace=uuid.uuid4().hex) as client:
        x = gpu.late(ramp(dtype=torch.bfloat16))
        assert torch.equal(gpu.read(client.run("neg", x)), -ramp(dtype=torch.bfloat16))
        out = gpu.late(ramp(6).view(2, 3)).T
        assert client.submit("add", gpu.late(ramp(2)), torch.ones(3, 1), out=out).result() is out
        assert gpu.read(out).tolist() == [[1, 2]] * 3
        handle = client.put("w", gpu.late(ramp()))
        assert torch.equal(gpu.read(client.get(handle)), ramp())
        assert torch.equal(gpu.read(client.get("w", out=gpu.late(-ramp()))), ramp())


@contextlib.contextmanager
def two_ranks():
    with fanfold.connect(namespace=uuid.uuid4().hex) as client:
        yield [client.join("job", rank=rank, world_size=2, timeout=60) for rank in range(2)]


def check_a_round_does_not_wait_for_the_stream_and_keeps_its_place(gpu):
    with two_ranks() as (ours, theirs):
        weights = dict.fromkeys("ab", gpu.late(ramp()))
        first = ours.all_reduce(weights, out=weights, wait=False)
        assert gpu.is_busy()
        second = ours.all_reduce(torch.ones(1), wait=False)
        third = ours.all_to_all({"gpu": gpu.late(ramp(4)), "cpu": ramp(2)}, wait=False)
        gpu.release()
        assert torch.equal(theirs.all_reduce(dict.fromkeys("ab", ramp()))["b"], 2 * ramp())
        assert theirs.all_reduce(torch.ones(1)) == 2
        theirs.all_to_all({"gpu": -ramp(4), "cpu": ramp(2)})
        assert first.result()["b"] is weights["a"] and second.result() == 2
        assert torch.equal(gpu.read(weights["a"]), 2 * ramp())
        assert (
            gpu.read(third.result()["gpu"]).tolist() == [0, 1, 0, -1]
            and third.result()["cpu"].is_cpu
        )


def check_a_result_is_not_overwritten_by_earlier_kernels(gpu):
    with two_ranks() as (ours, theirs):
        out = gpu.late(-ramp())
        sent = theirs.send(ramp(), to=0, wait=False)
        assert ours.recv(1, out=out) is out and sent.result() is None
        gpu.synchronize()
        assert torch.equal(gpu.read(out), ramp())


@contextlib.contextmanager
def alone(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def check_the_back_end(gpu):
    with alone("fanfold"):
        x = gpu.late(ramp())
        work = dist.all_reduce(x, dist._make_nccl_premul_sum(2.0), async_op=True)
        assert gpu.is_busy()
        gpu.release()
        work.wait()
        assert torch.equal(gpu.read(x), 2 * ramp())
        for collective in (
            dist.reduce_scatter_tensor,
            dist.all_gather_into_tensor,
            dist.all_to_all_single,
        ):
            out = gpu.late(torch.zeros(SIZE))
            work = collective(out, gpu.late(ramp()), async_op=True)
            gpu.release()
            work.wait()
            assert torch.equal(gpu.read(out), ramp())


def check_on_a_card_only(gpu):
    """What needs real kernels: casts, strides, futures on a device, and DDP."""
    with alone("fanfold"):
        narrow = gpu.late(ramp(6, torch.int16).view(2, 3)).T
        (same,) = dist.all_reduce(narrow, async_op=True).get_future().wait()
        assert same is narrow and torch.equal(gpu.read(narrow), ramp(6, torch.int16).view(2, 3).T)
    for backend, options in [("fanfold", None), ("gloo", {}), ("gloo", {"dtype": torch.bfloat16})]:
        with alone(backend):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 2048).cuda())
            if options is not None:
                model.register_comm_hook(
                    fanfold.torch.HookState(**options), fanfold.torch.all_reduce_hook
                )
            for _ in range(3):
                model(torch.ones(4, 2048, device="cuda")).sum().backward()
            assert (model.module.weight.grad == 12).all()


def train_with_diloco(device, **options):
    """The final state of one worker. Its gradients are small whole numbers, so they are exact."""
    model = torch.nn.ParameterList([ramp(2048), ramp(4096, torch.bfloat16)]).to(device)
    model.register_buffer("seen", torch.zeros(3, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with (
        fanfold.connect(namespace=uuid.uuid4().hex) as client,
        client.join("job", world_size=1, min_workers=1) as job,
        fanfold.torch.DiLoCo(
            job, model, optimizer, 4, outer=fanfold.SGD(lr=1), **options
        ) as diloco,
    ):
        while diloco.job_step < 12:
            optimizer.zero_grad()
            sum(parameter.float().sum() for parameter in model).backward()
            model.seen += 1
            optimizer.step()
    assert all(tensor.device.type == device for tensor in model.state_dict().values())
    return [tensor.cpu() for tensor in model.state_dict().values()]


def check_diloco(gpu, device="cuda"):
    expected = ramp(2048) - 12, ramp(4096, torch.bfloat16) - 12, torch.full([3], 12.0)
    assert all(map(torch.equal, train_with_diloco(device), expected))
    options = {"fragments": 2, "overlap": 1, "compress": "int8"}
    on_cpu = train_with_diloco("cpu", **options)
    assert all(map(torch.equal, train_with_diloco(device, **options), on_cpu))


ANYWHERE = [
    check_the_client,
    check_a_round_does_not_wait_for_the_stream_and_keeps_its_place,
    check_a_result_is_not_overwritten_by_earlier_kernels,
    check_the_back_end,
]

if __name__ == "__main__":
    for check in [*ANYWHERE, check_on_a_card_only, check_diloco]:
        check(Card())
        print(f"{check.__name__}: passed", flush=True)
