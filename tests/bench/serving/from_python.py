"""The checks that the Python client drives."""

import numpy as np

import fanfold
from bench import processes, workloads
from bench.checks import Check, carried_by, serving, take_turns
from bench.report import Target
from bench.specs import node, tensor
from bench.timing import median_seconds

SHAPES = [[8192, 1024], [1024]]


def _timed(client, seconds, x, b, **options):
    assert np.array_equal(client.run("add", x, b, **options), x + b)
    return median_seconds(lambda: client.run("add", x, b, **options), seconds)


def time_client(tcp, unix, seconds):
    """Runs in a process of its own, with the allocator settings that PyTorch RPC gets."""
    import torch

    x, b = (torch.rand(shape) for shape in SHAPES)
    with fanfold.connect(tcp) as remote, fanfold.connect(unix) as local:
        shared, out = (local.shared_empty(x.shape, np.float32) for _ in range(2))
        shared[:] = x.numpy()
        return [
            _timed(remote, seconds, x, b),
            _timed(local, seconds, x, b),
            _timed(local, seconds, shared, b.numpy(), out=out),
            _timed(local, seconds, np.ones((8, 8), np.float32), np.ones(8, np.float32)),
        ]


def _kernel_seconds(seconds):
    add = {
        "name": "add",
        "inputs": [tensor("x", SHAPES[0]), tensor("b", SHAPES[1])],
        "nodes": [node("add", ["x", "b"], ["y"])],
        "outputs": ["y"],
    }
    with workloads.data(add) as folder:
        return workloads.time_fanfold(folder, seconds)["seconds"]


def _large(options):
    def torch_rpc(transport):
        settings = {"transport": transport, "shapes": SHAPES, "seconds": options.seconds}
        return processes.call_once("bench.serving.torch_rpc:measure", **settings)

    with serving() as server:
        tcp, unix, shared, small = processes.call_once(
            f"{__name__}:time_client", tcp=server.tcp, unix=server.unix, seconds=options.seconds
        )
    seconds = {
        "large from Python, TCP": tcp,
        "large from Python, unix:": unix,
        "large from Python, shared buffers": shared,
        "large, the kernel alone": _kernel_seconds(options.seconds / 2),
        "small from Python, unix:": small,
        "large, PyTorch RPC over TCP": torch_rpc("tcp"),
        "large, PyTorch RPC over shared memory": torch_rpc("local"),
    }
    return {f"{label.removesuffix(':')}: ms": 1e3 * value for label, value in seconds.items()}


LARGE = Check(
    _large,
    lambda tcp, unix, shared, kernel, small, torch_tcp, _torch_local: [
        Target("large, TCP: speed over PyTorch RPC's over TCP", torch_tcp / tcp, ">=", 1),
        Target("large, unix: speed over PyTorch RPC's over TCP", torch_tcp / unix, ">=", 4),
        # The fifth is room for noise: the three times come from different moments.
        Target(
            "large, shared: time over kernel + round trip", shared / (kernel + small), "<=", 1.2
        ),
    ],
)


def time_large(target, seconds):
    """Runs in a process of its own, as `time_client` does."""
    x, b = (np.random.default_rng(0).random(shape, np.float32) for shape in SHAPES)
    with fanfold.connect(target) as client:
        return _timed(client, seconds, x, b)


def _lanes(options):
    def contender(server, path):
        def measure(seconds):
            with carried_by(path, server):
                return 1e3 * call(f"{__name__}:time_large", target=server.tcp, seconds=seconds)

        return measure

    with serving() as server, serving("--lanes=off") as laneless, processes.worker() as call:
        contenders = {
            "large from Python, on lanes: ms": contender(server, "lane"),
            "large from Python, --lanes off: ms": contender(laneless, "grpc"),
        }
        return take_turns(contenders, options.seconds)


LANES = Check(
    _lanes,
    lambda on, off: [Target("large, TCP: time over that with --lanes off", on / off, "<=", 0.5)],
)


def _bits(_options):
    random = np.random.default_rng(0)
    cases = [
        [random.standard_normal(shape, np.float32) for shape in ([67, 33], [33], [67, 33])]
        for _ in range(512)
    ]
    p = fanfold.Program()
    x, b, g = p.input("x"), p.input("b"), p.input("g")
    dx, db = p.grad(p.tanh(x * b), [x, b], upstream=g)
    p.output(dx=dx, db=db)

    def results(*flags):
        with serving(*flags) as server, fanfold.connect(server.tcp) as client:
            futures = [client.submit(p, inputs=dict(zip("xbg", c, strict=True))) for c in cases]
            bits = [f.result()["dx"].tobytes() + f.result()["db"].tobytes() for f in futures]
            size = server.metric("fanfold_batch_size_sum") / server.metric(
                "fanfold_batch_size_count"
            )
        return bits, size

    batched, size = results("--max-batch-delay=20ms")
    unbatched, _ = results("--max-batch-size=1")
    return {
        f"{len(cases)} backward passes: mean batch size": size,
        f"{len(cases)} backward passes: with other bits unbatched": sum(
            a != b for a, b in zip(batched, unbatched, strict=True)
        ),
    }


BITS = Check(
    _bits,
    lambda size, differing: [
        Target("bits: mean size of the batches compared", size, ">=", 2),
        Target("bits: results that differ when batched", differing, "==", 0),
    ],
)
