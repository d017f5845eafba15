"""Fixtures for the tests that run against both clients."""

import contextlib

import pytest

from harness.workers import COMMANDS, WorkerPool


@pytest.fixture(scope="session")
def worker_pool():
    with contextlib.closing(WorkerPool()) as pool:
        yield pool


@pytest.fixture(params=COMMANDS)
def language(request):
    return request.param


@pytest.fixture
def new_worker(worker_pool):
    """Makes workers of the given language, which leave their jobs after the test."""
    with contextlib.ExitStack() as lent:
        yield lambda language: lent.enter_context(worker_pool.lend(language))
