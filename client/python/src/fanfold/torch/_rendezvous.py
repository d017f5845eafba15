"""Finding the server, and agreeing on a fresh job name through torch's store.

The store can outlive an attempt, with whatever a dying rank left in it, and the attempts of two
hosts are not numbered alike. So no rank reads a fixed key: each draws a ticket, which is never
drawn again, and only a rank 0 that is alive answers it.
"""

import datetime
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import grpc

from fanfold._api.client import Client, connect
from fanfold._api.job import Job
from fanfold._errors import Error

_POLL_SECONDS = 0.01


def connect_from_environment() -> Client:
    return connect(namespace=os.environ.get("FANFOLD_NAMESPACE", ""))


def fresh_name() -> str:
    return f"torch-{secrets.token_hex(6)}"


def join_through(
    store: Any, rank: int, size: int, timeout: datetime.timedelta, join: Callable[[str], Job]
) -> Job:
    """Returns once every rank has called `join` with the same new name."""
    if rank == 0:
        job = join(fresh_name())
        _invite(store, job.name, size - 1, timeout)
        return job
    invitation = f"fanfold/ticket/{store.add('fanfold/tickets', 1)}"
    store.wait([invitation], timeout)
    job = join(store.get(invitation).decode())
    store.add(f"fanfold/joined/{job.name}", 1)
    store.wait([f"fanfold/complete/{job.name}"], timeout)
    return job


def _invite(store: Any, name: str, others: int, timeout: datetime.timedelta) -> None:
    """Rank 0 answers each ticket with the job's name, until all the others have joined."""
    deadline = time.monotonic() + timeout.total_seconds()
    answered = 0
    while (joined := store.add(f"fanfold/joined/{name}", 0)) < others:
        if time.monotonic() > deadline:
            message = f"only {joined + 1} of {others + 1} ranks joined within {timeout}"
            raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        drawn = store.add("fanfold/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"fanfold/ticket/{ticket}", name)
        answered = drawn
        time.sleep(_POLL_SECONDS)
    store.set(f"fanfold/complete/{name}", "")
