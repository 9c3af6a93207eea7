import pytest

import jblas
from jblas.handle import memory


@pytest.fixture
def h():
    with jblas.Handle() as handle:
        yield handle


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Buffers are JAX arrays that calls donate, as they are on a GPU or a TPU."""
    monkeypatch.setattr(memory, "HOST_PLATFORMS", ())


@pytest.fixture(params=["host", "device"])
def residence(request):
    if request.param == "device":
        request.getfixturevalue("as_on_an_accelerator")
    return request.param
