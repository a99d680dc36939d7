"""The fixtures of the tests that run users' code."""

import contextlib

import pytest

from rollmesh.user_code.process_pool import ProcessPool


@pytest.fixture
def open_pool():
    with contextlib.ExitStack() as stack:
        yield lambda kind, *names, size=2: stack.enter_context(
            contextlib.closing(ProcessPool(kind, [str(name) for name in names], size))
        )
