"""Every public call of torch.distributed, as cases that run alike on Gloo and on Fanfold.

A case takes its rank and the world's size, and returns what it saw. Where some version's Gloo lacks
a call, the case's `otherwise` computes the same from the inputs alone.
"""

import datetime
import functools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

CASES = {}
PATIENCE = datetime.timedelta(seconds=60)

# Elements of float32 that take lanes or the pipes, in several stripes. 2 and 3 divide it.
LARGE = 1_200_006


def case(function=None, *, otherwise=None, needs=None):
    """`needs` names a function of torch.distributed that older versions lack."""
    if function is None:
        return functools.partial(case, otherwise=otherwise, needs=needs)
    if needs is None or hasattr(dist, needs):
        CASES[function.__name__] = function, otherwise
    return function


def x(rank, *shape, dtype=torch.float32):
    """Small whole numbers, which differ by rank and position, and add exactly in any order."""
    values = torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(rank))
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def total(size, *shape, dtype=torch.float32):
    return sum(x(rank, *shape) for rank in range(size)).to(dtype)


def after(call, tensor, *arguments, **options):
    """The tensor, once the call has been made with it."""
    call(tensor, *arguments, **options)
    return tensor


@case
def all_reduce(rank, size):
    floats = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    pairs = [(op, dtype) for op in arithmetic for dtype in floats + integers]
    pairs += [(op, d) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR) for d in integers]
    pairs.append((ReduceOp.SUM, torch.complex64))
    seen = [after(dist.all_reduce, x(rank, 2, 5, dtype=dtype), op) for op, dtype in pairs]
    for op in (ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        seen.append(after(dist.all_reduce, x(rank, 40) > 2, op))
    return seen + [after(dist.all_reduce, x(rank, *shape)) for shape in [(), (0, 2), (LARGE,)]]


@case(otherwise=lambda rank, size: total(size, 9))
def all_reduce_average(rank, size):
    return after(dist.all_reduce, size * x(rank, 9), ReduceOp.AVG)


@case(otherwise=lambda rank, size: total(size, 9) / 4)
def all_reduce_premultiplied(rank, size):
    return after(dist.all_reduce, x(rank, 9), dist._make_nccl_premul_sum(0.25))


WIDENED = [torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn]


def bits(tensor):
    return tensor.dtype, tensor.contiguous().view(torch.uint8)


@case(otherwise=lambda rank, size: [bits(total(size, 9, dtype=dtype)) for dtype in WIDENED])
def all_reduce_of_dtypes_that_are_widened(rank, size):
    return [bits(after(dist.all_reduce, x(rank, 9, dtype=dtype))) for dtype in WIDENED]


@case(otherwise=lambda rank, size: [bits(torch.tensor([-1]).to(dtype)) for dtype in WIDENED[1:4]])
def all_reduce_keeps_the_unsigned_order(rank, size):
    values = torch.tensor([rank - 1])
    return [bits(after(dist.all_reduce, values.to(dtype), ReduceOp.MAX)) for dtype in WIDENED[1:4]]


@case
def all_reduce_of_a_parameter_and_of_unlike_shapes(rank, size):
    weight = torch.nn.Parameter(x(rank, 3, 2).reshape(6) if rank else x(rank, 3, 2))
    with torch.inference_mode():
        made_for_inference = after(dist.all_reduce, x(rank, 4))
    return after(dist.all_reduce, weight).detach(), weight.requires_grad, made_for_inference.clone()


@case
def all_reduce_sparse(rank, size):
    seen = []
    for rows in ([0, rank + 1, 0], [4] * rank):
        indices = torch.tensor([rows], dtype=torch.long)
        sparse = torch.sparse_coo_tensor(
            indices, x(rank, len(rows), 2), (6, 2), check_invariants=True
        )
        work = dist.all_reduce(sparse, async_op=True)
        work.wait()
        seen += [sparse.is_sparse, sparse.to_dense(), work.result()[0].to_dense()]
    return seen


@case
def all_reduce_coalesced(rank, size):
    tensors = [x(rank, i, 2) for i in range(12)]
    dist.all_reduce_coalesced(tensors, ReduceOp.MAX)
    future = dist.all_reduce_coalesced(later := [x(rank, 3)], async_op=True)
    return tensors, future.wait(), later


@case
def broadcast(rank, size):
    dtypes = [torch.float32, torch.bool, torch.bfloat16]
    seen = [after(dist.broadcast, (x(rank, 3, 2) - 2).to(dtype), size - 1) for dtype in dtypes]
    return seen, after(dist.broadcast, x(rank, LARGE), group_src=1)


@case
def reduce(rank, size):
    seen = [
        after(dist.reduce, x(rank, n), 1, op)
        for n in (5, LARGE)
        for op in (ReduceOp.SUM, ReduceOp.MIN)
    ]
    return seen if rank == 1 else None  # Gloo leaves partial sums on the other ranks.


def rows(size, *shape, dtype=torch.float32):
    return [torch.zeros(shape, dtype=dtype) for _ in range(size)]


@case
def all_gather(rank, size):
    kinds = [
        ((), torch.int64),
        ((2, 3), torch.int8),
        ((2,), torch.complex64),
        ((LARGE,), torch.float32),
    ]
    return [
        after(dist.all_gather, rows(size, *shape, dtype=dtype), x(rank, *shape, dtype=dtype))
        for shape, dtype in kinds
    ]


@case(otherwise=lambda rank, size: [x(other, other, 2) for other in range(size)])
def all_gather_uneven(rank, size):
    return after(
        dist.all_gather, [torch.zeros(other, 2) for other in range(size)], x(rank, rank, 2)
    )


@case
def all_gather_into_tensor(rank, size):
    seen = [
        after(dist.all_gather_into_tensor, torch.zeros(size * n), x(rank, n)) for n in (0, 3, LARGE)
    ]
    table = x(rank, size * 2, 3)
    return seen, after(dist.all_gather_into_tensor, table, table[2 * rank : 2 * rank + 2])


@case(needs="all_gather_single")
def all_gather_single(rank, size):
    return after(dist.all_gather_single, torch.zeros(size * 2, 3), x(rank, 2, 3))


@case
def all_gather_coalesced(rank, size):
    outputs = [[torch.zeros(2, 2), torch.zeros(3)] for _ in range(size)]
    return after(dist.all_gather_coalesced, outputs, [x(rank, 2, 2), x(rank, 3)])


def _moved_as_bytes(rank, size):
    inputs = [x(other, size, 2, dtype=torch.int16) for other in range(size)]
    return inputs[1], inputs, torch.stack([tensor[rank] for tensor in inputs])


@case(otherwise=_moved_as_bytes)
def dtypes_that_move_as_bytes(rank, size):
    own = x(rank, size, 2, dtype=torch.int16)
    return (
        after(dist.broadcast, own.clone(), 1),
        after(dist.all_gather, rows(size, size, 2, dtype=torch.int16), own),
        after(dist.all_to_all_single, torch.zeros(2, size, dtype=torch.int16).T, own),
    )


@case
def gather(rank, size):
    seen = [rows(size, n) if rank == 1 else None for n in (3, LARGE)]
    for outputs, n in zip(seen, (3, LARGE), strict=True):
        dist.gather(x(rank, n), outputs, dst=1)
    return seen


def _gathered_at_rank_1(rank, size):
    return [torch.cat([x(other, 2, 3) for other in range(size)]) if rank == 1 else None] * 2


@case(needs="gather_single", otherwise=_gathered_at_rank_1)
def gather_single(rank, size):
    seen = [torch.zeros(size * 2, 3) if rank == 1 else None for _ in range(2)]
    dist.gather_single(x(rank, 2, 3), seen[0], dst=1)
    dist.gather_into_tensor(x(rank, 2, 3), seen[1], dst=1)
    return seen


@case
def scatter(rank, size):
    def inputs(n):
        return [x(other, n) for other in range(size)] if rank == 1 else None

    return [after(dist.scatter, torch.zeros(n), inputs(n), src=1) for n in (3, LARGE)]


@case(otherwise=lambda rank, size: total(size, size, 4)[rank])
def reduce_scatter(rank, size):
    return after(dist.reduce_scatter, torch.zeros(4), list(x(rank, size, 4)))


@case
def reduce_scatter_tensor(rank, size):
    seen = [
        after(dist.reduce_scatter_tensor, torch.zeros(n // size), x(rank, n)) for n in (0, 6, LARGE)
    ]
    whole = x(rank, size, 5).flatten()
    return seen, after(dist.reduce_scatter_tensor, whole[5 * rank : 5 * rank + 5], whole).clone()


@case(needs="reduce_scatter_single")
def reduce_scatter_single(rank, size):
    """Only here is there another op than the sum, which is all that PyTorch 2.7's Gloo computes."""
    return after(dist.reduce_scatter_single, torch.zeros(2, 3), x(rank, size * 2, 3), ReduceOp.MAX)


@case(otherwise=lambda rank, size: [x(other, size, 3)[rank] for other in range(size)])
def all_to_all(rank, size):
    return after(dist.all_to_all, rows(size, 3), list(x(rank, size, 3)))


@case
def all_to_all_single(rank, size):
    seen = [after(dist.all_to_all_single, torch.zeros(n, 2), x(rank, n, 2)) for n in (6, LARGE)]
    sent, received = [2 * rank + to for to in range(size)], [2 * s + rank for s in range(size)]
    output = torch.zeros(sum(received), 3, dtype=torch.int64)
    dist.all_to_all_single(output, x(rank, sum(sent), 3, dtype=torch.int64), received, sent)
    return seen, output


@case
def send_and_recv(rank, size):
    if rank == 0:
        dist.send(x(0, 2, 3), 1, tag=3)
        dist.send(x(0, LARGE), group_dst=1)
        dist.send(x(0, 4, dtype=torch.int16), 1)
    if rank != 1:
        return None
    seen = [torch.zeros(6), torch.zeros(LARGE), torch.zeros(4, dtype=torch.int16)]
    return seen, [dist.recv(seen[0], 0, tag=3), dist.recv(seen[1]), dist.recv(seen[2], 0)]


@case
def isend_and_irecv_with_tags_out_of_order(rank, size):
    sends = [dist.isend(x(rank + tag, 300_000), (rank + 1) % size, tag=tag) for tag in (1, 2)]
    dist.barrier()
    seen = rows(2, 300_000)
    for tensor, tag in zip(seen, (2, 1), strict=True):
        dist.irecv(tensor, (rank - 1) % size, tag=tag).wait()
    return seen, [work.wait() for work in sends]


@case
def batch_isend_irecv(rank, size):
    others, seen = [other for other in range(size) if other != rank], rows(size, LARGE)
    operations = [dist.P2POp(dist.irecv, seen[other], other) for other in others]
    operations += [dist.P2POp(dist.isend, x(rank + other, LARGE), other) for other in others]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return seen


@case
def objects(rank, size):
    own, everyone, at_root, listed = (
        {"rank": "é" * rank},
        [None] * size,
        [None] * size,
        [rank, None],
    )
    dist.all_gather_object(everyone, own)
    dist.gather_object(own, at_root if rank == 1 else None, dst=1)
    dist.broadcast_object_list(listed, src=1)
    dist.scatter_object_list(scattered := [None], ["x" * r for r in range(size)], src=0)
    if rank == 0:
        dist.send_object_list([own, 7], dst=1)
    received = [None, None]
    source = dist.recv_object_list(received, src=0) if rank == 1 else None
    return everyone, at_root, listed, scattered, received, source


def monitored_barrier_call(**options):
    """Before PyTorch had `set_timeout`, its function refused every back end but Gloo by name."""
    if hasattr(dist, "set_timeout"):
        return dist.monitored_barrier(**options)
    return dist.group.WORLD.monitored_barrier(**options)


@case
def barriers(rank, size):
    pending = dist.all_reduce(tensor := x(rank, LARGE), async_op=True)
    seen = [dist.barrier(), tensor.clone(), pending.wait(), dist.barrier(async_op=True).wait()]
    return seen, monitored_barrier_call(timeout=PATIENCE, wait_all_ranks=True)


@case
def work_and_its_future(rank, size):
    seen = []
    for early in [False, True] * 20:
        work = dist.all_reduce(x(rank, 3), async_op=True)
        future = work.get_future() if early else None
        waited = work.wait()
        future = future or work.get_future()
        seen.append([waited, work.is_completed(), future.done(), future.value(), work.result()])
    gathered = dist.all_gather(rows(size, 2), x(rank, 2), async_op=True).get_future()
    chained = (
        dist.broadcast(x(rank, 2), 0, async_op=True).get_future().then(lambda f: f.value()[0] + 1)
    )
    return seen, gathered.wait(), chained.wait(), dist.barrier(async_op=True).get_future().wait()


@case
def the_groups_own_methods(rank, size):
    group, tensors = dist.group.WORLD, [x(rank, 3) for _ in range(3)]
    group.allreduce(tensors[0], ReduceOp.MAX).wait()
    group.allreduce([tensors[1]]).wait()
    group.broadcast(tensors[2], 1).wait()
    group.allgather(gathered := rows(size, 3), x(rank, 3)).wait()
    return tensors, gathered, group.rank(), group.size(), torch.device("cpu") in group._device_types


@case
def the_coalescing_manager(rank, size):
    sums, tables, parts = [x(rank, 2), x(rank, 3)], rows(2, size * 2), rows(2, 2)
    with dist._coalescing_manager():
        for tensor in sums:
            dist.all_reduce(tensor)
    with dist._coalescing_manager():
        for i, table in enumerate(tables):
            dist.all_gather_into_tensor(table, x(rank + i, 2))
    with dist._coalescing_manager(async_ops=True) as manager:
        for i, part in enumerate(parts):
            dist.reduce_scatter_tensor(part, x(rank + i, size * 2))
    manager.wait()
    return sums, tables, parts


@case
def functional_collectives(rank, size):
    group, own = dist.group.WORLD, x(rank, size * 2, size)
    seen = [
        functional.all_reduce(own, "sum", group),
        functional.broadcast(own, 1, group),
        functional.all_gather_tensor(own, 1, group),
        functional.reduce_scatter_tensor(own, "sum", 1, group),
        functional.all_to_all_single(own, None, None, group),
        functional.permute_tensor(own.flatten(), [*range(1, size), 0], group),
        *functional.all_reduce_coalesced([own, own[0]], "max", group),
        *functional.all_gather_into_tensor_coalesced([own, own[0]], group),
        *functional.reduce_scatter_tensor_coalesced([own, own + 1], "sum", [0, 0], group),
    ]
    return [tensor + 0 for tensor in seen], after(
        dist.all_reduce, functional.all_reduce(own, "sum", group)
    ) + 0


@case
def compiled_collectives(rank, size):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(tensor):
        tensor = 2 * tensor
        dist.all_reduce(tensor)
        return functional.all_gather_tensor(tensor + rank, 0, dist.group.WORLD) + 1

    torch.compiler.reset()
    return step(x(rank, 4)) + 0


@case
def differentiable_collectives(rank, size):
    own = x(rank, 4).requires_grad_()
    y = differentiable.all_reduce(own * own) + differentiable.broadcast(own, 1)
    (y * x(rank + 1, 4)).sum().backward()
    return y.detach(), own.grad


@case
def distributed_tensors(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    sharded = distribute_tensor(x(rank, 7, 5), mesh, [Shard(0)])
    partial = DTensor.from_local(x(rank, 6, 2), mesh, [Partial()])
    moved = [sharded.redistribute(mesh, [Shard(1)]), sharded.redistribute(mesh, [Replicate()])]
    moved.append(partial.redistribute(mesh, [Shard(0)]))
    return [t.to_local() + 0 for t in moved], (sharded.T @ sharded).full_tensor() + 0


@case
def groups(rank, size):
    pair = dist.new_group([0, size - 1], timeout=PATIENCE, group_desc="ends")
    alone, _ = dist.new_subgroups(1)
    listed, _ = dist.new_subgroups_by_enumeration([[0], [*range(1, size)]])
    seen = [after(dist.all_reduce, x(rank, 2), group=group) for group in (alone, listed)]
    seen += [
        dist.get_rank(listed),
        dist.get_world_size(listed),
        dist.get_process_group_ranks(listed),
    ]
    if rank in (0, size - 1):
        seen += [pair.group_desc, dist.get_group_rank(pair, rank), dist.get_global_rank(pair, 1)]
        seen.append(after(dist.broadcast, x(rank, 2), size - 1, pair))
        dist.send(x(rank, 2), 0, pair) if rank else seen.append(
            dist.recv(torch.zeros(2), group=pair)
        )
        dist.destroy_process_group(pair)
    return seen


@case
def what_the_world_says_of_itself(rank, size):
    name = dist.get_backend()
    return (
        dist.is_initialized(),
        dist.is_backend_available(name),
        f"cpu:{name}" in dist.get_backend_config(),
        dist.get_pg_count() > 0,
    )


@case(needs="get_backend_impl")
def the_back_end_behind_a_group(rank, size):
    with dist.record_comm("named"):
        return dist.get_backend_impl().size(), after(dist.all_reduce, x(rank, 2))


@case
def a_groups_methods_take_keywords(rank, size):
    group, own, passed = dist.group.WORLD, x(rank, 2), x(rank, 3)
    group.allreduce(op=ReduceOp.MAX, tensors=[own]).wait()
    group.broadcast(root=1, tensor=passed).wait()
    if rank == 0:
        group.send(tag=3, dstRank=1, tensors=[x(7, 3)]).wait()
    if rank == 1:
        group.recv([passed], 0, tag=3).wait()
    return own, passed


@case
def a_tensor_may_be_resized_afterwards(rank, size):
    grown, freed = after(dist.broadcast, x(rank, 4), 0), after(dist.all_reduce, x(rank, 4))
    freed.untyped_storage().resize_(0)
    return grown.resize_(8)[:4].clone(), freed.untyped_storage().nbytes()


@case
def autograd_does_not_see_a_write(rank, size):
    weight = x(0, 3, 2).T.requires_grad_()
    loss = (weight * weight).sum()
    dist.broadcast(weight.detach(), 0)
    loss.backward()
    return weight.grad


@case(otherwise=lambda rank, size: [torch.zeros(0, dtype=torch.int16)] * size)
def no_elements_of_a_dtype_that_moves_as_bytes(rank, size):
    empty = torch.zeros(0, dtype=torch.int16)
    return after(dist.all_gather, [empty.clone() for _ in range(size)], empty)


@case
def ddp_with_uneven_inputs(rank, size):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model(6 * x(rank, 6, 4)).sum().backward()
    return model.module.weight.grad.round()


@case
def the_profiler_shows_a_collective(rank, size):
    with torch.profiler.profile() as profile:
        dist.all_reduce(x(rank, 2))
    return [event.name.split(":")[0] for event in profile.events()].count(dist.get_backend())


def fails(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (RuntimeError, ValueError):
        return True
    return False


@case
def a_refused_call_leaves_the_group_usable(rank, size):
    refusals = [
        fails(dist.all_reduce, x(rank, 2), ReduceOp.BAND),
        fails(dist.all_reduce, x(rank, 2).to_sparse(), ReduceOp.MAX),
        fails(dist.broadcast, x(rank, 2), size),
        fails(dist.all_gather, rows(size + 1, 2), x(rank, 2)),
        fails(dist.all_gather_into_tensor, torch.zeros(size * 2 + 1), x(rank, 2)),
        fails(dist.all_to_all_single, torch.zeros(size), x(rank, size), [1] * size, [2] * size),
    ]
    # The Gloo of PyTorch 2.7 ends the process for the first of these, and takes the second.
    for call in (dist.reduce_scatter_tensor, dist.all_to_all_single):
        uneven = x(rank, size + 1), x(rank, size + 1)
        refusals.append(dist.get_backend() == "gloo" or fails(call, *uneven))
    return refusals, after(dist.all_reduce, x(rank, 2))


def times_out(call):
    """Whether rank 0's call fails on a group whose other ranks make none."""
    group = dist.new_group(timeout=PATIENCE)
    started = datetime.datetime.now()
    failed = dist.get_rank() == 0 and fails(call, group, datetime.timedelta(milliseconds=50))
    in_time = datetime.datetime.now() - started < PATIENCE / 2
    dist.barrier()
    dist.destroy_process_group(group)
    return failed, in_time


@case
def timeouts(rank, size):
    def of_a_wait(group, timeout):
        dist.irecv(torch.zeros(1), 1, group).wait(timeout)

    return [
        times_out(lambda group, timeout: group.monitored_barrier(timeout)),
        times_out(of_a_wait),
    ]


@case(needs="set_timeout")
def timeouts_of_newer_versions(rank, size):
    def of_the_group(group, timeout):
        dist.set_timeout(timeout, group)
        dist.all_reduce(torch.zeros(1), group=group)

    return [
        times_out(lambda group, timeout: dist.barrier(group, timeout=timeout)),
        times_out(of_the_group),
    ]


def run_all(folder):
    rank, size, seen = dist.get_rank(), dist.get_world_size(), {}
    for name, (function, otherwise) in CASES.items():
        try:
            seen[name] = function(rank, size)
        except (RuntimeError, ValueError, TypeError):
            if otherwise is None or dist.get_backend() != "gloo":
                raise
            seen[name] = otherwise(rank, size)
    return seen
