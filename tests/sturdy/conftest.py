import contextlib
import functools

import pytest

from jblas.isolation import Failure, Worker


@contextlib.contextmanager
def _child():
    with contextlib.closing(Worker()) as worker:

        def run(function, *arguments):
            outcome = worker.run(functools.partial(function, *arguments), 280)
            assert not isinstance(outcome, Failure), f"{arguments}: {outcome.reason}"
            return outcome

        yield run


@pytest.fixture(scope="module")
def in_child():
    """Calls a function in a process that the module's tests share."""
    with _child() as run:
        yield run


@pytest.fixture
def in_new_child():
    """Calls a function in a process that has compiled nothing yet."""
    with _child() as run:
        yield run
