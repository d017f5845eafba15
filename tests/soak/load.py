"""Clients that behave. Each scenario takes a Stage and a random generator, and checks its answers.

Values are small whole numbers, so that NumPy's results are exact in any order.
"""

import uuid

import numpy as np

import fanfold
from harness import compression
from harness.checks import assert_same
from harness.rounds import MIB, assert_equal, noise, reduced, together
from harness.server import PATIENCE

WORLD = 3


class Stage:
    """A server, with the clients and jobs that last for the whole soak."""

    def __init__(self, server):
        self.server = server
        self.clients = [fanfold.connect(target) for target in server.targets]
        self.strict = self.join()
        self.elastic = self.join("lasting", min_workers=WORLD)
        self.step, self.weights = 0, np.zeros(40_000, "f4")
        self.elastic[0].init(self.weights)
        self.compressed_strict = self.join()
        self.compressed_elastic = self.join("compressed", min_workers=WORLD)
        self.compressed_step, self.uncompressed_weights = 0, np.zeros(300_000)
        self.compressed_elastic[0].init(self.uncompressed_weights.astype("f4"))
        self.count = np.zeros(30_000, "i8")
        self.counter = self.clients[0].put("counter", self.count)
        self.large = self.clients[0].put("large", np.zeros(15 * MIB, "u1"))

    def join(self, name=None, ranks=range(WORLD), **options):
        """Ranks of one job, over TCP and the Unix socket in turn."""
        name = name or uuid.uuid4().hex
        options |= {"world_size": WORLD, "timeout": PATIENCE}
        return [self.clients[rank % 2].join(name, rank=rank, **options) for rank in ranks]

    def client(self, random):
        return self.clients[random.integers(2)]

    def new_client(self, random, **options):
        return fanfold.connect(self.server.targets[random.integers(2)], timeout=PATIENCE, **options)

    def close(self):
        for job in self.strict + self.elastic + self.compressed_strict + self.compressed_elastic:
            job.leave()
        for name in ("lasting", "compressed"):
            self.clients[0].abort(name, remove_weights=True)
        self.clients[0].delete(self.counter)
        self.clients[0].delete(self.large)
        with fanfold.connect(self.server.tcp, namespace="endless") as client:
            client.delete("w")
        for client in self.clients:
            client.close()


def whole(random, *shape):
    return random.integers(-8, 9, shape, "i1").astype("f4")


def any_size(random):
    """From one element to several chunks, evenly in the logarithm."""
    return int(2 ** random.uniform(0, 19.5))


def small_requests(stage, random):
    client, xs, b = stage.client(random), whole(random, 50, 8, 8), whole(random, 8)
    for x, future in [(x, client.submit("add", x, b)) for x in xs]:
        assert_same(future.result(PATIENCE), x + b)


def gradients(stage, random):
    rows = any_size(random) // 256 + 1
    x, s, g = whole(random, rows, 256), whole(random, 256), whole(random, rows, 256)
    dx, ds = stage.client(random).grad("mul", x, s, upstream=g)
    assert np.array_equal(dx, g * s) and np.array_equal(ds, (g * x).sum(0))


def new_program(stage, random):
    """Each is compiled, so the plan cache fills and then evicts."""
    p, given = fanfold.Program(), whole(random, random.integers(1, 50), 4)
    value, expected = p.input("x"), given
    for shift in random.integers(-2, 3, 150).tolist():
        value, expected = abs(value + shift), abs(expected + shift)
    p.output(y=p.transpose(value) @ value)
    assert np.array_equal(
        stage.client(random).run(p, inputs={"x": given})["y"], expected.T @ expected
    )


