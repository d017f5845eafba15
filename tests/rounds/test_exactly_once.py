"""Whatever happens to its link, its rank or its server, an elastic worker is counted once.

Each worker gives a power of ten, so each digit of a result says how often one of them was counted.
"""

import collections
import contextlib
import random
import time

import pytest

from harness.checks import Code, refused
from harness.relay import DOWN, UP, Relay
from harness.rounds import KIB, MIB
from harness.server import wait_until
from harness.workers import COMMANDS, filled

# In float64 elements. The first travels inside its contribution, and the others on lanes.
SMALL, MEDIUM, LARGE = 3, 256 * KIB // 8, 4 * MIB // 8


class Job:
    """A job whose workers each reach the server by a relay. A method is a call or a fault."""

    def __init__(self, name, server, client, new_worker, **terms):
        self.name, self.server, self.client, self.terms = name, server, client, terms
        self.relays = {}
        self._new_worker = new_worker

    def close(self):
        for relay in self.relays.values():
            relay.__exit__()

    def add(self, language, **options):
        worker = self._new_worker(language)
        self.relays[worker] = Relay(self.server.tcp)
        return self.join(worker, **options)

    def join(self, worker, **options):
        return worker.join(self.relays[worker].target, self.name, **self.terms, **options)

    def give(self, worker, kind, value, size, key=0):
        """A step adds to the weights what an all-reduce returns: the sum of the values."""
        if kind == "all_reduce":
            worker.begin(kind, tensors={"x": filled(value, size)}, key=key)
        else:
            delta = filled(-value * self.terms["min_workers"], size)
            worker.begin(kind, tensors={"x": delta}, key=key, sgd={"lr": 1.0})

    def _report(self):
        return next(job for job in self.client.jobs() if job.name == self.name)

    def rank_of(self, worker):
        """As the server has it, or None while the worker is not connected."""
        ranks = [
            w.rank for w in self._report().workers if w.connected and w.pid == worker.process.pid
        ]
        return ranks[0] if ranks else None

    def wait_for_arrival(self, worker):
        rank = self.rank_of(worker)
        wait_until(lambda: any(rank in each.arrived for each in self._report().open_rounds))

    def cut(self, worker):
        """The worker stays away until its link is mended."""
        self.relays[worker].cut()
        wait_until(lambda: self.rank_of(worker) is None)

    def give_half(self, worker, kind, value, size, key=0):
        """As `give`, with a cut in the middle of the upload."""
        self.relays[worker].after(size * 8 // 2, self.relays[worker].cut)
        self.give(worker, kind, value, size, key)
        wait_until(lambda: self.rank_of(worker) is None)

    def mend(self, worker):
        self.relays[worker].resume()
        wait_until(lambda: self.rank_of(worker) is not None)

    def restart(self, stop, start_server):
        for relay in self.relays.values():
            relay.upstream = None
        stop(self.server)
        self.server = start_server()
        for relay in self.relays.values():
            relay.upstream = self.server.tcp


class Trio(Job):
    """Three of three workers. `a` is rank 0 and suffers the faults, `c` is rank 1, and `b` joins
    later. Only `b` may name its rank."""

    def start(self, language, kind, size, **options):
        self.language, self.kind, self.size = language, kind, size
        self.a, self.c = self.add(language, **options), self.add(language)
        self.a.call("init", tensors={"x": filled(0, size)})
        return self

    def a_gives(self, half=False):
        (self.give_half if half else self.give)(self.a, self.kind, 100, self.size)

    def a_is_counted(self):
        self.a_gives()
        self.wait_for_arrival(self.a)

    def the_others_give(self, **b_options):
        self.b = self.add(self.language, **b_options)
        self.give(self.b, self.kind, 1, self.size)
        self.give(self.c, self.kind, 10, self.size)

    def assert_each_counted_once(self, *workers):
        for worker in workers or (self.a, self.b, self.c):
            assert worker.result() == {"x": 111}
            assert worker.contributors == [0, 1, 2]


@pytest.fixture(params=["all_reduce", "step"])
def kind(request):
    return request.param


@pytest.fixture
def trio(server, connect, new_worker, job_name, language, kind):
    with contextlib.ExitStack() as jobs:

        def start(size, server=server, **options):
            job = Trio(
                job_name, server, connect(server.tcp), new_worker, world_size=3, min_workers=3
            )
            return jobs.enter_context(contextlib.closing(job)).start(
                language, kind, size, **options
            )

        yield start


def test_a_cut_before_the_call(trio):
    job = trio(SMALL)
    job.cut(job.a)
    job.a_gives()
    job.mend(job.a)
    job.the_others_give()
    job.assert_each_counted_once()


def test_cuts_during_the_upload_and_again_during_its_repeat(trio):
    job = trio(LARGE)
    job.a_gives(half=True)
    relay = job.relays[job.a]
    relay.after(MIB, relay.reset)
    relay.resume()
    wait_until(lambda: relay.resets == 2)
    job.the_others_give(rank=2)
    job.assert_each_counted_once()


def test_cuts_in_chunks_and_then_on_lanes(trio):
    job = trio(LARGE)
    relay = job.relays[job.a]
    relay.divert_lanes(None)
    job.cut(job.a)
    job.mend(job.a)
    job.a_gives(half=True)
    relay.divert_lanes(job.server.tcp)
    relay.lanes.after(MIB, relay.lanes.reset)
    relay.resume()
    wait_until(lambda: relay.lanes.resets == 1)
    job.the_others_give(rank=2)
    job.assert_each_counted_once()


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
def test_repeated_cuts_after_the_upload(trio, size):
    job = trio(size)
    job.a_is_counted()
    for _ in range(3):
        job.cut(job.a)
        job.mend(job.a)
    job.the_others_give()
    job.assert_each_counted_once()


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
def test_a_rank_that_is_taken_after_the_upload(trio, size):
    job = trio(size)
    job.a_is_counted()
    job.cut(job.a)
    job.the_others_give(rank=0)
    job.relays[job.a].resume()
    job.assert_each_counted_once()
    assert job.a.rank == 2


def test_a_rank_that_is_taken_after_a_second_cut(trio):
    job = trio(LARGE)
    job.a_is_counted()
    job.cut(job.a)
    job.mend(job.a)
    time.sleep(0.1)  # For the call to be sent again, which nothing shows. It may also not be.
    job.cut(job.a)
    job.the_others_give(rank=0)
    job.relays[job.a].resume()
    job.assert_each_counted_once()


def test_a_rank_that_is_taken_during_the_upload(trio):
    job = trio(LARGE)
    job.a_gives(half=True)
    job.the_others_give(rank=0)
    job.relays[job.a].resume()
    job.assert_each_counted_once()


def test_a_rank_that_is_taken_after_the_result_was_lost(trio):
    job = trio(MEDIUM)
    job.a_is_counted()
    job.relays[job.a].silence()
    job.the_others_give()
    job.assert_each_counted_once(job.b, job.c)
    job.cut(job.a)
    job.join(job.b, rank=0)
    job.relays[job.a].resume()
    job.assert_each_counted_once(job.a)


def test_a_call_that_timed_out_and_is_repeated_under_another_rank(trio):
    job = trio(SMALL, timeout=2)
    job.a_gives()
    with refused(Code.ABORTED, "timed out"):
        job.a.result()
    job.cut(job.a)
    job.the_others_give(rank=0)
    job.relays[job.a].resume()
    job.a_gives()
    job.assert_each_counted_once()


def test_a_worker_that_named_its_rank_is_fenced_and_stays_counted(trio, language, kind):
    job = trio(SMALL, rank=0)
    job.a_is_counted()
    job.cut(job.a)
    successor = job.add(language, rank=0)
    job.give(successor, kind, 1000, SMALL)
    job.relays[job.a].resume()
    with refused(Code.FAILED_PRECONDITION, "rank 0"):
        job.a.result()
    job.the_others_give()
    job.assert_each_counted_once(successor, job.b, job.c)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_restart_with_the_round_open(trio, start_server, tmp_path, ending):
    def start():
        return start_server(f"--state-dir={tmp_path}", "--drain-timeout=100ms")

    job = trio(MEDIUM, start())
    job.a_is_counted()
    job.restart(lambda server: getattr(server, ending)(), start)
    job.the_others_give(rank=2)
    job.assert_each_counted_once()


@pytest.mark.parametrize("kind", ["step"])
def test_a_restart_after_the_step_was_taken_and_its_result_lost(trio, start_server, tmp_path):
    def start():
        return start_server(f"--state-dir={tmp_path}")

    job = trio(MEDIUM, start())
    job.a_is_counted()
    job.relays[job.a].silence()
    job.the_others_give()
    job.assert_each_counted_once(job.b, job.c)
    job.client.checkpoint()
    job.cut(job.a)
    job.restart(lambda server: server.kill(), start)
    job.relays[job.a].resume()
    assert (job.a.result(), job.a.step) == ({"x": 111}, 1)


def suffer(job, dice, victim, thief, kind, value, size, key):
    """Starts the victim's call amid faults, and returns their names."""
    if size > SMALL and dice.random() < 0.3:
        direction, lanes = dice.choice([UP, DOWN]), job.relays[victim].lanes
        lanes.after(size * 8 // 2, lanes.reset, direction)
        job.give(victim, kind, value, size, key)
        return [f"lanes cut going {direction}"]
    moment = dice.choice(["before", "after", "after", *(["during"] * 2 if size > SMALL else [])])
    rank = job.rank_of(victim)
    if moment == "before":
        job.cut(victim)
    (job.give_half if moment == "during" else job.give)(victim, kind, value, size, key)
    if moment == "after":
        job.wait_for_arrival(victim)
        job.cut(victim)
    faults = [f"cut {moment}"]
    while dice.random() < 0.4:
        job.mend(victim)
        job.cut(victim)
        faults.append("cut again")
    if dice.random() < 0.5:
        job.join(thief, rank=rank)
        faults.append(f"rank stolen {moment}")
    job.relays[victim].resume()
    return faults


def test_1000_rounds_with_repeated_cuts_and_stolen_ranks(
    start_server, connect, new_worker, request
):
    dice = random.Random(request.config.getoption("--fault-seed"))
    server = start_server()
    job = Job("job", server, connect(server.tcp), new_worker, world_size=6, min_workers=4)
    faults, steps = collections.Counter(), 0
    with contextlib.closing(job):
        victims, thieves = ([job.add(language) for language in COMMANDS] for _ in range(2))
        values = {worker: 10**i for i, worker in enumerate(victims + thieves)}
        victims[0].call("init", tensors={"x": filled(0, MEDIUM)})
        for number in range(1000):
            if dice.random() < 0.3:
                kind, size, key, expected = "step", MEDIUM, steps, 1111 * (steps + 1)
                steps += 1
            else:
                kind, size, key, expected = (
                    "all_reduce",
                    dice.choice([SMALL, MEDIUM]),
                    number,
                    1111,
                )
            suffered, victim = [], dice.choice(victims)
            rank = victim.rank
            if dice.random() < 0.25:
                suffered = suffer(
                    job, dice, victim, dice.choice(thieves), kind, values[victim], size, key
                )
            for worker in dice.sample(list(values), len(values)):
                if not worker.busy:
                    job.give(worker, kind, values[worker], size, key)
            for worker in values:
                assert worker.result() == {"x": expected}, (number, victim.language, suffered)
                assert len(worker.contributors) == 4
            assert (victim.rank != rank) == any("stolen" in fault for fault in suffered)
            faults.update((victim.language, fault) for fault in suffered)

    print(*sorted(faults.items()), sep="\n")
    assert len(faults) == 2 * 9 and min(faults.values()) >= 3
    lane_cuts = sum(count for (_, fault), count in faults.items() if "lanes" in fault)
    assert sum(relay.lanes.resets for relay in job.relays.values()) == lane_cuts
    cuts = sum(count for (_, fault), count in faults.items() if "cut" in fault)
    wait_until(lambda: server.log.count("was lost") >= cuts)
