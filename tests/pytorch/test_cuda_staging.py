"""The staging of CUDA tensors, on a simulation in which a stream runs only when it is waited for.

A missing wait therefore gives a wrong value every time.
"""

import contextlib
import pickle
import threading
import types

import pytest
import torch

import fanfold.torch
from fanfold._memory import cuda
from fanfold.torch import _futures, _hook
from harness.checks import invalid
from harness.server import PATIENCE, wait_until
from pytorch import cuda_checks

DEVICE = torch.device("cuda", 0)


class Stream:
    """A queue of functions."""

    lock = threading.RLock()

    def __init__(self, device=None, priority=0):
        self.queue, self.done = [], 0

    def run_through(self, count):
        with self.lock:
            while self.done < count:
                self.done += 1
                self.queue[self.done - 1]()

    def record_event(self):
        count = len(self.queue)

        def synchronize():
            Gpu.now.check_device()
            # Other threads wait for the test's `release`, unless the test's own thread waits too.
            if threading.current_thread() is threading.main_thread():
                Gpu.now.release()
            assert Gpu.now.may_run.wait(PATIENCE)
            self.run_through(count)

        return types.SimpleNamespace(synchronize=synchronize)

    def wait_stream(self, other):
        assert self is not Gpu.now.callers, "the caller's stream must never wait for a copy"
        count = len(other.queue)
        self.queue.append(lambda: other.run_through(count))


class Tensor(torch.Tensor):
    """A CPU tensor that says it is on the GPU, and whose copies go to the current stream."""

    is_cuda, is_cpu, device = True, False, DEVICE

    def numpy(self, **options):
        raise TypeError("a CUDA tensor has no NumPy view")

    def record_stream(self, stream):
        Gpu.now.recorded.append(stream)

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, kinds, args, kwargs)
        to, source = map(on_host, args)
        assert kwargs == {"non_blocking": True}
        assert all(
            isinstance(t, Tensor) or t.untyped_storage().data_ptr() in Gpu.now.pinned for t in args
        )
        Gpu.now.current_stream().queue.append(lambda: to.copy_(source))
        return args[0]