def resident_tensors(stage, random):
    """Two clients update one tensor at once, and a third name comes and goes."""
    increments = random.integers(100, size=4).tolist()
    futures = [stage.client(random).submit("assign_add", stage.counter, n) for n in increments]
    client, name, x = stage.client(random), uuid.uuid4().hex, whole(random, any_size(random))
    client.put(name, x)
    if random.random() < 0.05:
        client.checkpoint()
    assert_same(client.get(name), x)
    client.delete(name)
    for future in futures:
        future.result(PATIENCE)
    stage.count += sum(increments)
    assert_same(client.get(stage.counter), stage.count)


def shared_memory(stage, random):
    x = whole(random, any_size(random))
    with fanfold.connect(stage.server.unix, timeout=PATIENCE) as client:
        shared = client.shared_empty(x.shape, x.dtype)
        shared[:] = x
        client.run("add", shared, x, out=shared)
        assert_same(np.array(shared), x + x)


def strict_rounds(stage, random):
    size, op = any_size(random), str(random.choice(["sum", "mean", "max"]))
    parts = [{"a": noise(size, "f4", seed), "b": noise(3, "i4", seed)} for seed in seeds(random)]
    expected = reduced(parts, op)

    def play(job):
        assert_equal(job.all_reduce(parts[job.rank], op=op), expected)
        assert_equal(job.broadcast(parts[job.rank], root=size % WORLD), parts[size % WORLD])
        assert_same(job.all_gather(parts[job.rank]["b"]), np.stack([part["b"] for part in parts]))
        own, rows = parts[job.rank]["a"], [size - size // 3, size // 3, *[0] * (WORLD - 2)]
        start = sum(rows[: job.rank])
        mine = slice(start, start + rows[job.rank])
        sent = job.send(own, (job.rank + 1) % WORLD, wait=False)
        assert_same(job.reduce_scatter(own, op, sizes=rows), expected["a"][mine])
        assert_same(job.all_to_all(own, rows), np.concatenate([p["a"][mine] for p in parts]))
        assert_same(job.recv((job.rank - 1) % WORLD), parts[job.rank - 1]["a"])
        sent.result(PATIENCE)
        job.barrier()

    together(stage.strict, play)


def elastic_rounds(stage, random):
    # Their mean is whole, and so are the weights.
    deltas = [WORLD * whole(random, stage.weights.size) for _ in range(WORLD)]
    mean = reduced(deltas, "mean")

    def play(job):
        assert_same(job.all_reduce(deltas[job.rank], op="mean", key=stage.step), mean)
        step, weights = job.step(deltas[job.rank], key=stage.step, update=fanfold.SGD(lr=1))
        assert step == stage.step + 1 and np.array_equal(weights, stage.weights - mean)

    together(stage.elastic, play)
    stage.step, stage.weights = stage.step + 1, stage.weights - mean


def compressed_rounds(stage, random):
    size, how = 1024 + any_size(random), str(random.choice(compression.FORMATS))
    parts = [noise(size, "f4", seed) for seed in seeds(random)]
    expected = compression.all_reduce(how, parts)

    def play(job):
        assert_same(job.all_reduce(parts[job.rank], compress=how, feedback=False), expected)

    together(stage.compressed_strict, play)


def compressed_steps(stage, random):
    """Errors are fed back, so however long the soak, the weights stay within a few int8 steps."""
    deltas, key = whole(random, WORLD, stage.uncompressed_weights.size), stage.compressed_step
    stage.compressed_step += 1
    stage.uncompressed_weights -= deltas.mean(axis=0, dtype="f8")

    def play(job):
        return job.step(deltas[job.rank], key=key, update=fanfold.SGD(lr=1), compress="int8")[1]

    first, *others = together(stage.compressed_elastic, play)
    assert np.abs(first - stage.uncompressed_weights).max() < 4 * 8 / 127
    for weights in others:
        assert_same(weights, first)


def seeds(random):
    return random.integers(1 << 32, size=WORLD).tolist()


SCENARIOS = [
    small_requests,
    gradients,
    new_program,
    resident_tensors,
    shared_memory,
    strict_rounds,
    elastic_rounds,
    compressed_rounds,
    compressed_steps,
]
