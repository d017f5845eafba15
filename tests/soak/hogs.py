"""Clients that take all that they can. The scenarios are called as those of `load` are."""

import time

import numpy as np

from fanfold._protocol import pb
from harness import hogs
from harness.checks import Code, refused
from harness.server import wait_until
from soak.faults import any_target

DESCRIPTOR_LIMIT = 256


def abandon(client, futures, random):
    """By cancelling, or by closing the connection."""
    time.sleep(random.uniform(0.01, 0.1))
    if random.random() < 0.5:
        for future in futures:
            future.cancel()
    client.close()


def endless_requests(stage, random):
    client = stage.new_client(random, namespace="endless")
    with refused(Code.DEADLINE_EXCEEDED):
        client.run(hogs.endless_sum(), inputs={"x": np.float32(1)}, timeout=0.02)
    # The name is free only once the last wave's step has stopped, and that step changed nothing.
    assert not any(client.get(w).any() for w in client.list())
    step, inputs = hogs.slipped_step(client, 1 << 18)
    futures = [client.submit(step, inputs=inputs)]
    futures += [client.submit(hogs.endless_sum(), inputs={"x": np.float32(1)})]
    abandon(client, futures, random)


def abandoned_compiles(stage, random):
    client, program = stage.new_client(random), hogs.high_order_gradient(10)
    sizes = random.integers(2, 1000, 6)
    abandon(client, [client.submit(program, inputs={"x": np.ones(n, "f4")}) for n in sizes], random)


def unread_replies(stage, random):
    request = pb.GetRequest(name=stage.large.name)
    with hogs.unread_calls(any_target(stage, random), "Get", request, 120) as calls:
        wait_until(lambda: any(call.done() for call in calls))
        time.sleep(random.uniform(0, 0.05))


def connection_burst(stage, random):
    """Clients that connect meanwhile wait, and those that are connected notice nothing."""
    with hogs.idle_connections(stage.server.tcp, DESCRIPTOR_LIMIT + 20):
        wait_until(lambda: stage.server.count("fd") > DESCRIPTOR_LIMIT - 40)
        time.sleep(random.uniform(0, 0.05))


SCENARIOS = [endless_requests, abandoned_compiles, unread_replies, connection_burst]