def on_host(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class Gpu:
    now = None

    def __init__(self):
        self.callers, self.recorded, self.pinned = Stream(), [], {}
        self.may_run = threading.Event()
        self._current = threading.local()

    def current_stream(self, device=None):
        return getattr(self._current, "stream", self.callers)

    @contextlib.contextmanager
    def device(self, device):
        before, self._current.device = getattr(self._current, "device", None), device
        yield
        self._current.device = before

    def check_device(self):
        """Only the test's own thread has chosen its device."""
        if threading.current_thread() is not threading.main_thread():
            assert self._current.device == DEVICE

    @contextlib.contextmanager
    def stream(self, stream):
        self.check_device()
        before, self._current.stream = self.current_stream(), stream
        yield
        self._current.stream = before

    def empty(self, shape, *, dtype, device, pin_memory=False):
        tensor = torch.full(shape, 77, dtype=dtype)
        if pin_memory:
            self.pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.as_subclass(Tensor) if device == DEVICE else tensor

    def late(self, values):
        memory = torch.full_like(values, 99)
        self.callers.queue.append(lambda: memory.copy_(values))
        self.may_run.clear()
        return memory.as_subclass(Tensor)

    def read(self, tensor):
        assert tensor.is_cuda
        return on_host(tensor)

    def is_busy(self):
        return self.callers.done < len(self.callers.queue)

    def release(self):
        self.may_run.set()

    def synchronize(self):
        self.callers.record_event().synchronize()


@pytest.fixture
def gpu(monkeypatch, server):
    gpu = Gpu.now = Gpu()
    monkeypatch.setenv("FANFOLD_TARGET", server.tcp)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "device", gpu.device)
    monkeypatch.setattr(torch.cuda, "stream", gpu.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", gpu.current_stream)
    # Otherwise torch.distributed would run its calls with Tensor's copies switched off.
    monkeypatch.setattr(torch.distributed.distributed_c10d, "has_torch_function", lambda _: False)
    empty = torch.empty
    monkeypatch.setattr(
        torch,
        "empty",
        lambda *a, **k: (gpu.empty if k.get("pin_memory") or k.get("device") == DEVICE else empty)(
            *a, **k
        ),
    )
    yield gpu
    cuda._copy_stream.cache_clear()


@pytest.mark.parametrize("check", cuda_checks.ANYWHERE)
def test_the_checks_that_a_card_gets(gpu, check):
    check(gpu)


def test_the_check_of_diloco_holds_on_the_cpu(monkeypatch, server):
    monkeypatch.setenv("FANFOLD_TARGET", server.tcp)
    cuda_checks.check_diloco(None, "cpu")


def test_a_new_tensor_is_kept_for_the_callers_stream(gpu, client):
    handle = client.put("w", gpu.late(torch.ones(2)))
    client.get(handle)
    assert gpu.recorded == [gpu.callers]
    assert client.get(pickle.loads(pickle.dumps(handle))).is_cpu


def test_a_stream_that_fails_fails_its_round_and_the_job(gpu):
    with cuda_checks.two_ranks() as (ours, theirs):
        x = gpu.late(torch.ones(2))
        gpu.callers.queue.append(lambda: 1 / 0)
        failed = ours.all_reduce(x, wait=False)
        gpu.release()
        assert isinstance(failed.exception(PATIENCE), ZeroDivisionError)
        with pytest.raises(fanfold.Error, match="division by zero"):
            theirs.all_reduce(torch.ones(2))


def test_the_callback_of_a_round_that_never_starts_may_leave(gpu):
    with cuda_checks.two_ranks() as (ours, theirs):
        staging, left = ours.all_reduce(gpu.late(torch.ones(2)), wait=False), threading.Event()
        staging.add_done_callback(lambda _: (ours.leave(), left.set()))
        theirs.leave()
        wait_until(ours._member._ended.is_set)
        gpu.release()
        assert left.wait(PATIENCE) and "has left" in staging.exception().message


def test_a_job_that_is_dropped_still_starts_its_rounds(gpu, client, job_name):
    ours, theirs = (client.join(job_name, rank=rank, world_size=2) for rank in range(2))
    staging, member = ours.all_reduce(gpu.late(torch.ones(2)), wait=False), ours._member
    del ours
    wait_until(lambda: len(member._starter.tasks) > 1)
    gpu.release()
    assert theirs.all_reduce(torch.ones(2)).tolist() == [2, 2]
    assert gpu.read(staging.result(PATIENCE)).tolist() == [2, 2]


def test_outs_that_overlap_on_the_device_are_refused(gpu):
    with cuda_checks.two_ranks() as (ours, _), invalid("'a' overlaps that for 'b'"):
        out = gpu.late(torch.ones(3))
        ours.all_reduce({n: torch.ones(2) for n in "ab"}, out={"a": out[:2], "b": out[1:]})


def test_a_list_of_scalars_stays_on_the_device(gpu, client, job_name):
    with client.join(job_name, rank=0, world_size=1) as job:
        totals = job.all_reduce([gpu.late(torch.tensor(x)) for x in (1.0, 2.0)])
    assert [gpu.read(total).item() for total in totals] == [1, 2]


def test_the_hook_returns_while_its_bucket_is_being_computed(gpu, monkeypatch):
    # A future on a device needs the real driver.
    monkeypatch.setattr(
        _hook, "to_torch_future", lambda ended, get, device: _futures.to_torch_future(ended, get)
    )
    with cuda_checks.alone("gloo"):
        gradients = gpu.late(torch.ones(3))
        bucket = types.SimpleNamespace(buffer=lambda: gradients, index=lambda: 0)
        future = fanfold.torch.all_reduce_hook(fanfold.torch.HookState(), bucket)
        assert gpu.is_busy() and not future.done()
        gpu.release()
        assert future.wait() is gradients and gpu.read(gradients).tolist() == [1, 1, 1]
